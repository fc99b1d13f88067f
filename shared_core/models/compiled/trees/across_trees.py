"""Evaluating 64 trees at once for one row, with a lane of a vector for each tree.

Step `n` applies the `n`th split of all 64 trees, and moves the lanes that are at that split. This
does more tests than walking, but has no branch and no scattered load. It is the fastest way for a
few rows, if the trees are small.
"""

import math
from functools import partial
from typing import Annotated, Any, Final

import numpy as np

from shared_core.models.compiled.trees.binned import BinnedTrees, SymmetricTrees, starts_of
from shared_core.models.compiled.trees.bins import goes_right
from shared_core.native import vectors
from shared_core.native.arrays import ByteArray, Bytes, IntMatrix, Ints, Records, aligned
from shared_core.native.intrinsics import keep_scalar
from shared_core.native.jit import inline, linked_kernel
from shared_core.native.vectors import LANES, load, splat, where

LAST_NODE: Final = 255
"""A tree's splits are numbered from 0 up, parents first, and its leaves from here down."""

# A step is a vector of each of these. A block is 64 columns of the bins.
BLOCK, COLUMN, MASK, EDGE, LEFT, RIGHT = range(6)
STEP_BYTES: Final = 6 * LANES

GROUP = np.dtype(
    [
        ("output", np.uint64),
        ("trees", np.int64),
        ("first_step", np.int64),
        ("steps", np.int64),
        ("first_leaves", np.uint32, LANES),
    ]
)


def cycles_per_row(trees: BinnedTrees, symmetric: SymmetricTrees | None) -> float:
    """Estimate the processor cycles for one row, which are infinite if the trees do not fit."""
    lengths = trees.depths if symmetric else trees.split_counts
    groups, blocks = trees.groups(LANES, lengths), math.ceil(trees.columns / LANES)
    steps = sum(lengths[group[-1]] for group in groups)
    is_too_large = not symmetric and (trees.split_counts + trees.leaf_counts).max() > LAST_NODE + 1
    if is_too_large or blocks > 256 or not vectors.HAS_SHUFFLE:
        return math.inf
    per_step = 4 + 2 * blocks if vectors.HAS_WIDE_SHUFFLE else 4 + 10 * blocks
    return float(steps * per_step + 1.5 * trees.width * sum(map(len, groups)))


def bind(trees: BinnedTrees, symmetric: SymmetricTrees | None) -> partial[None]:
    """Return `across_trees` with the trees bound."""
    lengths = trees.depths if symmetric else trees.split_counts
    members = trees.groups(LANES, lengths)
    leaves = symmetric or trees
    groups = np.zeros(len(members), GROUP)
    groups["steps"] = [lengths[group_trees[-1]] for group_trees in members]
    # The lanes without a tree read one of the zeros after the leaves.
    values = np.pad(leaves.values.T, [(0, 0), (0, LAST_NODE + 1)])
    groups["first_leaves"] = len(leaves.values)
    groups["first_step"] = starts_of(groups["steps"])
    first_step, lane = np.zeros((2, len(lengths)), np.int64)
    for group, group_trees in zip(groups, members, strict=True):
        group["output"], group["trees"] = trees.output[group_trees[0]], len(group_trees)
        group["first_leaves"][: len(group_trees)] = leaves.first_leaf[group_trees]
        first_step[group_trees], lane[group_trees] = group["first_step"], range(len(group_trees))

    splits = trees.splits
    if symmetric:  # a step adds LEFT or RIGHT to the leaf's index
        position, left, right = trees.level[splits], 0, 1 << trees.level[splits]
    else:
        number = np.where(trees.is_leaf, LAST_NODE - trees.rank, trees.rank)
        position, left, right = (
            number[splits],
            number[trees.left[splits]],
            number[trees.right[splits]],
        )
    tests, tree = trees.tests[splits], trees.tree[splits]
    # A lane that has fewer splits than its group has steps stays where it is, at its leaf.
    steps = np.zeros((groups["steps"].sum(), 6, LANES), np.uint8)
    fields = *np.divmod(tests["column"], LANES), tests["mask"], tests["edge"], left, right
    for index, field in enumerate(fields):
        steps[first_step[tree] + position, index, lane[tree]] = field
    bound = (
        groups,
        aligned(steps.ravel()),
        np.ascontiguousarray(values),
        bool(symmetric),
        trees.columns,
    )
    return partial(across_trees, *bound)


@inline
def _read_bins(steps: ByteArray, step: int, bins: Bytes, row: int, columns: int) -> Any:
    """Return the byte of one row that each lane's split reads."""
    start, offsets = row * bins.shape[1], load(steps, step + COLUMN * LANES)
    if columns <= 16 and not vectors.HAS_WIDE_SHUFFLE:
        return vectors.look_up(bins, start, offsets, 16)
    if columns <= 32 and not vectors.HAS_WIDE_SHUFFLE:
        return vectors.look_up(bins, start, offsets, 32)
    found, block = vectors.look_up(bins, start, offsets, 64), splat(np.uint8(0))
    for block_start in range(start + LANES, start + columns, LANES):
        block = block + splat(np.uint8(1))
        is_in_block = load(steps, step + BLOCK * LANES) == block
        found = where(is_in_block, vectors.look_up(bins, block_start, offsets, 64), found)
    return found


@inline
def _sum_leaves(group: Any, leaves: ByteArray, values: Ints) -> int:
    total, first_leaves = 0, group.first_leaves
    for start in range(0, group.trees, 8):
        keep_scalar()
        for offset in range(8):
            lane = np.uint64(start + offset)
            total += values[np.uint64(first_leaves[lane] + leaves[lane])]
    return total


@linked_kernel
def across_trees(
    groups: Annotated[Records, GROUP, 1],
    steps: ByteArray,
    values: IntMatrix,
    is_symmetric: bool,
    columns: int,
    bins: Bytes,
    leaves: ByteArray,
    sums: IntMatrix,
) -> None:
    """Add each tree's leaf to `sums`, `[outputs, rows or more]`.

    `values` is `[outputs of a tree, leaves]`, `bins` is `[rows, columns rounded up to whole
    blocks]`, and `leaves`, `[64]`, is scratch.
    """
    for group in groups:
        for row in range(len(bins)):
            nodes = split = splat(np.uint8(0))
            for index in range(group.first_step, group.first_step + group.steps):
                step = index * STEP_BYTES
                mask, edge = load(steps, step + MASK * LANES), load(steps, step + EDGE * LANES)
                left, right = load(steps, step + LEFT * LANES), load(steps, step + RIGHT * LANES)
                found = _read_bins(steps, step, bins, row, columns)
                children = where(goes_right(found, mask, edge), right, left)
                nodes = nodes + children if is_symmetric else where(nodes == split, children, nodes)
                split = split + splat(np.uint8(1))
            vectors.store(leaves, 0, nodes if is_symmetric else nodes ^ splat(np.uint8(LAST_NODE)))
            for k in range(len(values)):
                sums[group.output + np.uint64(k), row] += _sum_leaves(group, leaves, values[k])
