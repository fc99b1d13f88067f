"""Adding up leaves for many rows, given a byte for each row that says which leaf it reached.

A *page* is up to 64 leaves of one tree. Each byte of its leaves' values is stored as a table of its
own, so that one shuffle looks up that byte for 64 rows. A row that ended in another page of the
tree has the index `ELSEWHERE`, which adds nothing.
"""

from typing import Annotated, Any, Final

import numpy as np
from numpy.typing import NDArray

from shared_core.models.compiled.trees.binned import (
    LEAF_BYTES,
    BinnedTrees,
    ranks_within,
    records,
    starts_of,
)
from shared_core.native import vectors
from shared_core.native.arrays import ByteArray, Bytes, IntMatrix, Ints, Records
from shared_core.native.calls import MAX_ROWS, Scratch, View
from shared_core.native.jit import inline
from shared_core.native.vectors import LANES, load, splat, store

PAGE_LEAVES: Final = 64
ELSEWHERE: Final = 128
GROUP_TREES: Final = 64
"""Trees whose leaves are added in one pass. Up to 257 of their bytes fit in a sum of 16 bits."""
PAIRS: Final = LANES // 2

PAGE = np.dtype([("start", np.int64), ("leaves", np.int64)])
Pages = Annotated[Records, PAGE, 1]
Totals = Annotated[NDArray[np.uint16], np.uint16, 2]


def page_counts(leaf_counts: Ints) -> Ints:
    """Return the number of pages of each tree."""
    return -(-leaf_counts // PAGE_LEAVES)


def cycles_per_vector(trees: BinnedTrees, leaf_counts: Ints) -> float:
    """Estimate the processor cycles that indexing and adding the pages take, for 64 rows."""
    per_output = 14 if vectors.HAS_WIDE_SHUFFLE else 40 if vectors.HAS_SHUFFLE else 192
    return float(page_counts(leaf_counts[trees.depths > 0]).sum() * (8 + per_output * trees.width))


def lay_out(
    values: IntMatrix, first_leaf: Ints, leaf_counts: Ints
) -> tuple[NDArray[Any], ByteArray]:
    """Return the `PAGE`s of some trees, and their tables, `[pages, outputs, bytes, leaves]`.

    Without a shuffle, the tables are the bytes of the values, `[pages, leaves, outputs]`.
    """
    counts, width = page_counts(leaf_counts), values.shape[1]
    leaves_before = ranks_within(counts) * PAGE_LEAVES
    sizes = np.minimum(leaf_counts.repeat(counts) - leaves_before, PAGE_LEAVES)
    position, size = ranks_within(sizes), sizes.repeat(sizes)
    page_values = values[(first_leaf.repeat(counts) + leaves_before).repeat(sizes) + position]
    if not vectors.HAS_SHUFFLE:
        return records(PAGE, starts_of(sizes) * width, sizes), page_values.view(np.uint8).ravel()
    pages = records(PAGE, starts_of(sizes) * width * LEAF_BYTES, sizes)
    tables = np.zeros(page_values.size * LEAF_BYTES + LANES, np.uint8)
    place = pages["start"].repeat(sizes) + position
    for table in range(width * LEAF_BYTES):
        output, byte = divmod(table, LEAF_BYTES)
        tables[place + table * size] = page_values[:, output] >> 8 * byte & 255
    return pages, tables


def scratch_arrays(scratch: Scratch, max_pages: int) -> tuple[View, View]:
    """Reserve the arrays `indices` and `totals` of `add_pages`."""
    indices = scratch.array(np.uint8, max_pages, MAX_ROWS)
    return indices, scratch.array(np.uint16, 2 * LEAF_BYTES, PAIRS)


@inline
def _add_byte(tables: ByteArray, start: int, leaves: int, indices: Any, totals: Any) -> Any:
    """Add one byte of the leaves of 64 rows to `totals`, two vectors of 32 sums of 16 bits.

    The second sums the odd rows. The first sums the even rows, plus 256 times the odd rows.
    """
    if vectors.HAS_WIDE_SHUFFLE or leaves > 32:
        found = vectors.look_up(tables, start, indices, 64)
    elif leaves > 16:
        found = vectors.look_up(tables, start, indices, 32)
    else:
        found = vectors.look_up(tables, start, indices, 16)
    pairs = vectors.as_pairs(found)
    return totals[0] + pairs, totals[1] + (pairs >> splat(np.uint16(8)))


@inline
def _add_row_by_row(pages: Pages, values: Ints, indices: Bytes, rows: int, sums: IntMatrix) -> None:
    for output in range(len(sums)):
        row_sums = sums[output]
        for number, page in enumerate(pages):
            page_values, reached = values[page.start + output :], indices[number]
            for row in range(rows):
                leaf, is_in_page = reached[row] & PAGE_LEAVES - 1, reached[row] < ELSEWHERE
                row_sums[row] += page_values[np.uint64(leaf * len(sums))] * is_in_page


@inline
def add_pages(
    pages: Pages, tables: ByteArray, indices: Bytes, totals: Totals, rows: int, sums: IntMatrix
) -> None:
    """Add the leaves at `indices`, `[pages, MAX_ROWS]`, to a tree's rows of `sums`."""
    if not vectors.HAS_SHUFFLE:
        _add_row_by_row(pages, tables.view(np.int64), indices, rows, sums)
        return
    zeros = splat(np.uint16(0))
    for output in range(len(sums)):
        for first_row in range(0, rows, LANES):
            a = b = c = d = e = f = zeros, zeros
            for number, page in enumerate(pages):
                leaves, reached = page.leaves, load(indices, number * MAX_ROWS + first_row)
                start = page.start + output * LEAF_BYTES * leaves
                a = _add_byte(tables, start, leaves, reached, a)
                b = _add_byte(tables, start + leaves, leaves, reached, b)
                c = _add_byte(tables, start + 2 * leaves, leaves, reached, c)
                d = _add_byte(tables, start + 3 * leaves, leaves, reached, d)
                e = _add_byte(tables, start + 4 * leaves, leaves, reached, e)
                f = _add_byte(tables, start + 5 * leaves, leaves, reached, f)
            for number, vector in enumerate(a + b + c + d + e + f):
                store(totals, number * PAIRS, vector)
            row_sums = sums[output, first_row:]
            for pair in range(PAIRS):
                even = odd = np.int64(0)
                for byte in range(LEAF_BYTES):
                    both, odd_only = totals[2 * byte, pair], totals[2 * byte + 1, pair]
                    even += np.int64(np.uint16(both - (odd_only << 8))) << 8 * byte
                    odd += np.int64(odd_only) << 8 * byte
                row_sums[2 * pair] += even
                row_sums[2 * pair + 1] += odd
