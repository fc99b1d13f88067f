"""Evaluating symmetric trees for many rows: each level's test is one bit of the leaf's index."""

from typing import Annotated, Final

import numpy as np

from shared_core.models.compiled.trees import pages as paging
from shared_core.models.compiled.trees.binned import (
    BinnedTrees,
    SymmetricTrees,
    records,
    starts_of,
)
from shared_core.models.compiled.trees.bins import TEST, goes_right
from shared_core.models.compiled.trees.pages import ELSEWHERE, PAGE_LEAVES, Pages, Totals
from shared_core.native.arrays import ByteArray, Bytes, IntMatrix, Ints, Records
from shared_core.native.calls import MAX_ROWS, Call, Integer, Scratch, View
from shared_core.native.jit import linked_kernel
from shared_core.native.vectors import LANES, load, splat, store, where

GROUP: Final = np.dtype([(name, np.int64) for name in ("output", "first_tree", "trees")])


class Layout:
    """The arrays that `symmetric` reads."""

    def __init__(self, trees: BinnedTrees, form: SymmetricTrees) -> None:
        members = trees.groups(paging.GROUP_TREES, trees.depths)
        order, sizes = np.concatenate(members), np.array(list(map(len, members)))
        outputs = trees.output[[group[0] for group in members]]
        counts = paging.page_counts(form.leaf_counts)
        self._max_pages = int(max(counts[group].sum() for group in members))
        self._arrays = (
            records(GROUP, outputs, starts_of(sizes), sizes),
            form.tests[order],
            np.append(0, np.cumsum(counts[order])),
            *paging.lay_out(form.values, form.first_leaf[order], form.leaf_counts[order]),
            trees.width,
        )

    def call(self, scratch: Scratch, bins: View, rows: Integer, sums: View, when: Integer) -> Call:
        """Describe the call of the kernel."""
        temporary = paging.scratch_arrays(scratch, self._max_pages)
        return Call(symmetric, *self._arrays, *temporary, bins, rows, sums, when=when)


def cycles(trees: BinnedTrees, form: SymmetricTrees) -> tuple[float, float]:
    """Estimate the processor cycles for each call, and for each 64 rows."""
    return 0.0, 2 * trees.depths.sum() + paging.cycles_per_vector(trees, form.leaf_counts)


@linked_kernel
def symmetric(
    groups: Annotated[Records, GROUP, 1],
    tests: Annotated[Records, TEST, 2],
    first_pages: Ints,
    pages: Pages,
    tables: ByteArray,
    width: int,
    indices: Bytes,
    totals: Totals,
    bins: Bytes,
    rows: int,
    sums: IntMatrix,
) -> None:
    """Add each tree's leaf to `sums`, `[outputs, MAX_ROWS]`. `bins` is `[columns, MAX_ROWS]`.

    `tests` is `[trees, levels]`, and tree `n` has `pages[first_pages[n] : first_pages[n + 1]]`.
    """
    for group in groups:
        first_page, last_tree = first_pages[group.first_tree], group.first_tree + group.trees
        for tree in range(group.first_tree, last_tree):
            for first_row in range(0, rows, 2 * LANES):  # two vectors share each test's operands
                first = second = splat(np.uint8(0))
                bit = splat(np.uint8(1))
                for test in tests[tree]:
                    mask, edge = splat(test.mask), splat(test.edge)
                    start = test.column * MAX_ROWS + first_row
                    first = where(goes_right(load(bins, start), mask, edge), first + bit, first)
                    start += LANES
                    second = where(goes_right(load(bins, start), mask, edge), second + bit, second)
                    bit = bit + bit
                for page in range(first_pages[tree], first_pages[tree + 1]):
                    page_bits = splat(np.uint8(PAGE_LEAVES * (page - first_pages[tree])))
                    start = (page - first_page) * MAX_ROWS + first_row
                    for leaves in (first ^ page_bits, second ^ page_bits):
                        is_elsewhere = leaves > splat(np.uint8(PAGE_LEAVES - 1))
                        store(
                            indices, start, where(is_elsewhere, splat(np.uint8(ELSEWHERE)), leaves)
                        )
                        start += LANES
        group_pages = pages[first_page : first_pages[last_tree]]
        group_sums = sums[group.output : group.output + width]
        paging.add_pages(group_pages, tables, indices, totals, rows, group_sums)
