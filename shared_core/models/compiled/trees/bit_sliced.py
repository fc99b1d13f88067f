"""Evaluating trees for 512 rows at once, with a bit for each row.

Each distinct test becomes a bitmap of the rows that go right. A split then divides the bitmap of
the rows that reached it with one AND and one XOR. It does so in place: a node shares its *slot*
with its left child, so slot `n` ends as the rows that reached leaf `n`. ORing the slots gives the
bits of each row's leaf index, which `pages.add_pages` looks up.
"""

import math
from typing import Annotated, Any, Final

import numpy as np

from shared_core.models.compiled.trees import pages as paging
from shared_core.models.compiled.trees.binned import BinnedTrees, ranks_within, records, starts_of
from shared_core.models.compiled.trees.bins import TEST, goes_right
from shared_core.models.compiled.trees.pages import ELSEWHERE, PAGE_LEAVES, Pages, Totals
from shared_core.native import vectors
from shared_core.native.arrays import ByteArray, Bytes, IntMatrix, Ints, Records, Words
from shared_core.native.calls import MAX_ROWS, Call, Integer, Scratch, View
from shared_core.native.jit import inline, linked_kernel
from shared_core.native.vectors import LANES, load, splat, store, where

WORDS: Final = MAX_ROWS // 64
"""The length of a bitmap, which is one vector."""
MAX_SHARED_TESTS: Final = 4096
"""Up to this many bitmaps are made once for all the trees. Otherwise each group makes its own."""
MAX_SLOTS: Final = (1 << 16) - 16

GROUP = np.dtype([(n, np.int64) for n in ("output", "first_tree", "trees", "first_test", "tests")])
TREE = np.dtype([(n, np.int64) for n in ("first_split", "splits", "root", "leaves", "first_page")])
SPLIT = np.dtype(
    [
        ("test", np.uint16),
        ("slot", np.uint16),
        ("right", np.uint16),
        ("earlier", np.uint16),  # `right` if another split has led there, or else an empty slot
    ]
)


def cycles(trees: BinnedTrees) -> tuple[float, float]:
    """Estimate the processor cycles for each call, and for each 64 rows."""
    lefts = np.bincount(trees.left[trees.splits], minlength=len(trees.tree))
    shares_a_left_child = lefts.max() > 1 or lefts[trees.right[trees.splits]].any()
    if shares_a_left_child or max(trees.leaf_counts.max(), trees.split_counts.max()) > MAX_SLOTS:
        return math.inf, math.inf
    tests = len(np.unique(trees.tests[trees.splits].view(np.uint32)))
    tests = tests if tests <= MAX_SHARED_TESTS else len(trees.splits)
    per_vector = 2 * tests + paging.cycles_per_vector(trees, trees.leaf_counts)
    return (8 + 2 * LANES / vectors.REGISTER_BYTES) * len(trees.splits), per_vector


