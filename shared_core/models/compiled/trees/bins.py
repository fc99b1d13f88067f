"""Binning, which turns a row's features into bytes so that every split is the same cheap test.

A split goes right if `bins[column] & mask > edge`. A feature has as many columns as it needs:

- For thresholds, a byte counts how many of up to 127 sorted thresholds the value is above.
- For categories, a byte has a bit for each of 7 categories, so one test covers a set of them.
- A missing value is 128 in either kind. The mask's top bit therefore sends it left or right.

A *search* finds a value's rank among a feature's thresholds or categories. They are stored as a
B-tree, so one vector comparison descends one level.
"""

import math
from typing import Annotated, Any, Final

import numpy as np
from numpy.typing import NDArray

from shared_core.models.compiled.trees.ensemble import Ensemble
from shared_core.native import vectors
from shared_core.native.arrays import Bytes, Floats, Ints, Links, Matrix, Records, aligned
from shared_core.native.calls import round_up
from shared_core.native.intrinsics import keep_scalar, pick
from shared_core.native.jit import inline, kernel
from shared_core.stages.ladder.base import RungDownError

MISSING: Final = 128
THRESHOLDS_PER_COLUMN: Final = 127
CATEGORIES_PER_COLUMN: Final = 7
MAX_COLUMNS: Final = 1 << 16
FAN_OUT: Final = 8

TEST = np.dtype([("edge", np.uint8), ("mask", np.uint8), ("column", np.uint16)])
SEARCH = np.dtype(
    [
        ("register", np.uint64),
        ("is_category", np.int64),
        ("first_column", np.uint64),
        ("columns", np.int64),
        ("levels", np.int64),
        ("starts", np.uint32, 8),  # where each level of the B-tree is in `keys`, from its root
    ],
    align=True,  # or a GPU reads each field a byte at a time
)
Searches = Annotated[Records, SEARCH, 1]


class Binning:
    """The searches that an ensemble's splits need, and each node's `TEST` on their results."""

    def __init__(self, ensemble: Ensemble, inputs: Ints) -> None:
        self.tests = np.zeros(len(ensemble.tree), TEST)
        self.columns = self._key_count = 0
        self._levels: list[Floats] = []
        splits = np.flatnonzero(~ensemble.is_leaf)
        kinds = 2 * inputs[ensemble.feature[splits]] + ensemble.tests_equal[splits]
        order = np.argsort(kinds, kind="stable")
        distinct_kinds, starts = np.unique(kinds[order], return_index=True)
        by_kind = zip(distinct_kinds.tolist(), np.split(splits[order], starts[1:]), strict=False)
        searches = [self._add_search(ensemble, nodes, *divmod(kind, 2)) for kind, nodes in by_kind]
        # Similar searches are adjacent, so that the processor predicts the kernels' branches.
        self.searches = np.sort(
            np.array(searches, SEARCH), order=["is_category", "levels", "columns"]
        )
        self.keys = aligned(np.hstack([[], *self._levels]))

    def _add_search(
        self, ensemble: Ensemble, nodes: NDArray[Any], register: int, is_category: int
    ) -> tuple[Any, ...]:
        keys, rank = np.unique(ensemble.threshold[nodes], return_inverse=True)
        per_column = CATEGORIES_PER_COLUMN if is_category else THRESHOLDS_PER_COLUMN
        column, position = np.divmod(rank, per_column)
        first_column, columns = self.columns, int(column.max()) + 1
        self.columns += columns
        if self.columns > MAX_COLUMNS:
            raise RungDownError("the trees have too many distinct split conditions")
        self.tests["column"][nodes] = first_column + column
        self.tests["edge"][nodes] = 0 if is_category else position
        value_bits = 1 << position if is_category else MISSING - 1
        self.tests["mask"][nodes] = value_bits | MISSING * ensemble.missing_goes_right[nodes]
        starts: list[int] = []
        for level in _b_tree(keys):
            starts.append(self._key_count)
            self._levels.append(level)
            self._key_count += len(level)
        padded_starts = (starts + [0] * 8)[:8]
        return register, is_category, first_column, columns, len(starts), padded_starts


