"""Kernels that move a program's input into its registers, and its output out of them."""

from typing import Any

import numpy as np

from shared_core.native.arrays import Ints, Matrix, Rows, Scores
from shared_core.native.jit import inline, kernel
from shared_core.native.vectors import interleave, load, store


@inline
def _shuffle(vectors: Any) -> Any:
    """Do one of the three rounds that transpose 8 vectors of 8."""
    a, b, c, d, e, f, g, h = vectors
    return interleave(a, e) + interleave(b, f) + interleave(c, g) + interleave(d, h)


@inline
def _transpose_rows(matrix: Matrix, starts: Any, columns: int, registers: Matrix, row: int) -> None:
    """Copy `columns` values, at least 8, from each of 8 places in `matrix` to 8 rows from `row`."""
    a, b, c, d, e, f, g, h = starts
    for next_column in range(0, columns, 8):
        at = min(next_column, columns - 8)
        first = (
            load(matrix, a + at),
            load(matrix, b + at),
            load(matrix, c + at),
            load(matrix, d + at),
        )
        rest = (
            load(matrix, e + at),
            load(matrix, f + at),
            load(matrix, g + at),
            load(matrix, h + at),
        )
        a_, b_, c_, d_, e_, f_, g_, h_ = _shuffle(_shuffle(_shuffle(first + rest)))
        stride = registers.shape[1]
        place = at * stride + row
        store(registers, place, a_)
        store(registers, place + stride, b_)
        store(registers, place + 2 * stride, c_)
        store(registers, place + 3 * stride, d_)
        store(registers, place + 4 * stride, e_)
        store(registers, place + 5 * stride, f_)
        store(registers, place + 6 * stride, g_)
        store(registers, place + 7 * stride, h_)


@kernel
def load_inputs(
    columns: int, is_fp32: bool, matrix: Matrix, first_column: int, rows: Rows, registers: Matrix
) -> None:
    """Copy `columns` columns of `matrix[rows]` into the first `registers`, `[registers, rows]`.

    The values are rounded to FP32 if that is what the graph takes.
    """
    whole_rows, width = len(rows) - len(rows) % 8 if columns >= 8 else 0, matrix.shape[1]
    for row in range(0, whole_rows, 8):
        r, at = rows[row : row + 8], first_column
        first = r[0] * width + at, r[1] * width + at, r[2] * width + at, r[3] * width + at
        rest = r[4] * width + at, r[5] * width + at, r[6] * width + at, r[7] * width + at
        _transpose_rows(matrix, first + rest, columns, registers, row)
    for row in range(whole_rows, len(rows)):
        source = matrix[rows[row], first_column:]
        for column in range(columns):
            registers[column, np.uint64(row)] = source[column]
    if is_fp32:
        for column in range(columns):
            for row in range(len(rows)):
                registers[column, row] = np.float32(registers[column, row])


@kernel
def store_outputs(outputs: Ints, registers: Matrix, scores: Scores) -> None:
    """Copy the registers that `outputs` lists into `scores`, `[rows, outputs]`."""
    for column, register in enumerate(outputs):
        source = registers[register]
        for row in range(len(scores)):
            scores[row, column] = source[row]
