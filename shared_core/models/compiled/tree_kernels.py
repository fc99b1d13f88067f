"""Running trees over bytes.

A row's features are first *binned*: each column of `bins` holds how many of some sorted thresholds
a feature is above, so that every split is "is this byte above that one". Trees go in groups of
`GROUP` that add to the same outputs. `values` is `[leaves, outputs of a tree]`.

`walk` follows each row down each tree. `sweep` takes each split to all the rows, which compiles to
vector instructions and is several times faster for small trees. Both add up in the same order, so
they agree to the last bit.
"""

import math
from typing import Annotated, Any, Final

import numpy as np
from numpy.typing import NDArray

from shared_core.native.arrays import Floats, Matrix, Records, Words
from shared_core.native.intrinsics import pick
from shared_core.native.jit import ONE, inline, kernel

GROUP: Final = 8
MAX_EDGES: Final = 254
"""In a column. One more byte is for a missing value that goes right, which no split is below."""
SHALLOW: Final = 7
"""To this depth it is faster to go on than to ask whether all of a group have reached leaves."""

SEARCH = np.dtype(
    [
        ("register", np.uint64),
        ("first_edge", np.uint64),
        ("edges", np.uint64),  # none, for a test of equality with the number at `first_edge`
        ("first_column", np.uint64),
        ("columns", np.int64),  # one for each `MAX_EDGES` of them
        ("missing", np.uint64),  # the byte for a missing value
    ]
)
GROUPS = np.dtype([("register", np.uint64), ("depth", np.int64), ("roots", np.uint64, GROUP)])
TREE = np.dtype(
    [
        ("first_leaf", np.uint64),
        ("first_split", np.int64),
        ("splits", np.int64),
        ("root", np.uint8),
    ],
    align=True,
)
SPLIT = np.dtype(  # nodes are numbered within their tree, leaves first
    [("column", np.uint32), ("node", "u1"), ("edge", "u1"), ("left", "u1"), ("right", "u1")]
)

Searches = Annotated[Records, SEARCH, 1]
Groups = Annotated[Records, GROUPS, 1]
Bytes = Annotated[NDArray[np.uint8], np.uint8, 2]


@inline
def _byte(search: Any, value: float, rank: np.uint64, column: int) -> Any:
    own: Any = min(max(np.int64(rank) - column * MAX_EDGES, 0), MAX_EDGES)
    return np.uint8(pick(math.isnan(value), np.int64(search.missing), np.int64(own)))


@kernel
def bin_rows(
    searches: Searches, edges: Floats, levels: int, registers: Matrix, places: Words, bins: Bytes
) -> None:
    """`bins` is `[rows, columns]`. A row's searches go in step, so that their loads overlap.

    The longest takes `levels` steps, and the others stand still when they are done. `places` is
    scratch, with a word for each.
    """
    for row in range(len(bins)):
        for number, search in enumerate(searches):
            places[number] = search.first_edge
        for level in range(levels):
            for number, search in enumerate(searches):
                left = (np.int64(search.edges) + (1 << level) - 1) >> level
                half, at = np.uint64(left >> 1), places[number]
                is_above = edges[at + max(half, ONE) - ONE] < registers[search.register, row]
                places[number] = pick(is_above, at + half, at)
        for number, search in enumerate(searches):
            value, at = registers[search.register, row], places[number]
            last = edges[at] < value if search.edges else edges[at] == value
            rank = at - search.first_edge + np.uint64(last)
            for column in range(search.columns):
                at = search.first_column + np.uint64(column)
                bins[row, at] = _byte(search, value, rank, column)


