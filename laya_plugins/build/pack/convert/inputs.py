"""The graph's input. What a column is, a number, a category or a text, follows from its uses.

Several parts of a model may read one column, each knowing other categories or words. So the
input's layout is settled last, and what reads it is deferred until then.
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
from laya_plugins.build.pack.graph import INPUT, Builder, Tensor, Unconvertible
from laya_plugins.build.pack.sample import DataSample
from laya_plugins.errors import UsageError
from shared_core.toolkit.models import Analyzer, Vocabulary, Weighting, write_vocabularies
from shared_core.toolkit.records import CATBOOST_STEP, catboost_hash, fold, scalars

MOST_LISTED = 2000
"""Of the values of a category that is hashed. The others are flagged, and scored all the same."""

GAP = object()
"""Stands for a missing value, among those that an imputer replaces."""


@dataclass(frozen=True, eq=False)
class Raw:
    """A column of the records, which at most an imputer has touched."""

    column: InferredColumn
    replaced: Mapping[Any, Any] = field(default_factory=dict)
    fills_none: bool = False

    @property
    def gap(self) -> Any:
        """What a missing category becomes, or `GAP`. To an imputer of NaN, `None` is a value."""
        is_passed_over = self.column.gap is None and not self.fills_none
        return GAP if is_passed_over else self.replaced.get(GAP, GAP)


@dataclass(frozen=True, eq=False)
class Terms:
    """A text column, as a vectoriser's weight for each of its terms."""

    column: InferredColumn
    analyzer: Analyzer
    weighting: Weighting
    terms: list[str]
    idf: NDArray[np.float64]
    factor: float = 1.0


