"""The graph's input. Each column is a number, a category or a text, depending on how it is used.

Several parts of a model may read one column, each with different categories or words. The input's
layout is therefore decided last, and the nodes that read the input are deferred until then.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from laya_plugins.build.pack.columns import InferredColumn
from laya_plugins.build.pack.graph import INPUT, GraphBuilder, Tensor, Unconvertible
from laya_plugins.build.pack.sample import DataSample
from laya_plugins.errors import UsageError
from shared_core.toolkit.models import Analyzer, Vocabulary, Weighting, write_vocabularies
from shared_core.toolkit.records import CATBOOST_STEP, catboost_hash, fold, scalars

MAX_LISTED_VALUES = 2000
"""The most values to list for a hashed category. Other values are flagged, but still scored."""

MISSING = object()
"""Represents a missing value in `RawColumn.replaced`."""


@dataclass(frozen=True, eq=False)
class RawColumn:
    """A column of the records that no step has changed, except perhaps an imputer."""

    column: InferredColumn
    replaced: Mapping[Any, Any] = field(default_factory=dict)
    """Maps each value that an imputer replaces to its replacement."""
    fills_none: bool = False
    """Whether the imputer treats `None` as missing."""

    @property
    def imputed_value(self) -> Any:
        """The value that replaces a missing category, or `MISSING` if it stays missing.

        An imputer that looks for NaN treats `None` as an ordinary value.
        """
        is_not_imputed = self.column.missing_value is None and not self.fills_none
        return MISSING if is_not_imputed else self.replaced.get(MISSING, MISSING)


@dataclass(frozen=True, eq=False)
class TextTerms:
    """A text column after a vectoriser: one weight for each term of the vocabulary."""

    column: InferredColumn
    analyzer: Analyzer
    weighting: Weighting
    terms: list[str]
    idf: NDArray[np.float64]
    factor: float = 1.0


class GraphInputs:
    """Records how the converters use each column, and then lays out the input matrix."""

    def __init__(self, sample: DataSample, columns: Sequence[InferredColumn]) -> None:
        self.builder, self.sample, self.columns = GraphBuilder(), sample, columns
        self.used: set[InferredColumn] = set()
        """The columns that some step reads. Columns that a `ColumnTransformer` drops are absent."""
        self._numeric: set[InferredColumn] = set()
        self._hashed: set[InferredColumn] = set()
        self._known_values: dict[InferredColumn, dict[Any, None]] = defaultdict(dict)
        self._products: dict[InferredColumn, list[tuple[TextTerms, Any]]] = defaultdict(list)
        self._texts: dict[InferredColumn, TextTerms] = {}
        self._offsets: dict[InferredColumn, int] = {}
        self._matrix = Tensor(self.builder, INPUT, 0)

    def values(self, column: InferredColumn) -> pd.Series:
        """Return the sample's values for `column`."""
        return self.sample.frame[column.name]

    def any_column(self) -> Tensor:
        """Return an arbitrary input column, for a constant that needs only the row count."""
        return self.builder.defer(lambda: self._matrix[0], 1)

    def numbers(self, cells: Sequence[tuple[RawColumn, int]]) -> Tensor:
        """Read raw columns as numbers. Each cell is a column and an index, 0 except in vectors."""
        self._numeric.update(raw.column for raw, _ in cells)
        tensor = self.builder.defer(
            lambda: self._matrix[[self._offsets[raw.column] + index for raw, index in cells]],
            len(cells),
        )
        for old in dict.fromkeys(old for raw, _ in cells for old in raw.replaced):
            new = [raw.replaced.get(old, np.nan if old is MISSING else old) for raw, _ in cells]
            if any(isinstance(value, str) for value in (old, *new)):
                raise Unconvertible("an imputer that puts strings among numbers")
            tensor = (
                tensor.if_missing(new) if old is MISSING else tensor.equals(old).where(new, tensor)
            )
        return tensor

    def look_up(self, raw: RawColumn, known: Sequence[Any], table: NDArray[Any]) -> Tensor:
        """Map a category to a row of `table`.

        The table has a row for each of `known`, then one for unknown values, then one for missing.
        """
        self._known_values[raw.column] |= dict.fromkeys(
            [*known, *(v for v in raw.replaced if v is not MISSING)]
        )
        return self.builder.defer(partial(self._look_up, raw, known, table), table.shape[1])

    def catboost_hash(self, raw: RawColumn) -> Tensor:
        """Read a category as CatBoost's hash of its value."""
        self._hashed.add(raw.column)
        self._known_values[raw.column] |= dict.fromkeys(v for v in raw.replaced if v is not MISSING)
        return self.builder.defer(partial(self._catboost_hash, raw), 1)

    def read_as_text(self, terms: TextTerms) -> None:
        """Mark a column as text, even if later steps keep none of its terms."""
        self._texts.setdefault(terms.column, terms)

    def product(self, terms: TextTerms, matrix: Any) -> Tensor:
        """Multiply a text's term weights by a `[terms, columns]` matrix."""
        products = self._products[terms.column]
        start, width = sum(earlier.shape[1] for _, earlier in products), matrix.shape[1]
        products.append((terms, sparse.csr_array(matrix)))
        return self.builder.defer(
            lambda: self._matrix[self._offsets[terms.column] + start + np.arange(width)], width
        )

    def finish(self, output: Tensor, folder: Path) -> onnx.ModelProto:
        """Finalise each column's type, write the text vectorisers, and return the graph."""
        width = 0
        for column in self.columns:
            column.in_model = column in self.used
            if column.in_model:
                self._offsets[column] = width
                width += self._finalise_column(column, folder)
        self._matrix = Tensor(self.builder, INPUT, width)
        return self.builder.finish(output, width)

    def _finalise_column(self, column: InferredColumn, folder: Path) -> int:
        """Finalise a column's type, and return its width in the input matrix."""
        is_coded = column in self._known_values
        if column in self._texts:
            if is_coded or column in self._numeric:
                raise Unconvertible(f"a model that reads {column.name!r} as text and as a value")
            return self._write_text(column, folder)
        if column in self._numeric and column in self._hashed:
            raise Unconvertible(f"a model that reads {column.name!r} as a number and a cat_feature")
        if is_coded and column not in self._numeric and column.type != "vector":
            self._list_values(column)
        elif column in self._numeric or column.type != "category":
            self._check_is_numeric(column)
        return column.size

    def _check_is_numeric(self, column: InferredColumn) -> None:
        if column.type in ("number", "bool", "vector"):
            return
        cells = self.values(column).dropna()
        if cells.dtype.kind == "f" and np.isinf(cells).any():
            raise UsageError(
                f"{column.name!r} has infinities, which a bundle rejects; leave those rows out"
            )
        if column.type in ("time", "other") or any(isinstance(cell, str) for cell in cells):
            raise UsageError(
                f"the model takes {column.name!r} as a finite number, and does not say how to "
                "convert the data's values; give that column as it was in training"
            )
        column.type, column.values = "number", ()

    def _list_values(self, column: InferredColumn) -> None:
        values = self._known_values[column]
        if column in self._hashed:
            self.sample.keep_literal_strings(column.name)
            counts = self.values(column).astype(object).value_counts()
            values = values | dict.fromkeys(sorted(counts.index[:MAX_LISTED_VALUES], key=str))
            column.keys = {"encoding": "catboost"}
        else:
            self.sample.keep_literal_strings(column.name, values)
        values = values | dict.fromkeys(self._look_alikes(column, values))
        is_bool = bool(values) and all(isinstance(value, bool | np.bool_) for value in values)
        if is_bool or (column.type == "bool" and values.keys() <= {0, 1}):
            column.type, column.values, column.keys = "bool", [False, True], {}
            return
        column.type, column.values = "category", list(values) or ["unused"]
        try:
            names = set(map(str, column.manifest_values))
        except (TypeError, ValueError):
            names = set()
        if len(names) != len(column.values):
            raise Unconvertible(f"the categories of {column.name!r}: give them as plain strings")

    def _look_alikes(self, column: InferredColumn, known: Collection[Any]) -> list[str]:
        """Return the sample's unknown values that a bundle would read as known or missing."""
        folded_known = {"", *(fold(value) for value in known if isinstance(value, str))}
        sample_values = self.values(column).dropna().unique()
        return sorted(
            v
            for v in sample_values
            if isinstance(v, str) and v not in known and fold(v) in folded_known
        )

    def _write_text(self, column: InferredColumn, folder: Path) -> int:
        vocabularies, width = [], 0
        empty_product = self._texts[column], sparse.csr_array((len(self._texts[column].terms), 1))
        for terms, matrix in self._products[column] or [empty_product]:
            layout = matrix.indptr, matrix.indices + width, matrix.data
            vocabularies.append(
                Vocabulary(terms.analyzer, terms.weighting, terms.terms, terms.idf, *layout)
            )
            width += matrix.shape[1]
        file = f"vectorizer{self.columns.index(column) or ''}.npz"
        write_vocabularies(folder / file, vocabularies, width)
        self.sample.keep_literal_strings(column.name)
        column.type, column.values, column.keys = "text", (), {"vectorizer": file}
        column.words = vocabularies[0].terms
        return width

    def _look_up(self, raw: RawColumn, known: Sequence[Any], table: NDArray[Any]) -> Tensor:
        column = raw.column
        if column.type not in ("category", "bool") or column in self._numeric:
            return look_up_number(self._read_number(raw), known, table)
        positions, unknown = {value: index for index, value in enumerate(known)}, len(known)
        rows = [positions.get(raw.replaced.get(value, value), unknown) for value in column.values]
        missing_row = (
            unknown + 1
            if raw.imputed_value is MISSING
            else positions.get(raw.imputed_value, unknown)
        )
        return _table_row(self._code(column), table[[*rows, missing_row, unknown]])

    def _read_number(self, raw: RawColumn) -> Tensor:
        tensor = self._matrix[self._offsets[raw.column]]
        for old, new in raw.replaced.items():
            tensor = (
                tensor.if_missing(new) if old is MISSING else tensor.equals(old).where(new, tensor)
            )
        return tensor

    def _code(self, column: InferredColumn) -> Tensor:
        """Return the category's index in its values, -1 if unlisted, or -2 if missing."""
        code = self._matrix[self._offsets[column]].if_missing(-2)
        return code.apply("Floor") if column in self._hashed else code

    def _catboost_hash(self, raw: RawColumn) -> Tensor:
        """Compute the hash. The input holds an unlisted value's hash as its code's fraction."""
        column = raw.column
        values = [raw.replaced.get(value, value) for value in column.values]
        names = [
            scalars.to_name(int(value) if isinstance(value, bool | np.bool_) else value)
            for value in [*values, "" if raw.imputed_value is MISSING else raw.imputed_value]
        ]
        code, slot = self._code(column), self._matrix[self._offsets[column]]
        listed = code.look_up([*map(catboost_hash, names), 0])
        return code.equals(-1).where((slot + 1) / CATBOOST_STEP - 2**31, listed)


def look_up_number(number: Tensor, known: Sequence[Any], table: NDArray[Any]) -> Tensor:
    """Like `GraphInputs.look_up`, for a column of numbers."""
    if any(isinstance(value, str) for value in known):
        raise Unconvertible("a model that reads one column as strings and as numbers")
    order = np.argsort(values := np.array(known, np.float64))
    nearest, position = number.piecewise(
        [values[order]], [np.append(np.nan, values[order])], [np.append(0, order)]
    )
    position = number.equals(nearest).where(position, len(known))
    return _table_row(number.if_missing(len(known) + 1, position), table)


def _table_row(position: Tensor, table: NDArray[Any]) -> Tensor:
    if (width := table.shape[1]) > 1:
        position = position * width + np.arange(width)
    return position.look_up(table.ravel())
