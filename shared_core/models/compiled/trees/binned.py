"""`BinnedTrees`: an ensemble with byte tests and integer leaves, from which each layout is made.

Leaves are fixed-point numbers of 48 bits. Their sums are exact, so the order in which trees are
added does not matter, and a record gets the same scores from every kernel and in every batch.
"""

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from shared_core.models.compiled.trees.bins import TEST, Binning
from shared_core.models.compiled.trees.ensemble import Ensemble
from shared_core.native.arrays import IntMatrix, Ints, Matrix
from shared_core.stages.ladder.base import RungDownError

LEAF_BYTES: Final = 6
MAX_SYMMETRIC_DEPTH: Final = 8
"""So that a leaf's index fits in a byte."""
FP32_ROUNDING: Final = 2.0**-25
MAX_ERROR: Final = 1e-7
"""How far fixed point may move a sum of leaves, beyond what rounding each to FP32 would."""


class BinnedTrees:
    """The reachable nodes of an ensemble.

    A sum of `values`, plus `offset`, times `step`, is the sum of the original leaves. `tests`,
    `left` and `right` have an element for each of the ensemble's nodes.
    """

    def __init__(self, ensemble: Ensemble, binning: Binning) -> None:
        self.columns, self.tree, self.right = binning.columns, ensemble.tree, ensemble.right
        self.tests, self.left = _merge_category_chains(ensemble, binning.tests)
        self.is_leaf = ensemble.is_leaf
        _, self.roots = np.unique(self.tree, return_index=True)
        self.level = self._levels()
        reachable = np.lexsort((self.level, self.tree))
        reachable = reachable[self.level[reachable] >= 0]
        self.leaves, self.splits = (reachable[self.is_leaf[reachable] == n] for n in (True, False))
        """Each in order of tree, and then of level."""

        trees = len(self.roots)
        self.leaf_counts = np.bincount(self.tree[self.leaves], minlength=trees)
        self.split_counts = np.bincount(self.tree[self.splits], minlength=trees)
        self.first_leaf = starts_of(self.leaf_counts)
        self.rank = np.zeros(len(self.tree), np.int64)
        """A leaf's position among its tree's leaves, or a split's among its tree's splits."""
        self.rank[self.leaves] = ranks_within(self.leaf_counts)
        self.rank[self.splits] = ranks_within(self.split_counts)
        self.depths = np.zeros(trees, np.int64)
        np.maximum.at(self.depths, self.tree, self.level)

        weights, self.output = self._weights(ensemble)
        """Each tree's first output."""
        self.width = weights.shape[1]
        """The number of adjacent outputs that each tree adds to."""
        self.values, self.offset, self.step = self._to_fixed_point(weights, len(ensemble.base))

    def groups(self, size: int, key: Ints) -> list[Ints]:
        """Return groups of at most `size` trees with the same outputs and a similar `key`.

        A tree that is a single leaf is left out, because `offset` already includes it.
        """
        trees = np.lexsort((key, self.output))
        trees = trees[self.split_counts[trees] > 0]
        by_output = np.split(trees, np.flatnonzero(np.diff(self.output[trees])) + 1)
        return [part[n : n + size] for part in by_output for n in range(0, len(part), size)]

    def leaf_index(self, nodes: NDArray[Any]) -> NDArray[Any]:
        """Return the rows of `values` for some leaves."""
        return self.first_leaf[self.tree[nodes]] + self.rank[nodes]  # type: ignore[no-any-return]

    def _levels(self) -> Ints:
        """Return each node's greatest depth, or -1 if it is unreachable."""
        level, nodes = np.full(len(self.tree), -1), self.roots
        for depth in range(int(np.bincount(self.tree).max()) + 1):
            level[nodes] = depth
            nodes = nodes[~self.is_leaf[nodes]]
            if not len(nodes):
                return level
            nodes = np.unique(np.append(self.left[nodes], self.right[nodes]))
        raise RungDownError("one of the trees has a cycle")

    def _weights(self, ensemble: Ensemble) -> tuple[Matrix, Ints]:
        """Return the values, `[leaves, outputs of a tree]`, and each tree's first output."""
        is_used = (self.level >= 0)[ensemble.weight_node] & self.is_leaf[ensemble.weight_node]
        node, output = ensemble.weight_node[is_used], ensemble.weight_output[is_used]
        first_output = np.zeros(len(self.roots), np.int64)
        first_output[self.tree[node]] = output
        if (first_output[self.tree[node]] == output).all():  # boosting: a tree serves one output
            width, output = 1, np.zeros_like(output)
        else:
            width, first_output = len(ensemble.base), np.zeros_like(first_output)
        cells = self.leaf_index(node) * width + output
        weights = np.bincount(cells, ensemble.weight[is_used], len(self.leaves) * width)
        return weights.astype(np.float64).reshape(-1, width), first_output

    def _to_fixed_point(self, weights: Matrix, outputs: int) -> tuple[IntMatrix, Ints, Any]:
        """Round the leaves to each output's step, and shift each tree's so that the lowest is 0."""
        leaf_outputs = self.output[self.tree[self.leaves], None] + np.arange(self.width)
        largest, trees = np.zeros(outputs), len(self.roots)
        np.maximum.at(largest, leaf_outputs.ravel(), np.abs(weights).ravel())
        bits = min(8 * LEAF_BYTES - 2, 60 - trees.bit_length())  # no sum overflows
        step = np.ldexp(1.0, np.maximum(np.frexp(largest)[1] - bits, -1000))
        if not np.isfinite(largest).all():
            raise RungDownError("a leaf of the trees is not finite")
        values = np.rint(weights / step[leaf_outputs]).astype(np.int64)
        errors = np.abs(values * step[leaf_outputs] - weights) - FP32_ROUNDING * np.abs(weights)
        if np.maximum.reduceat(errors.clip(0).max(axis=1), self.first_leaf).sum() > MAX_ERROR:
            raise RungDownError("some leaves of the trees are vastly larger than others")
        lowest, offset = np.minimum.reduceat(values, self.first_leaf), np.zeros(outputs, np.int64)
        np.add.at(offset, self.output[:, None] + np.arange(self.width), lowest)
        return values - lowest[self.tree[self.leaves]], offset, step