def _b_tree(keys: Floats) -> list[Floats]:
    """Return the levels from the root down. Each holds the last key of every node in the next."""
    level, levels = np.append(keys, np.inf), list[Floats]()
    while not levels or len(level) > 1:
        padding = np.full(round_up(len(level), FAN_OUT) - len(level), np.inf)
        levels.insert(0, np.append(level, padding))
        level = levels[0][FAN_OUT - 1 :: FAN_OUT]
    return levels


@inline
def _descend(keys: Floats, level_start: int, node: int, value: float) -> int:
    separators = vectors.load(keys, level_start + FAN_OUT * node)
    return FAN_OUT * node + vectors.count(vectors.splat(value) > separators)  # type: ignore[no-any-return]


@inline
def _category_rank(search: Any, keys: Floats, rank: int, value: float) -> int:
    """Return `rank` if the value is the category of that rank, or else -1."""
    is_equal = keys[np.uint64(search.starts[search.levels - 1] + rank)] == value
    return pick(is_equal, rank, -1)  # type: ignore[no-any-return]


@inline
def _byte(is_category: int, value: float, rank: int, column: int) -> Any:
    if is_category:
        bit = rank - column * CATEGORIES_PER_COLUMN
        byte = pick((bit >= 0) & (bit < CATEGORIES_PER_COLUMN), 1 << (bit & 7), 0)
    else:
        byte = min(max(rank - column * THRESHOLDS_PER_COLUMN, 0), THRESHOLDS_PER_COLUMN)
    return np.uint8(pick(math.isnan(value), MISSING, byte))


@kernel
def bin_by_row(searches: Searches, keys: Floats, registers: Matrix, bins: Bytes) -> None:
    """Bin `registers`, `[registers, rows]`, into `bins`, `[rows, columns or more]`."""
    for row in range(len(bins)):
        for search in searches:
            value, first_column = registers[search.register, row], search.first_column
            rank = _descend(keys, search.starts[0], 0, value)
            for level in range(1, search.levels):
                keep_scalar()
                rank = _descend(keys, search.starts[np.uint64(level)], rank, value)
            if search.columns == 1 and not search.is_category:  # as for most features
                bins[row, first_column] = pick(math.isnan(value), MISSING, rank)
                continue
            if search.is_category:
                rank = _category_rank(search, keys, rank, value)
            for column in range(search.columns):
                keep_scalar()
                byte = _byte(search.is_category, value, rank, column)
                bins[row, first_column + np.uint64(column)] = byte


@kernel
def bin_by_column(
    searches: Searches, keys: Floats, registers: Matrix, ranks: Links, bins: Bytes
) -> None:
    """Bin `registers` into `bins`, `[columns, rows or more]`. `ranks`, `[rows]`, is scratch."""
    for search in searches:
        values, is_category = registers[search.register], search.is_category
        if search.levels == 1 and keys[search.starts[0] + 1] == math.inf and not is_category:
            threshold, out = keys[search.starts[0]], bins[search.first_column]
            for row in range(len(values)):  # one threshold, as on a one-hot column
                out[row] = MISSING * math.isnan(values[row]) + (values[row] > threshold)
            continue
        start = search.starts[0]
        for row in range(len(values)):
            ranks[row] = _descend(keys, start, 0, values[row])
        for start in search.starts[1 : search.levels]:
            for row in range(len(values)):
                ranks[row] = _descend(keys, start, ranks[row], values[row])
        for row in range(len(values) if is_category else 0):
            ranks[row] = _category_rank(search, keys, ranks[row], values[row])
        for column in range(search.columns):
            out = bins[search.first_column + np.uint64(column)]
            for row in range(len(values)):
                out[row] = _byte(is_category, values[row], ranks[row], column)


@inline
def goes_right(column_bins: Any, mask: Any, edge: Any) -> Any:
    """Apply a test to a vector of bins. `mask` and `edge` are vectors too."""
    return (column_bins & mask) > edge
