"""Laying out an ensemble for `tree_kernels`, in memory that is linear in its number of nodes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shared_core.models.compiled import tree_kernels as kernels
from shared_core.models.compiled.ensemble import Ensemble
from shared_core.models.compiled.tree_kernels import GROUP, MAX_EDGES
from shared_core.native.arrays import Floats, Ints, Matrix
from shared_core.stages.ladder.base import RungDownError

MIN_SWEEP_ROWS = 24
LANES = 128
"""The rows that a sweep's vectorised loop takes at once.

Rows are padded to a multiple of this, because a remainder would be processed one by one.
"""


class Forest:
    """A program step that reads the registers `inputs` and adds to those from `first_output` on."""

    def __init__(self, ensemble: Ensemble, inputs: Ints, first_output: int) -> None:
        level, roots = _levels(ensemble)
        # Within a tree, leaves come first and then splits, parents before their children.
        order = np.lexsort((level, ~ensemble.is_leaf, ensemble.tree))
        order = order[level[order] >= 0]
        leaves, splits = order[ensemble.is_leaf[order]], order[~ensemble.is_leaf[order]]
        searches, edges, column, edge = _bins(ensemble, splits, inputs)
        self._column_count = int(column.max(initial=0)) + 1
        if self._column_count >= 1 << 24:
            raise RungDownError("the trees have too many distinct split conditions")
        levels = (int(searches["edges"].max(initial=1)) - 1).bit_length()
        self._search_count = len(searches)
        self._bin_rows = partial(kernels.bin_rows, searches, edges, levels)
        self._bin_columns = partial(kernels.bin_columns, searches, edges)

        values, outputs = _values(ensemble, leaves, len(roots))
        # The extra last tree pads incomplete groups. It is a single leaf with the value 0.
        depths = np.zeros(len(roots) + 1, np.int64)
        np.maximum.at(depths, ensemble.tree, level)
        members = _grouped(outputs, depths)
        groups = np.zeros(len(members), kernels.GROUPS)
        groups["register"] = first_output + outputs[members[:, 0]]
        groups["depth"] = depths[members].max(axis=1)

        packed_nodes = np.zeros(len(level), np.int64)
        packed_leaves = np.arange(len(values)) << 32 | 255
        packed_nodes[leaves] = packed_leaves[:-1]
        packed_nodes[splits] = (len(values) + 2 * np.arange(len(splits))) << 32 | column << 8 | edge
        children = np.column_stack([ensemble.left[splits], ensemble.right[splits]])
        groups["roots"] = np.append(packed_nodes[roots], packed_leaves[-1])[members]
        slots = np.append(packed_leaves, packed_nodes[children]).astype(np.uint64)
        self._walk = partial(kernels.walk, groups, slots, values)

        self._sweep = None
        sizes = np.bincount(ensemble.tree[order])
        if sizes.max() <= 256:
            index_in_tree = np.zeros(len(level), np.int64)
            index_in_tree[order] = np.arange(len(order)) - np.repeat(
                np.cumsum(sizes) - sizes, sizes
            )
            counts = np.bincount(ensemble.tree[splits], minlength=len(roots) + 1)
            leaf_counts = np.append(sizes, 1) - counts
            trees = _records(
                kernels.TREE,
                np.cumsum(leaf_counts) - leaf_counts,
                np.cumsum(counts) - counts,
                counts,
                np.append(index_in_tree[roots], 0),
            )
            tests = _records(
                kernels.SPLIT, column, index_in_tree[splits], edge, *index_in_tree[children].T
            )
            self._sweep = partial(kernels.sweep, groups, trees[members], tests, values)

    def calls_for(self, registers: Matrix) -> list[Callable[[], None]]:
        """Return this step as kernel calls bound to `registers`, for repeated use on a few rows."""
        bins = np.empty((registers.shape[1], self._column_count), np.uint8)
        cursors = np.empty(self._search_count, np.uint64)
        return [
            partial(self._bin_rows, registers, cursors, bins),
            partial(self._walk, bins, registers),
        ]

    def __call__(self, registers: Matrix) -> None:
        rows = registers.shape[1]
        bins = np.empty((self._column_count, -(-rows // LANES) * LANES), np.uint8)
        self._bin_columns(registers, np.empty(rows, np.uint64), bins)
        if self._sweep:
            self._sweep(bins, np.empty((GROUP, bins.shape[1]), np.uint8), registers)
        else:
            self._walk(np.ascontiguousarray(bins.T[:rows]), registers)


def _records(dtype: np.dtype[Any], *columns: Any) -> NDArray[Any]:
    records = np.zeros(len(columns[0]), dtype)
    for name, column in zip(dtype.names or (), columns, strict=True):
        records[name] = column
    return records


def _levels(ensemble: Ensemble) -> tuple[Ints, Ints]:
    """Return each node's greatest depth (-1 if unreachable), and each tree's root (first node)."""
    _, roots = np.unique(ensemble.tree, return_index=True)
    level, nodes = np.full(len(ensemble.tree), -1), roots
    for depth in range(int(np.bincount(ensemble.tree).max()) + 1):
        level[nodes] = depth
        nodes = nodes[~ensemble.is_leaf[nodes]]
        if not len(nodes):
            return level, roots
        nodes = np.unique(np.append(ensemble.left[nodes], ensemble.right[nodes]))
    raise RungDownError("one of the trees has a cycle")


def _bins(ensemble: Ensemble, splits: Ints, inputs: Ints) -> tuple[Any, Floats, Ints, Ints]:
    """Return the `SEARCH` records, their sorted edges, and each split's bin column and edge."""
    register, threshold = inputs[ensemble.feature[splits]], ensemble.threshold[splits]
    equal, missing = ensemble.tests_equal[splits], ensemble.missing_goes_right[splits]
    kind = register << 2 | equal << 1 | missing
    order = np.lexsort((threshold, kind))
    kind, threshold = kind[order], threshold[order]
    new_kind = np.append(True, kind[1:] != kind[:-1])[: len(kind)]
    new_edge = new_kind | np.append(True, threshold[1:] != threshold[:-1])[: len(kind)]
    new_search = new_kind | (new_edge & equal[order])
    search, position = np.cumsum(new_search) - 1, np.cumsum(new_edge) - 1
    first_edge, heads = position[new_search], order[new_search]
    counts = np.diff(first_edge, append=new_edge.sum())
    widths = (counts - 1) // MAX_EDGES + 1
    first_column = np.cumsum(widths) - widths
    rank = np.empty_like(order)
    rank[order] = position - first_edge[search] + first_column[search] * MAX_EDGES
    # Each search's edges end in infinities, so that it may read a little past them.
    padded = first_edge + 8 * np.arange(len(counts))
    edges = np.full(new_edge.sum() + 8 * len(counts), np.inf)
    edges[(position + 8 * search)[new_edge]] = threshold[new_edge]
    parts = register[heads], padded, counts * ~equal[heads], first_column, widths
    searches = _records(kernels.SEARCH, *parts, 255 * missing[heads])
    return searches, edges, rank // MAX_EDGES, rank % MAX_EDGES


