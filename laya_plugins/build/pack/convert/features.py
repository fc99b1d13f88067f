"""The columns that pass from one step of a model to the next, each with its origin.

Nothing is computed until a step asks for numbers. A category can therefore be passed on to the
encoder that knows it, and a text's vocabulary is never expanded into a dense matrix.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike, NDArray
from scipy import sparse

from laya_plugins.build.pack.columns import InferredColumn
from laya_plugins.build.pack.convert.inputs import GraphInputs, RawColumn, TextTerms, look_up_number
from laya_plugins.build.pack.graph import Tensor, Unconvertible, join, total
from laya_plugins.errors import UsageError

MAX_DENSE_TERMS = 20_000

Origin = RawColumn | TextTerms | Tensor


@dataclass(frozen=True, eq=False)
class MatrixProduct(Tensor):
    """A value derived from a matrix product, whose last bits depend on the library and batch."""

    is_fp32: bool
    """Whether the original computes that product in FP32."""


@dataclass(frozen=True, eq=False)
class Features:
    """The input or output columns of a step."""

    inputs: GraphInputs
    origins: Sequence[Origin]
    """For each column: the raw column, text terms or tensor that it comes from."""
    positions: NDArray[np.intp]
    """For each column: its index within its origin."""
    dtypes: NDArray[Any]
    """For each column: the character code of its dtype in the original, such as "f"."""
    is_sparse: bool = False
    """Whether the original has a sparse matrix here. XGBoost treats its zeros as missing."""

    @classmethod
    def from_records(cls, inputs: GraphInputs) -> "Features":
        """Return the records' raw columns, which are the input of the first step."""
        parts = [
            cls.from_origin(inputs, RawColumn(column), column.size, inputs.sample.dtype(column))
            for column in inputs.columns
        ]
        return cls.joined(parts, inputs.sample.is_sparse)

    @classmethod
    def from_origin(
        cls, inputs: GraphInputs, origin: Origin, width: int, dtype: DTypeLike
    ) -> "Features":
        """Return all `width` columns of one origin."""
        return cls(inputs, [origin] * width, np.arange(width), np.full(width, np.dtype(dtype).char))

    @classmethod
    def joined(cls, parts: Sequence["Features"], is_sparse: bool) -> "Features":
        """Concatenate the columns of `parts`."""
        origins = [origin for part in parts for origin in part.origins]
        positions = np.concatenate([part.positions for part in parts])
        dtypes = np.concatenate([part.dtypes for part in parts])
        return cls(parts[0].inputs, origins, positions, dtypes, is_sparse)

    def __len__(self) -> int:
        return len(self.origins)

    def __getitem__(self, columns: Any) -> "Features":
        chosen = np.atleast_1d(np.arange(len(self))[columns])
        origins = [self.origins[index] for index in chosen.tolist()]
        return Features(
            self.inputs, origins, self.positions[chosen], self.dtypes[chosen], self.is_sparse
        )

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of a single array that holds all the columns."""
        return np.result_type(*set(self.dtypes.tolist()))

    @property
    def is_fp32(self) -> bool:
        """Whether scikit-learn would compute with these columns in FP32."""
        return self.dtype == np.float32

    def as_array(self) -> "Features":
        """Give all columns one dtype, as converting a DataFrame to an array does."""
        return dataclasses.replace(self, dtypes=np.full(len(self), self.dtype.char))

    def computed(
        self, tensor: Tensor, is_sparse: bool = False, dtype: DTypeLike | None = None
    ) -> "Features":
        """Wrap a step's result. `dtype` defaults to FP32 for FP32 input, and else to FP64."""
        dtype = dtype or (np.float32 if self.is_fp32 else np.float64)
        origin = tensor.round_to_fp32(dtype == np.float32)
        if products := [p for p in {tensor, *self.origins} if isinstance(p, MatrixProduct)]:
            is_fp32 = any(product.is_fp32 for product in products)
            origin = MatrixProduct(origin.builder, origin.name, origin.width, is_fp32)
        result = Features.from_origin(self.inputs, origin, tensor.width, dtype)
        return dataclasses.replace(result, is_sparse=is_sparse)

    def projected(self, tensor: Tensor) -> "Features":
        """Like `computed`, for a step that multiplies matrices."""
        return self.computed(MatrixProduct(tensor.builder, tensor.name, tensor.width, self.is_fp32))

    def scaled(self, factor: float) -> "Features":
        """Multiply by a number. For text terms, the factor goes into later products."""
        terms = self.origins[0]
        if isinstance(terms, TextTerms) and len(set(self.origins)) == 1:
            terms = dataclasses.replace(terms, factor=terms.factor * factor)
            return dataclasses.replace(self, origins=[terms] * len(self))
        return self.computed(self.numbers() * factor, self.is_sparse)

    def mark_used(self) -> "Features":
        """Record that a step reads these columns, which makes them model inputs in the bundle."""
        for origin in dict.fromkeys(self.origins):
            if isinstance(origin, RawColumn):
                if origin.column.absent_error:
                    raise UsageError(origin.column.absent_error)
                self.inputs.used.add(origin.column)
        return self

    def raw(self, index: int) -> RawColumn | None:
        """Return the origin at `index` if it is still a raw column, other than a vector."""
        origin = self.origins[index]
        return origin if isinstance(origin, RawColumn) and origin.column.type != "vector" else None

    def column(self, index: int) -> InferredColumn | None:
        return raw.column if (raw := self.raw(index)) else None

    def values(self, index: int) -> pd.Series | None:
        """Return the sample's values for the column at `index`, if it is still a raw column."""
        return self.inputs.values(raw.column) if (raw := self.raw(index)) else None

    def numbers(self) -> Tensor:
        """Return all the columns as one dense tensor."""
        tensors, order = [], []
        for origin, columns in self._groups():
            positions = self.positions[columns]
            if isinstance(origin, Tensor):
                tensors.append(origin[positions])
            elif isinstance(origin, TextTerms):
                if len(columns) > MAX_DENSE_TERMS:
                    raise Unconvertible(
                        f"a step that takes {len(columns):,} terms as dense numbers"
                    )
                identity = sparse.eye_array(len(columns))
                tensors.append(
                    self.inputs.product(origin, _scatter_rows(origin, positions, identity))
                )
            else:
                cells: Any = [
                    (self.origins[index], int(self.positions[index])) for index in columns
                ]
                tensors.append(self.inputs.numbers(cells))
            order += columns
        return join(tensors)[np.argsort(order)]

    def dot(self, weights: Any) -> Tensor:
        """Multiply by a `[columns, outputs]` matrix, without making text terms dense."""
        weights = np.asarray(weights.toarray() if sparse.issparse(weights) else weights, np.float64)
        products, dense = [], []
        for origin, columns in self._groups():
            if isinstance(origin, TextTerms):
                matrix = _scatter_rows(origin, self.positions[columns], weights[columns])
                products.append(self.inputs.product(origin, matrix))
            else:
                dense += columns
        if dense := sorted(dense):
            products.append(self[dense].numbers() @ weights[dense])
        return total(products)

    def look_up(self, index: int, known: Sequence[Any], table: Any) -> Tensor:
        """Map the category at `index` to a row of `table`.

        The table has a row for each of `known`, then one for unknown values, then one for missing.
        """
        table = np.asarray(table, np.float64).reshape(len(known) + 2, -1)
        if raw := self.raw(index):
            return self.inputs.look_up(raw, known, table)
        return look_up_number(self[index].numbers(), known, table)

    def codes(self, index: int, known: Sequence[Any]) -> Tensor:
        """Return a category's index in `known`, or NaN if it is unknown, like pandas' codes."""
        return self.look_up(index, known, [*range(len(known)), np.nan, np.nan])

    def with_columns(self, tensors: dict[int, Tensor]) -> "Features":
        """Return a copy with the columns at some indices replaced by `tensors`."""
        origins, positions = list(self.origins), self.positions.copy()
        for index, tensor in tensors.items():
            origins[index], positions[index] = tensor, 0
        return dataclasses.replace(self, origins=origins, positions=positions)

    def _groups(self) -> Iterator[tuple[Origin | None, list[int]]]:
        """Group the column indices by origin. All raw columns are grouped under `None`."""
        groups: dict[Origin | None, list[int]] = {}
        for index, origin in enumerate(self.origins):
            groups.setdefault(None if isinstance(origin, RawColumn) else origin, []).append(index)
        return iter(groups.items())


def _scatter_rows(terms: TextTerms, positions: NDArray[np.intp], rows: Any) -> Any:
    """Return a matrix with a row per term: `rows` times the factor at `positions`, else zeros."""
    entries = np.full(len(positions), terms.factor), (positions, np.arange(len(positions)))
    return sparse.csr_array(entries, (len(terms.terms), len(positions))) @ sparse.csr_array(rows)
