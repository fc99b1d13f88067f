"""Kernels that evaluate trees on binned features.

A row's features are first *binned*: each column of `bins` is a byte that counts how many of some
sorted thresholds (*edges*) a feature is above. Every split then compares two bytes. Trees are
evaluated in groups of `GROUP` that add to the same outputs. `values` is `[leaves, outputs of a
tree]`, and `registers` is `[registers, rows]`.

`walk` follows each row down each tree. `sweep` applies each split to all the rows, which compiles
to vector instructions and is several times faster for small trees. Both sum in the same order, so
their results are bit-identical.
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
"""Per column. The byte 255 marks a missing value that goes right, as it is above every edge."""
EARLY_EXIT_DEPTH: Final = 7
"""Up to this depth, continuing is faster than testing whether a group has reached its leaves."""

SEARCH = np.dtype(
    [
        ("register", np.uint64),
        ("first_edge", np.uint64),
        ("edges", np.uint64),  # 0 for a test of equality with the number at `first_edge`
        ("first_column", np.uint64),
        ("columns", np.int64),  # one for each `MAX_EDGES` edges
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
def _bin_value(search: Any, value: float, rank: np.uint64, column: int) -> Any:
    clamped: Any = min(max(np.int64(rank) - column * MAX_EDGES, 0), MAX_EDGES)
    return np.uint8(pick(math.isnan(value), np.int64(search.missing), np.int64(clamped)))


@kernel
def bin_rows(
    searches: Searches, edges: Floats, levels: int, registers: Matrix, cursors: Words, bins: Bytes
) -> None:
    """Bin a few rows into `bins`, `[rows, columns]`.

    A row's binary searches advance together, so that their memory loads overlap. The longest takes
    `levels` steps, and the others stay in place once they finish. `cursors`, `[searches]`, is
    scratch.
    """
    for row in range(len(bins)):
        for i, search in enumerate(searches):
            cursors[i] = search.first_edge
        for level in range(levels):
            for i, search in enumerate(searches):
                remaining = (np.int64(search.edges) + (1 << level) - 1) >> level
                half, position = np.uint64(remaining >> 1), cursors[i]
                is_above = edges[position + max(half, ONE) - ONE] < registers[search.register, row]
                cursors[i] = pick(is_above, position + half, position)
        for i, search in enumerate(searches):
            value, position = registers[search.register, row], cursors[i]
            passes_last = edges[position] < value if search.edges else edges[position] == value
            rank = position - search.first_edge + np.uint64(passes_last)
            for column in range(search.columns):
                position = search.first_column + np.uint64(column)
                bins[row, position] = _bin_value(search, value, rank, column)


@kernel
def bin_columns(
    searches: Searches, edges: Floats, registers: Matrix, ranks: Words, bins: Bytes
) -> None:
    """Bin many rows into `bins`, `[columns, rows or more]`.

    The binary searches of all the rows advance together. `ranks`, `[rows]`, is scratch.
    """
    for search in searches:
        values, search_edges, count = (
            registers[search.register],
            edges[search.first_edge :],
            search.edges,
        )
        for row in range(len(values)):
            ranks[row] = 0
        while count > np.uint64(8):
            half = count >> ONE
            for row in range(len(values)):
                position = ranks[row]
                ranks[row] = pick(
                    search_edges[position + half - ONE] < values[row], position + half, position
                )
            count -= half
        if count == search.edges:  # few enough to try each, on all the rows in parallel
            for edge in search_edges[:count]:
                for row in range(len(values)):
                    ranks[row] += np.uint64(edge < values[row])
        else:
            for row in range(len(values)):
                position = ranks[row]
                for step in range(8):
                    ranks[row] += np.uint64(search_edges[position + np.uint64(step)] < values[row])
        for row in range(0 if count else len(values)):
            ranks[row] = search_edges[0] == values[row]
        for column in range(search.columns):
            out = bins[search.first_column + np.uint64(column)]
            for row in range(len(values)):
                out[row] = _bin_value(search, values[row], ranks[row], column)


@inline
def _child(slots: Words, bins: Any, node: np.uint64) -> np.uint64:
    """Return the child of `node` that a row goes to.

    A node is 64 bits. From high to low: its children's first slot (32), column (24) and edge (8).
    """
    goes_right = bins[np.uint32(node) >> np.uint32(8)] > np.uint8(node)
    return slots[(node >> np.uint64(32)) + np.uint64(goes_right)]  # type: ignore[no-any-return]


@inline
def _sum_leaves(values: Matrix, k: int, leaves: Any) -> float:
    a, b, c, d, e, f, g, h = leaves
    first = (values[a, k] + values[b, k]) + (values[c, k] + values[d, k])
    return first + ((values[e, k] + values[f, k]) + (values[g, k] + values[h, k]))  # type: ignore[no-any-return]


@kernel
def walk(groups: Groups, slots: Words, values: Matrix, bins: Bytes, registers: Matrix) -> None:
    """Add each tree's leaf value to the registers. `bins` is `[rows, columns]`.

    `slots` holds the nodes, packed as `_child` describes. A leaf's edge is 255 and its slot is its
    own index, so it leads to itself. A group's trees are walked together, so that the processor
    overlaps their loads.
    """
    shift = np.uint64(32)
    for group in groups:
        for row in range(len(bins)):
            row_bins, roots = bins[row], group.roots
            a, b, c, d, e, f, g, h = (
                roots[0],
                roots[1],
                roots[2],
                roots[3],
                roots[4],
                roots[5],
                roots[6],
                roots[7],
            )
            for level in range(group.depth):
                if level > EARLY_EXIT_DEPTH and np.uint8(a & b & c & d & e & f & g & h) == 255:
                    break
                a, b = _child(slots, row_bins, a), _child(slots, row_bins, b)
                c, d = _child(slots, row_bins, c), _child(slots, row_bins, d)
                e, f = _child(slots, row_bins, e), _child(slots, row_bins, f)
                g, h = _child(slots, row_bins, g), _child(slots, row_bins, h)
            leaves = (
                a >> shift,
                b >> shift,
                c >> shift,
                d >> shift,
                e >> shift,
                f >> shift,
                g >> shift,
                h >> shift,
            )
            for k in range(values.shape[1]):
                registers[group.register + np.uint64(k), row] += _sum_leaves(values, k, leaves)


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
    """Do the same as `walk`, one split at a time. `bins` is `[columns, rows or more]`.

    `trees` is `[groups, GROUP]`, and a tree's splits are ordered parents first. `nodes`, `[GROUP,
    bins.shape[1]]`, is scratch for the node that each row has reached in each tree.
    """
    for i, group in enumerate(groups):
        group_trees = trees[i]
        for member in range(GROUP):
            tree, current = group_trees[member], nodes[member]
            root = tree.root
            for row in range(len(current)):
                current[row] = root
            for split in splits[tree.first_split : tree.first_split + tree.splits]:
                column = bins[split.column]
                node, edge, left, right = split.node, split.edge, split.left, split.right
                for row in range(len(current)):
                    child = pick(column[row] > edge, right, left)
                    current[row] = pick(current[row] == node, child, current[row])
        a, b, c, d = (
            group_trees[0].first_leaf,
            group_trees[1].first_leaf,
            group_trees[2].first_leaf,
            group_trees[3].first_leaf,
        )
        e, f, g, h = (
            group_trees[4].first_leaf,
            group_trees[5].first_leaf,
            group_trees[6].first_leaf,
            group_trees[7].first_leaf,
        )
        for k in range(values.shape[1]):
            sums = registers[group.register + np.uint64(k)]
            for row in range(len(sums)):
                first = a + nodes[0, row], b + nodes[1, row], c + nodes[2, row], d + nodes[3, row]
                rest = e + nodes[4, row], f + nodes[5, row], g + nodes[6, row], h + nodes[7, row]
                sums[row] += _sum_leaves(values, k, first + rest)