def _values(ensemble: Ensemble, leaves: Ints, trees: int) -> tuple[Matrix, Ints]:
    """Return the leaves' values, with the padding tree's last, and each tree's first output."""
    leaf_index = np.full(len(ensemble.tree), -1)
    leaf_index[leaves] = np.arange(len(leaves))
    is_reachable = leaf_index[ensemble.weight_node] >= 0
    node, output = ensemble.weight_node[is_reachable], ensemble.weight_output[is_reachable]
    outputs = np.zeros(trees, np.int64)
    outputs[ensemble.tree[node]] = output
    if (outputs[ensemble.tree[node]] == output).all():  # boosting: a tree serves one output
        width, output = 1, np.zeros_like(output)
    else:
        width, outputs = len(ensemble.base), np.zeros_like(outputs)
    cells = leaf_index[node] * width + output
    values = np.bincount(cells, ensemble.weight[is_reachable], (len(leaves) + 1) * width)
    return values.astype(np.float64).reshape(-1, width), outputs


def _grouped(outputs: Ints, depths: Ints) -> NDArray[np.int64]:
    """Return `[groups, GROUP]`: trees with one output and similar depth, padded to full groups."""
    parts = []
    for output in np.unique(outputs):
        trees = np.flatnonzero(outputs == output)
        trees = trees[np.argsort(depths[trees], kind="stable")]
        parts.append(np.append(trees, np.full(-len(trees) % GROUP, len(outputs))))
    return np.concatenate(parts).reshape(-1, GROUP)