class SymmetricTrees:
    """Trees that have one test for each level, as CatBoost's do.

    The test of level `n` sets bit `n` of a leaf's index. A pruned subtree repeats its leaf.
    """

    def __init__(self, trees: BinnedTrees, tests: NDArray[Any]) -> None:
        self.tests = tests
        """`[trees, greatest depth]`. The tests past a tree's depth never go right."""
        self.leaf_counts = 1 << trees.depths
        self.first_leaf = starts_of(self.leaf_counts)
        nodes, index = trees.roots.repeat(self.leaf_counts), ranks_within(self.leaf_counts)
        for level in range(tests.shape[1]):
            children = np.where(index >> level & 1, trees.right[nodes], trees.left[nodes])
            nodes = np.where(trees.is_leaf[nodes], nodes, children)
        self.values = trees.values[trees.leaf_index(nodes)]

    @classmethod
    def of(cls, trees: BinnedTrees) -> "SymmetricTrees | None":
        """Return the symmetric form of the trees, or None unless all of them have one."""
        splits, depth = trees.splits, int(trees.depths.max())
        if depth > MAX_SYMMETRIC_DEPTH or (1 << trees.depths).sum() > 4 * len(trees.leaves):
            return None
        tests = np.zeros((len(trees.roots), depth), TEST)
        places = trees.tree[splits], trees.level[splits]
        tests[places] = trees.tests[splits]
        children = np.stack([trees.left[splits], trees.right[splits]])
        skips_a_level = (trees.level[children] != places[1] + 1) & ~trees.is_leaf[children]
        is_symmetric = (tests[places] == trees.tests[splits]).all() and not skips_a_level.any()
        return cls(trees, tests) if is_symmetric else None


def _merge_category_chains(ensemble: Ensemble, tests: NDArray[Any]) -> tuple[NDArray[Any], Ints]:
    """Return the tests and left children, with adjacent categories of a set in one test.

    ONNX writes a split on a set of categories as a chain of tests with the same right child.
    """
    tests, left, is_category = tests.copy(), ensemble.left.copy(), ensemble.tests_equal
    for _ in range(3):  # each round halves a chain, and a column has fewer than 8 categories
        nodes = np.flatnonzero(is_category & is_category[left])
        nodes = nodes[ensemble.right[nodes] == ensemble.right[left[nodes]]]
        nodes = nodes[tests["column"][nodes] == tests["column"][left[nodes]]]
        tests["mask"][nodes] |= tests["mask"][left[nodes]]
        left[nodes] = left[left[nodes]]
    return tests, left


def starts_of(counts: NDArray[Any]) -> Ints:
    """Return where each part starts, if parts of these sizes are joined."""
    return np.cumsum(counts) - counts  # type: ignore[no-any-return]


def ranks_within(counts: NDArray[Any]) -> Ints:
    """Return `0, 1, ..., n - 1` for each `n` of `counts`, joined."""
    return np.arange(counts.sum()) - starts_of(counts).repeat(counts)


def records(dtype: np.dtype[Any], *columns: Any) -> NDArray[Any]:
    """Return a record array with a column for each field of `dtype`."""
    array = np.zeros(len(columns[0]), dtype)
    for name, column in zip(dtype.names or (), columns, strict=True):
        array[name] = column
    return array