@kernel
def bin_columns(
    searches: Searches, edges: Floats, registers: Matrix, ranks: Words, bins: Bytes
) -> None:
    """`bins` is `[columns, rows or more]`. The rows' searches go in step; `ranks` is scratch."""
    for search in searches:
        values, own, count = registers[search.register], edges[search.first_edge :], search.edges
        for row in range(len(values)):
            ranks[row] = 0
        while count > np.uint64(8):
            half = count >> ONE
            for row in range(len(values)):
                at = ranks[row]
                ranks[row] = pick(own[at + half - ONE] < values[row], at + half, at)
            count -= half
        if count == search.edges:  # few enough to try each, on all the rows in parallel
            for edge in own[:count]:
                for row in range(len(values)):
                    ranks[row] += np.uint64(edge < values[row])
        else:
            for row in range(len(values)):
                at = ranks[row]
                for step in range(8):
                    ranks[row] += np.uint64(own[at + np.uint64(step)] < values[row])
        for row in range(0 if count else len(values)):
            ranks[row] = own[0] == values[row]
        for column in range(search.columns):
            out = bins[search.first_column + np.uint64(column)]
            for row in range(len(values)):
                out[row] = _byte(search, values[row], ranks[row], column)


@inline
def _down(slots: Words, bins: Any, node: np.uint64) -> np.uint64:
    """A node is a word: its children's first slot, then its column, then its edge, lowest."""
    goes_right = bins[np.uint32(node) >> np.uint32(8)] > np.uint8(node)
    return slots[(node >> np.uint64(32)) + np.uint64(goes_right)]  # type: ignore[no-any-return]


@inline
def _total(values: Matrix, k: int, leaves: Any) -> float:
    a, b, c, d, e, f, g, h = leaves
    first = (values[a, k] + values[b, k]) + (values[c, k] + values[d, k])
    return first + ((values[e, k] + values[f, k]) + (values[g, k] + values[h, k]))  # type: ignore[no-any-return]


@kernel
def walk(groups: Groups, slots: Words, values: Matrix, bins: Bytes, registers: Matrix) -> None:
    """Add each tree's leaf to the registers. A leaf's edge is 255, and its slot is its number.

    A group's trees are walked together, so that the processor overlaps their loads.
    """
    up = np.uint64(32)
    for group in groups:
        for row in range(len(bins)):
            own, at = bins[row], group.roots
            a, b, c, d, e, f, g, h = at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7]
            for level in range(group.depth):
                if level > SHALLOW and np.uint8(a & b & c & d & e & f & g & h) == 255:
                    break
                a, b = _down(slots, own, a), _down(slots, own, b)
                c, d = _down(slots, own, c), _down(slots, own, d)
                e, f = _down(slots, own, e), _down(slots, own, f)
                g, h = _down(slots, own, g), _down(slots, own, h)
            leaves = a >> up, b >> up, c >> up, d >> up, e >> up, f >> up, g >> up, h >> up
            for k in range(values.shape[1]):
                registers[group.register + np.uint64(k), row] += _total(values, k, leaves)


@kernel
def sweep(
    groups: Groups,
    trees: Annotated[Records, TREE, 2],
    splits: Annotated[Records, SPLIT, 1],
    values: Matrix,
    bins: Bytes,
    nodes: Bytes,
    registers: Matrix,
) -> None:
    """As `walk`. `trees` is `[groups, GROUP]`, and a tree's splits come parents first.

    `nodes`, `[GROUP, as wide as bins]`, is scratch: where each row has got to in each tree.
    """
    for number, group in enumerate(groups):
        own = trees[number]
        for member in range(GROUP):
            tree, at = own[member], nodes[member]
            root = tree.root
            for row in range(len(at)):
                at[row] = root
            for split in splits[tree.first_split : tree.first_split + tree.splits]:
                column = bins[split.column]
                node, edge, left, right = split.node, split.edge, split.left, split.right
                for row in range(len(at)):
                    child = pick(column[row] > edge, right, left)
                    at[row] = pick(at[row] == node, child, at[row])
        a, b, c, d = own[0].first_leaf, own[1].first_leaf, own[2].first_leaf, own[3].first_leaf
        e, f, g, h = own[4].first_leaf, own[5].first_leaf, own[6].first_leaf, own[7].first_leaf
        for k in range(values.shape[1]):
            sums = registers[group.register + np.uint64(k)]
            for row in range(len(sums)):
                first = a + nodes[0, row], b + nodes[1, row], c + nodes[2, row], d + nodes[3, row]
                rest = e + nodes[4, row], f + nodes[5, row], g + nodes[6, row], h + nodes[7, row]
                sums[row] += _total(values, k, first + rest)