class Layout:
    """The arrays that `bit_sliced` reads."""

    def __init__(self, trees: BinnedTrees) -> None:
        group_trees = min(paging.GROUP_TREES, max(MAX_SHARED_TESTS // trees.split_counts.max(), 1))
        members = trees.groups(int(group_trees), trees.leaf_counts)
        order, sizes = np.concatenate(members), np.array(list(map(len, members)))
        split_counts, page_counts = trees.split_counts[order], paging.page_counts(trees.leaf_counts)
        first_splits = starts_of(trees.split_counts)[order].repeat(split_counts)
        splits = trees.splits[first_splits + ranks_within(split_counts)]

        group_ends = np.cumsum(np.add.reduceat(split_counts, starts_of(sizes)))
        tests, test_counts, test_of = _distinct_tests(trees.tests[splits], group_ends)
        slot = _slots(trees)
        _, first_arrivals = np.unique(trees.right[splits], return_index=True)
        earlier = slot[trees.right[splits]]
        earlier[first_arrivals] = trees.leaf_counts[trees.tree[splits[first_arrivals]]]

        outputs = trees.output[[group[0] for group in members]]
        tree_columns = slot[trees.roots[order]], trees.leaf_counts[order]
        self._arrays = (
            records(GROUP, outputs, starts_of(sizes), sizes, starts_of(test_counts), test_counts),
            records(
                TREE,
                starts_of(split_counts),
                split_counts,
                *tree_columns,
                starts_of(page_counts[order]),
            ),
            records(SPLIT, test_of, slot[splits], slot[trees.right[splits]], earlier),
            tests,
            *paging.lay_out(trees.values, trees.first_leaf[order], trees.leaf_counts[order]),
            trees.width,
        )
        self._max_tests, self._max_leaves = int(test_counts.max()), int(trees.leaf_counts.max())
        self._max_pages = int(max(page_counts[group].sum() for group in members))

    def call(self, scratch: Scratch, bins: View, rows: Integer, sums: View, when: Integer) -> Call:
        """Describe the call of the kernel."""
        bitmaps = self._max_tests, self._max_leaves + 8, 7
        temporary = [scratch.array(np.uint64, WORDS * count) for count in bitmaps]
        temporary += paging.scratch_arrays(scratch, self._max_pages)
        return Call(bit_sliced, *self._arrays, *temporary, bins, rows, sums, when=when)


def _distinct_tests(tests: Any, group_ends: Ints) -> tuple[Any, Ints, Ints]:
    """Return the tests to make bitmaps of, how many each group makes, and each split's bitmap."""
    codes = tests.view(np.uint32)
    are_shared = len(np.unique(codes)) <= MAX_SHARED_TESTS
    parts = np.split(
        codes, np.full_like(group_ends[1:], len(codes)) if are_shared else group_ends[:-1]
    )
    distinct, indices = zip(*(np.unique(part, return_inverse=True) for part in parts), strict=True)
    counts = np.array(list(map(len, distinct)))
    return np.concatenate(distinct).view(TEST), counts, np.concatenate(indices)


def _slots(trees: BinnedTrees) -> Ints:
    """Return for each node the rank of the leaf that is reached from it by always going left."""
    leftmost = np.arange(len(trees.tree))
    leftmost[trees.splits] = trees.left[trees.splits]
    for _ in range(int(trees.depths.max()).bit_length()):
        leftmost = leftmost[leftmost]
    return trees.rank[leftmost]


@inline
def _make_bitmaps(tests: Any, bins: Bytes, rows: int, bitmaps: Words) -> None:
    for number, test in enumerate(tests):
        mask, edge = splat(test.mask), splat(test.edge)
        for word in range(-(-rows // LANES)):
            column_bins = load(bins, test.column * MAX_ROWS + word * LANES)
            bitmaps[np.uint64(number * WORDS + word)] = vectors.to_bits(
                goes_right(column_bins, mask, edge)
            )


@inline
def _divide_rows(tree: Any, splits: Any, bitmaps: Words, slots: Words) -> None:
    """Leave in each slot the rows that reach its leaf. The 8 slots after the leaves' are empty."""
    for slot in range(tree.leaves, tree.leaves + 8):
        store(slots, slot * WORDS, splat(np.uint64(0)))
    store(slots, tree.root * WORDS, splat(~np.uint64(0)))
    for split in splits[tree.first_split : tree.first_split + tree.splits]:
        slot, right_slot = split.slot * WORDS, split.right * WORDS
        reached, earlier = load(slots, slot), load(slots, split.earlier * WORDS)
        right = reached & load(bitmaps, split.test * WORDS)
        store(slots, slot, reached ^ right)
        store(slots, right_slot, right | earlier)


@inline
def _index_bits(slots: Words, first_slot: int, leaves: int, planes: Words) -> None:
    """Write a bitmap for each of the 6 bits of a page's leaf index, and one for the whole page."""
    bit0 = bit1 = bit2 = bit3 = bit4 = bit5 = in_page = splat(np.uint64(0))
    for block in range(-(-leaves // 8)):
        at = (first_slot + 8 * block) * WORDS
        b, c, d = load(slots, at + WORDS), load(slots, at + 2 * WORDS), load(slots, at + 3 * WORDS)
        e, f = load(slots, at + 4 * WORDS), load(slots, at + 5 * WORDS)
        g, h = load(slots, at + 6 * WORDS), load(slots, at + 7 * WORDS)
        in_block = load(slots, at) | b | (c | d) | (e | f | (g | h))
        bit0, bit1, bit2 = bit0 | b | d | f | h, bit1 | (c | d) | (g | h), bit2 | (e | f | (g | h))
        bit3 = bit3 | in_block & splat(np.uint64(-(block & 1)))
        bit4 = bit4 | in_block & splat(np.uint64(-(block >> 1 & 1)))
        bit5 = bit5 | in_block & splat(np.uint64(-(block >> 2)))
        in_page = in_page | in_block
    store(planes, 0, bit0)
    store(planes, WORDS, bit1)
    store(planes, 2 * WORDS, bit2)
    store(planes, 3 * WORDS, bit3)
    store(planes, 4 * WORDS, bit4)
    store(planes, 5 * WORDS, bit5)
    store(planes, 6 * WORDS, in_page)


@inline
def _to_indices(planes: Words, rows: int, indices: Bytes, page: int) -> None:
    """Turn the bitmaps of `_index_bits` into a byte for each row."""
    for word in range(-(-rows // LANES)):
        in_page = vectors.from_bits(planes[6 * WORDS + word])
        index = where(in_page, splat(np.uint8(0)), splat(np.uint8(ELSEWHERE)))
        for bit in range(6):
            is_set = vectors.from_bits(planes[bit * WORDS + word])
            index = where(is_set, index + splat(np.uint8(1 << bit)), index)
        store(indices, page * MAX_ROWS + word * LANES, index)


@linked_kernel
def bit_sliced(
    groups: Annotated[Records, GROUP, 1],
    trees: Annotated[Records, TREE, 1],
    splits: Annotated[Records, SPLIT, 1],
    tests: Annotated[Records, TEST, 1],
    pages: Pages,
    tables: ByteArray,
    width: int,
    bitmaps: Words,
    slots: Words,
    planes: Words,
    indices: Bytes,
    totals: Totals,
    bins: Bytes,
    rows: int,
    sums: IntMatrix,
) -> None:
    """Add each tree's leaf to `sums`, `[outputs, MAX_ROWS]`. `bins` is `[columns, MAX_ROWS]`.

    A tree's splits are ordered parents first. The arrays from `bitmaps` to `totals` are scratch.
    """
    for group in groups:
        _make_bitmaps(tests[group.first_test : group.first_test + group.tests], bins, rows, bitmaps)
        page_count = 0
        for tree in trees[group.first_tree : group.first_tree + group.trees]:
            _divide_rows(tree, splits, bitmaps, slots)
            for first_slot in range(0, tree.leaves, PAGE_LEAVES):
                _index_bits(slots, first_slot, min(tree.leaves - first_slot, PAGE_LEAVES), planes)
                _to_indices(planes, rows, indices, page_count)
                page_count += 1
        first_page = trees[group.first_tree].first_page
        group_sums = sums[group.output : group.output + width]
        paging.add_pages(
            pages[first_page : first_page + page_count], tables, indices, totals, rows, group_sums
        )
