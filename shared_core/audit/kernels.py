"""The kernel that joins queued batches into one."""

from shared_core.native.arrays import ByteArray, Ints
from shared_core.native.jit import kernel


@kernel
def join_batches(offsets: Ints, row_counts: Ints, queued: ByteArray, joined: ByteArray) -> None:
    """Copy the memory of several batches, one after the other in `queued`, into that of one batch.

    `offsets` holds each column's offset in a `Shape`, and then the bytes of a row.
    """
    total_rows, rows_before, read = len(joined) // offsets[-1], 0, 0
    for rows in row_counts:
        for column in range(len(offsets) - 1):
            width = offsets[column + 1] - offsets[column]
            source = queued[read:]
            target = joined[offsets[column] * total_rows + width * rows_before :]
            for index in range(width * rows):
                target[index] = source[index]
            read += width * rows
        rows_before += rows