class GraphInputs:
    def __init__(self, sample: DataSample, columns: Sequence[InferredColumn]) -> None:
        self.builder, self.sample, self.columns = Builder(), sample, columns
        self.used: set[InferredColumn] = set()
        """Those that no `ColumnTransformer` has dropped."""
        self._numeric: set[InferredColumn] = set()
        self._hashed: set[InferredColumn] = set()
        self._known: dict[InferredColumn, dict[Any, None]] = defaultdict(dict)
        self._products: dict[InferredColumn, list[tuple[Terms, Any]]] = defaultdict(list)
        self._texts: dict[InferredColumn, Terms] = {}
        self._slots: dict[InferredColumn, int] = {}
        self._matrix = Tensor(self.builder, INPUT, 0)

    def values(self, column: InferredColumn) -> pd.Series:
        """The sample's."""
        return self.sample.frame[column.name]

    def any_column(self) -> Tensor:
        """For a constant, which needs only the number of rows."""
        return self.builder.defer(lambda: self._matrix[0], 1)

    def numbers(self, cells: Sequence[tuple[Raw, int]]) -> Tensor:
        """Elements of raw columns. That of a number is 0."""
        self._numeric.update(raw.column for raw, _ in cells)
        tensor = self.builder.defer(
            lambda: self._matrix[[self._slots[raw.column] + at for raw, at in cells]], len(cells)
        )
        for old in dict.fromkeys(old for raw, _ in cells for old in raw.replaced):
            new = [raw.replaced.get(old, np.nan if old is GAP else old) for raw, _ in cells]
            if any(isinstance(value, str) for value in (old, *new)):
                raise Unconvertible("an imputer that puts strings among numbers")
            tensor = tensor.if_missing(new) if old is GAP else tensor.equals(old).where(new, tensor)
        return tensor

    def look_up(self, raw: Raw, known: Sequence[Any], table: NDArray[Any]) -> Tensor:
        """A row of `table`, which has one for each of `known`, then for unknown, then for a gap."""
        self._known[raw.column] |= dict.fromkeys(
            [*known, *(v for v in raw.replaced if v is not GAP)]
        )
        return self.builder.defer(partial(self._look_up, raw, known, table), table.shape[1])

    def catboost_hash(self, raw: Raw) -> Tensor:
        self._hashed.add(raw.column)
        self._known[raw.column] |= dict.fromkeys(v for v in raw.replaced if v is not GAP)
        return self.builder.defer(partial(self._catboost_hash, raw), 1)

    def read_as_text(self, terms: Terms) -> None:
        """Whether or not a later step keeps any of its terms."""
        self._texts.setdefault(terms.column, terms)

    def product(self, terms: Terms, matrix: Any) -> Tensor:
        """A text's weights times a `[terms, columns]` matrix."""
        products = self._products[terms.column]
        start, width = sum(earlier.shape[1] for _, earlier in products), matrix.shape[1]
        products.append((terms, sparse.csr_array(matrix)))
        return self.builder.defer(
            lambda: self._matrix[self._slots[terms.column] + start + np.arange(width)], width
        )

    def finish(self, output: Tensor, folder: Path) -> onnx.ModelProto:
        """Settle each column's type, write the texts' vectorisers, and return the graph."""
        width = 0
        for column in self.columns:
            column.in_model = column in self.used
            if column.in_model:
                self._slots[column] = width
                width += self._settle(column, folder)
        self._matrix = Tensor(self.builder, INPUT, width)
        return self.builder.finish(output, width)

    def _settle(self, column: InferredColumn, folder: Path) -> int:
        """Returns how many columns of the input it takes."""
        is_coded = column in self._known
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
                f"{column.name!r} has infinities, which a bundle refuses; leave those rows out"
            )
        if column.type in ("time", "other") or any(isinstance(cell, str) for cell in cells):
            raise UsageError(
                f"the model takes {column.name!r} as a finite number, and does not say how the "
                "data's values become one; give that column as in training"
            )
        column.type, column.values = "number", ()

    def _list_values(self, column: InferredColumn) -> None:
        values = self._known[column]
        if column in self._hashed:
            self.sample.keep_spellings(column.name)
            counts = self.values(column).astype(object).value_counts()
            values = values | dict.fromkeys(sorted(counts.index[:MOST_LISTED], key=str))
            column.keys = {"encoding": "catboost"}
        else:
            self.sample.keep_spellings(column.name, values)
        values = values | dict.fromkeys(self._look_alikes(column, values))
        is_bool = bool(values) and all(isinstance(value, bool | np.bool_) for value in values)
        if is_bool or (column.type == "bool" and values.keys() <= {0, 1}):
            column.type, column.values, column.keys = "bool", [False, True], {}
            return
        column.type, column.values = "category", list(values) or ["unused"]
        try:
            names = set(map(str, column.listed))
        except (TypeError, ValueError):
            names = set()
        if len(names) != len(column.values):
            raise Unconvertible(f"the categories of {column.name!r}: give them as plain strings")

    def _look_alikes(self, column: InferredColumn, known: Collection[Any]) -> list[str]:
        """The sample's unknown values that a bundle would take for a known one, or for a gap."""
        taken = {"", *(fold(value) for value in known if isinstance(value, str))}
        given = self.values(column).dropna().unique()
        return sorted(
            v for v in given if isinstance(v, str) and v not in known and fold(v) in taken
        )

    def _write_text(self, column: InferredColumn, folder: Path) -> int:
        vocabularies, width = [], 0
        nothing = self._texts[column], sparse.csr_array((len(self._texts[column].terms), 1))
        for terms, matrix in self._products[column] or [nothing]:
            layout = matrix.indptr, matrix.indices + width, matrix.data
            vocabularies.append(
                Vocabulary(terms.analyzer, terms.weighting, terms.terms, terms.idf, *layout)
            )
            width += matrix.shape[1]
        file = f"vectorizer{self.columns.index(column) or ''}.npz"
        write_vocabularies(folder / file, vocabularies, width)
        self.sample.keep_spellings(column.name)
        column.type, column.values, column.keys = "text", (), {"vectorizer": file}
        column.words = vocabularies[0].terms
        return width

    def _look_up(self, raw: Raw, known: Sequence[Any], table: NDArray[Any]) -> Tensor:
        column = raw.column
        if column.type not in ("category", "bool") or column in self._numeric:
            return look_up_number(self._numbers_now(raw), known, table)
        positions, unknown = {value: at for at, value in enumerate(known)}, len(known)
        rows = [positions.get(raw.replaced.get(value, value), unknown) for value in column.values]
        gap = unknown + 1 if raw.gap is GAP else positions.get(raw.gap, unknown)
        return _row(self._code(column), table[[*rows, gap, unknown]])

    def _numbers_now(self, raw: Raw) -> Tensor:
        tensor = self._matrix[self._slots[raw.column]]
        for old, new in raw.replaced.items():
            tensor = tensor.if_missing(new) if old is GAP else tensor.equals(old).where(new, tensor)
        return tensor

    def _code(self, column: InferredColumn) -> Tensor:
        """A position in its values, or -1 if it is unlisted, or -2 if it is missing."""
        code = self._matrix[self._slots[column]].if_missing(-2)
        return code.apply("Floor") if column in self._hashed else code

    def _catboost_hash(self, raw: Raw) -> Tensor:
        """An unlisted value brings its hash along, as a fraction of its code."""
        column = raw.column
        values = [raw.replaced.get(value, value) for value in column.values]
        names = [
            scalars.to_name(int(value) if isinstance(value, bool | np.bool_) else value)
            for value in [*values, "" if raw.gap is GAP else raw.gap]
        ]
        code, slot = self._code(column), self._matrix[self._slots[column]]
        listed = code.look_up([*map(catboost_hash, names), 0])
        return code.equals(-1).where((slot + 1) / CATBOOST_STEP - 2**31, listed)


def look_up_number(number: Tensor, known: Sequence[Any], table: NDArray[Any]) -> Tensor:
    """As `GraphInputs.look_up`, for a column of numbers."""
    if any(isinstance(value, str) for value in known):
        raise Unconvertible("a model that reads one column as strings and as numbers")
    order = np.argsort(values := np.array(known, np.float64))
    nearest, position = number.piecewise(
        [values[order]], [np.append(np.nan, values[order])], [np.append(0, order)]
    )
    position = number.equals(nearest).where(position, len(known))
    return _row(number.if_missing(len(known) + 1, position), table)


def _row(position: Tensor, table: NDArray[Any]) -> Tensor:
    if (width := table.shape[1]) > 1:
        position = position * width + np.arange(width)
    return position.look_up(table.ravel())
