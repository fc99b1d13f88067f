"""Following each row down each tree. This works for trees of any shape, on any processor."""

from functools import partial
from typing import Annotated, Any, Final

import numpy as np

from shared_core.models.compiled.trees.binned import BinnedTrees
from shared_core.native.arrays import Bytes, IntMatrix, Records, Words
from shared_core.native.jit import inline, linked_kernel

GROUP_TREES: Final = 8
EARLY_EXIT_DEPTH: Final = 7
"""Up to this depth, continuing is faster than testing whether a group has reached its leaves."""
MAX_CACHED_SPLITS: Final = 50_000
"""About as many as a core's cache holds."""
MASK_BITS: Final = np.uint64(0xFF00)

GROUP = np.dtype(
    [("output", np.uint64), ("depth", np.int64), ("roots", np.uint64, GROUP_TREES)], align=True
)


def cycles_per_row(trees: BinnedTrees) -> float:
    """Estimate the processor cycles for one row. A group stops at its deepest leaf."""
    per_step = 3 if len(trees.splits) < MAX_CACHED_SPLITS else 7
    return float(per_step * trees.depths.sum() + trees.width * np.count_nonzero(trees.depths))


def bind(trees: BinnedTrees) -> partial[None]:
    """Return `walk` with the trees bound."""
    return partial(walk, *tables(trees))


def tables(trees: BinnedTrees) -> tuple[Records, Words, IntMatrix]:
    """Return the groups, slots and values for `walk`. Their size is linear in the nodes."""
    # The extra last leaf has the value 0, and pads incomplete groups.
    values = np.vstack([trees.values, np.zeros((1, trees.width), np.int64)])
    packed_leaves, splits = np.arange(len(values)) << 32, trees.splits
    packed = np.zeros(len(trees.tree), np.int64)
    packed[trees.leaves] = packed_leaves[:-1]
    first_slots = len(values) + 2 * np.arange(len(splits))
    packed[splits] = first_slots << 32 | trees.tests[splits].view(np.uint32)
    children = np.column_stack([trees.left[splits], trees.right[splits]])
    slots = np.append(packed_leaves, packed[children]).astype(np.uint64)

    members = trees.groups(GROUP_TREES, trees.depths)
    groups = np.zeros(len(members), GROUP)
    groups["roots"] = packed_leaves[-1]
    for group, group_trees in zip(groups, members, strict=True):
        group["output"], group["depth"] = (
            trees.output[group_trees[0]],
            trees.depths[group_trees[-1]],
        )
        group["roots"][: len(group_trees)] = packed[trees.roots[group_trees]]
    return groups, slots, values


@inline
def child(slots: Words, bins: Any, node: np.uint64) -> np.uint64:
    """Return the child that a row goes to. A node is its children's first slot, and its `TEST`."""
    byte = bins[np.uint32(node) >> np.uint32(16)] & np.uint8(node >> np.uint64(8))
    return slots[(node >> np.uint64(32)) + np.uint64(byte > np.uint8(node))]  # type: ignore[no-any-return]


@linked_kernel
def walk(
    groups: Annotated[Records, GROUP, 1],
    slots: Words,
    values: IntMatrix,
    bins: Bytes,
    sums: IntMatrix,
) -> None:
    """Add each tree's leaf to `sums`, `[outputs, rows or more]`. `bins` is `[rows, columns]`.

    A leaf's mask is 0 and its slot is its own index, so it leads to itself. A group's trees are
    walked together, so that the processor overlaps their loads.
    """
    for group in groups:
        for row in range(len(bins)):
            row_bins, roots = bins[row], group.roots
            a, b, c, d = roots[0], roots[1], roots[2], roots[3]
            e, f, g, h = roots[4], roots[5], roots[6], roots[7]
            for level in range(group.depth):
                if level > EARLY_EXIT_DEPTH and not (a | b | c | d | e | f | g | h) & MASK_BITS:
                    break
                a, b = child(slots, row_bins, a), child(slots, row_bins, b)
                c, d = child(slots, row_bins, c), child(slots, row_bins, d)
                e, f = child(slots, row_bins, e), child(slots, row_bins, f)
                g, h = child(slots, row_bins, g), child(slots, row_bins, h)
            for k in range(values.shape[1]):
                total = 0
                for leaf in (a, b, c, d, e, f, g, h):
                    total += values[leaf >> np.uint64(32), k]
                sums[group.output + np.uint64(k), row] += total
