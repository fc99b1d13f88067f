"""What passes from one step of a model to the next: columns, each traced to where it came from.

Nothing is computed until a step asks for numbers. So a category can be passed along to the
encoder that knows it, and a text's vocabulary is never laid out as a dense matrix.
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
from laya_plugins.build.pack.convert.inputs import GraphInputs, Raw, Terms, look_up_number
from laya_plugins.build.pack.graph import Tensor, Unconvertible, join, total
from laya_plugins.errors import UsageError

MOST_DENSE_TERMS = 20_000

Origin = Raw | Terms | Tensor


@dataclass(frozen=True, eq=False)
class Product(Tensor):
    """What follows from a matrix product, whose last bits depend on the library and the batch."""

    is_single: bool
    """Whether the original works that product out in FP32."""


@dataclass(frozen=True, eq=False)
class Features:
    inputs: GraphInputs
    origins: Sequence[Origin]
    """For each column."""
    positions: NDArray[np.intp]
    """For each column: its place in its origin."""
    dtypes: NDArray[Any]
    """For each column: the code of the dtype that the original holds it in, such as "f"."""
    is_sparse: bool = False
    """Whether the original holds a sparse matrix here, whose zeros XGBoost takes as missing."""

    @classmethod
    def of_records(cls, inputs: GraphInputs) -> "Features":
        parts = [
            cls.whole(inputs, Raw(column), column.size, inputs.sample.dtype(column))
            for column in inputs.columns
        ]
        return cls.joined(parts, inputs.sample.is_sparse)

    @classmethod
    def whole(cls, inputs: GraphInputs, origin: Origin, width: int, dtype: DTypeLike) -> "Features":
        return cls(inputs, [origin] * width, np.arange(width), np.full(width, np.dtype(dtype).char))

    @classmethod
    def joined(cls, parts: Sequence["Features"], is_sparse: bool) -> "Features":
        origins = [origin for part in parts for origin in part.origins]
        positions = np.concatenate([part.positions for part in parts])
        dtypes = np.concatenate([part.dtypes for part in parts])
        return cls(parts[0].inputs, origins, positions, dtypes, is_sparse)

    def __len__(self) -> int:
        return len(self.origins)

    def __getitem__(self, columns: Any) -> "Features":
        chosen = np.atleast_1d(np.arange(len(self))[columns])
        origins = [self.origins[at] for at in chosen.tolist()]
        return Features(
            self.inputs, origins, self.positions[chosen], self.dtypes[chosen], self.is_sparse
        )

    @property
    def dtype(self) -> np.dtype[Any]:
        """Of the one array that holds them all."""
        return np.result_type(*set(self.dtypes.tolist()))

    @property
    def is_single(self) -> bool:
        """Whether scikit-learn would do its arithmetic on them in FP32."""
        return self.dtype == np.float32

    def as_array(self) -> "Features":
        """No longer a DataFrame, and so all of one dtype."""
        return dataclasses.replace(self, dtypes=np.full(len(self), self.dtype.char))

    def computed(
        self, tensor: Tensor, is_sparse: bool = False, dtype: DTypeLike | None = None
    ) -> "Features":
        """A step's result. Unless it has a `dtype`, it is FP32 if these are, and else FP64."""
        dtype = dtype or (np.float32 if self.is_single else np.float64)
        origin = tensor.single(dtype == np.float32)
        if products := [p for p in {tensor, *self.origins} if isinstance(p, Product)]:
            is_single = any(product.is_single for product in products)
            origin = Product(origin.builder, origin.name, origin.width, is_single)
        made = Features.whole(self.inputs, origin, tensor.width, dtype)
        return dataclasses.replace(made, is_sparse=is_sparse)

    def projected(self, tensor: Tensor) -> "Features":
        """As `computed`, for a step that multiplies matrices."""
        return self.computed(Product(tensor.builder, tensor.name, tensor.width, self.is_single))

    def scaled(self, factor: float) -> "Features":
        """Times a number. Terms stay terms, since their products can take the factor along."""
        terms = self.origins[0]
        if isinstance(terms, Terms) and len(set(self.origins)) == 1:
            terms = dataclasses.replace(terms, factor=terms.factor * factor)
            return dataclasses.replace(self, origins=[terms] * len(self))
        return self.computed(self.numbers() * factor, self.is_sparse)

    def used(self) -> "Features":
        """Note that a step takes these, so that records must have them."""
        for origin in dict.fromkeys(self.origins):
            if isinstance(origin, Raw):
                if origin.column.absence:
                    raise UsageError(origin.column.absence)
                self.inputs.used.add(origin.column)
        return self

    def raw(self, at: int) -> Raw | None:
        """The column at a place, if it is still one of the records' own."""
        origin = self.origins[at]
        return origin if isinstance(origin, Raw) and origin.column.type != "vector" else None

    def column(self, at: int) -> InferredColumn | None:
        return raw.column if (raw := self.raw(at)) else None

    def values(self, at: int) -> pd.Series | None:
        """The sample's, for a column that is still one of the records' own."""
        return self.inputs.values(raw.column) if (raw := self.raw(at)) else None

    def numbers(self) -> Tensor:
        tensors, order = [], []
        for origin, columns in self._groups():
            positions = self.positions[columns]
            if isinstance(origin, Tensor):
                tensors.append(origin[positions])
            elif isinstance(origin, Terms):
                if len(columns) > MOST_DENSE_TERMS:
                    raise Unconvertible(
                        f"a step that takes {len(columns):,} terms as dense numbers"
                    )
                identity = sparse.eye_array(len(columns))
                tensors.append(self.inputs.product(origin, _spread(origin, positions, identity)))
            else:
                cells: Any = [(self.origins[at], int(self.positions[at])) for at in columns]
                tensors.append(self.inputs.numbers(cells))
            order += columns
        return join(tensors)[np.argsort(order)]

    def dot(self, weights: Any) -> Tensor:
        """The product with `[columns, outputs]`."""
        weights = np.asarray(weights.toarray() if sparse.issparse(weights) else weights, np.float64)
        products, dense = [], []
        for origin, columns in self._groups():
            if isinstance(origin, Terms):
                matrix = _spread(origin, self.positions[columns], weights[columns])
                products.append(self.inputs.product(origin, matrix))
            else:
                dense += columns
        if dense := sorted(dense):
            products.append(self[dense].numbers() @ weights[dense])
        return total(products)

    def look_up(self, at: int, known: Sequence[Any], table: Any) -> Tensor:
        """For a category: a row of `table`, which has `known`, then unknown, then a gap."""
        table = np.asarray(table, np.float64).reshape(len(known) + 2, -1)
        if raw := self.raw(at):
            return self.inputs.look_up(raw, known, table)
        return look_up_number(self[at].numbers(), known, table)

    def codes(self, at: int, known: Sequence[Any]) -> Tensor:
        """A category's position in `known`, as pandas gives it: missing if it is unknown."""
        return self.look_up(at, known, [*range(len(known)), np.nan, np.nan])

    def with_columns(self, tensors: dict[int, Tensor]) -> "Features":
        """With some columns replaced."""
        origins, positions = list(self.origins), self.positions.copy()
        for at, tensor in tensors.items():
            origins[at], positions[at] = tensor, 0
        return dataclasses.replace(self, origins=origins, positions=positions)

    def _groups(self) -> Iterator[tuple[Origin | None, list[int]]]:
        """The columns by origin. The raw ones go together, under `None`."""
        groups: dict[Origin | None, list[int]] = {}
        for at, origin in enumerate(self.origins):
            groups.setdefault(None if isinstance(origin, Raw) else origin, []).append(at)
        return iter(groups.items())


def _spread(terms: Terms, positions: NDArray[np.intp], rows: Any) -> Any:
    """A matrix with a row for each term, from `rows` for those at `positions`."""
    places = np.full(len(positions), terms.factor), (positions, np.arange(len(positions)))
    return sparse.csr_array(places, (len(terms.terms), len(positions))) @ sparse.csr_array(rows)
