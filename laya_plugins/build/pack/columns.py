"""Infers each column's feature type from sample data."""

import dataclasses
import datetime
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from laya_plugins.errors import UsageError
from shared_core.toolkit.records import scalars, vocabulary

_ID = re.compile(r"(?i:(^|[\W_])(id|uuid|guid))$|[a-z](Id|ID)$")
_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?")


@dataclass(eq=False)
class InferredColumn:
    """A column of the sample, with what is known so far about the feature that it will become."""

    name: str
    type: str
    optional: bool
    values: Sequence[Any] = ()
    """For a category: its values as the model knows them, in the order of their codes."""
    size: int = 1
    is_fp32: bool = False
    """Whether the sample stores this column as float32."""
    in_model: bool = False
    keys: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Extra keys for the feature's table in the manifest."""
    missing_value: Any = np.nan
    """How the training data represented a missing value: NaN or `None`."""
    categories: Sequence[Any] | None = None
    """Set if the model needs this column in pandas' `category` dtype.

    It holds the categories that the dtype must have, or is empty if any will do.
    """
    words: Sequence[str] = ()
    """For a text: the terms in the model's vocabulary."""
    absent_error: str = ""
    """Set if the sample lacks a column that the model names: the error to raise if it is used."""

    @property
    def manifest_values(self) -> list[str | int]:
        """The category's values for the manifest: integers if all are whole, else strings."""
        numbers = (v for v in self.values if not isinstance(v, str | bool | np.bool_))
        whole = [v for v in numbers if float(v).is_integer()]
        if len(whole) == len(self.values):
            return list(map(int, whole))
        return [
            str(v) if isinstance(v, bool | np.bool_) else scalars.to_name(v) for v in self.values
        ]

    def numbers(self, frame: pd.DataFrame) -> NDArray[np.float64]:
        """Return this column of `frame` as a `[rows, size]` matrix, with NaN where missing."""
        cells = frame[self.name].tolist()
        if self.type == "vector":
            rows = [json.loads(c) if isinstance(c, str) and c.strip() else c for c in cells]
            missing_row = [np.nan] * self.size
            return np.array(
                [missing_row if scalars.is_missing(row) else row for row in rows], float
            )
        to_number: Any = {"bool": scalars.to_bool, "time": scalars.to_seconds}.get(self.type, float)
        if self.type == "category":
            codes: Any = vocabulary(self.manifest_values)
            to_number = lambda cell: codes(scalars.to_name(cell))  # noqa: E731
        try:
            numbers = [
                np.nan if scalars.is_missing(cell) else float(to_number(cell)) for cell in cells
            ]
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"the model takes column {self.name!r} as a {self.type}: {error}"
            ) from None
        return np.array(numbers)[:, None]

    def feature(self) -> dict[str, Any]:
        """Return the column's `[[features]]` table for the manifest."""
        keys: dict[str, Any] = {"name": self.name, "type": self.type}
        if self.type == "category" and self.values and self.in_model:
            keys |= {"values": self.manifest_values, "encoding": "ordinal"}
        if self.type == "vector":
            keys["size"] = self.size
        if self.optional or not self.in_model:
            keys["optional"] = True
        if not self.in_model and self.type not in ("id", "time"):
            keys["model"] = False
        return keys | self.keys


def is_named_as_id(name: str) -> bool:
    """Whether a column's name suggests an identifier, as `customer_id` and `userId` do."""
    return bool(_ID.search(name))


def infer(name: str, series: pd.Series) -> InferredColumn:
    """Infer a column's type from its name and values. It is "other" if no feature type fits."""
    cells = [cell for cell in series.tolist() if not scalars.is_missing(cell)]
    column = InferredColumn(
        name, "number", len(cells) < len(series), is_fp32=series.dtype == np.float32
    )
    if not all(map(_has_supported_type, cells[:1000])) or any(
        cell in (np.inf, -np.inf) for cell in cells if isinstance(cell, float)
    ):
        return dataclasses.replace(column, type="other")
    if isinstance(series.dtype, pd.CategoricalDtype) and series.cat.categories.dtype != bool:
        return dataclasses.replace(column, type="category", values=series.cat.categories.tolist())
    if not cells:
        return column
    if _is_vector(cells[0]):
        size = len(json.loads(cells[0]) if isinstance(cells[0], str) else cells[0])
        column = dataclasses.replace(column, type="vector", size=size)
        column.is_fp32 = getattr(cells[0], "dtype", None) == np.float32
        try:
            column.optional = bool(np.isnan(column.numbers(series.to_frame(name))).any())
        except (ValueError, TypeError):
            column.type = "other"
        return column
    column.type = _infer_scalar_type(name, cells)
    if column.type == "category":
        column.values = sorted(set(map(scalars.to_name, cells)))
    return column


def _has_supported_type(cell: Any) -> bool:
    return isinstance(cell, str | Real | Decimal | np.bool_ | datetime.date | UUID) or _is_vector(
        cell
    )


def _is_vector(cell: Any) -> bool:
    if isinstance(cell, str):
        return re.fullmatch(r"\[[-+\d.eE, ]*\d\]", cell.strip()) is not None
    return isinstance(cell, list | tuple | np.ndarray)


def _infer_scalar_type(name: str, cells: list[Any]) -> str:
    texts = [cell.strip() for cell in cells if isinstance(cell, str)]
    distinct = len(set(map(str, cells)))
    if {str(cell).strip().lower() for cell in cells} <= {"true", "false"}:
        return "bool"
    if hasattr(cells[0], "isoformat") or (texts and all(map(_DATE.fullmatch, texts))):
        return "time"
    if is_named_as_id(name) and distinct > len(cells) / 2:
        return "id"
    if isinstance(cells[0], UUID):
        return "id"
    if not texts:
        return "number"
    is_prose = (
        np.mean([len(t.split()) > 2 or (len(t) > 8 and not t.isascii()) for t in texts]) > 0.5
    )
    if is_prose and distinct > min(100, len(cells) / 2):
        return "text"
    return "id" if distinct > max(20, 0.95 * len(cells)) else "category"
