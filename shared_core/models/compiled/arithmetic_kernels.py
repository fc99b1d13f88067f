"""The arithmetic before and after the trees: each instruction fills one register, for all rows."""

import math
from typing import Annotated, Any, Final

import numpy as np

from shared_core.arrays import Floats, Ints, Matrix, Matrix32, Records, Scores
from shared_core.jit import inline, kernel

# Of the registers a, b and c:
CONSTANT: Final = 0  # numbers[a]
SINGLE: Final = 1  # a, rounded to FP32
ADD: Final = 2
SUBTRACT: Final = 3
MULTIPLY: Final = 4
DIVIDE: Final = 5
MAXIMUM: Final = 6
MINIMUM: Final = 7
EQUAL: Final = 8
EXP: Final = 9
WHERE: Final = 10  # b if a, else c
LOOK_UP: Final = (
    11  # among the c at numbers[b:], from the end if a is negative; NaN if out of range
)

INSTRUCTION = np.dtype([(name, np.int64) for name in ("op", "out", "a", "b", "c")])


@inline
def _binary(op: int, x: Floats, y: Floats, out: Floats) -> None:
    for row in range(len(out)):  # the compiler makes a loop for each `op`
        if op == ADD:
            out[row] = x[row] + y[row]
        elif op == SUBTRACT:
            out[row] = x[row] - y[row]
        elif op == MULTIPLY:
            out[row] = x[row] * y[row]
        elif op == DIVIDE:
            out[row] = x[row] / y[row]
        elif op == EQUAL:
            out[row] = x[row] == y[row]
        else:
            out[row] = np.maximum(x[row], y[row]) if op == MAXIMUM else np.minimum(x[row], y[row])


@kernel
def calculate(code: Annotated[Records, INSTRUCTION, 1], numbers: Floats, registers: Matrix) -> None:
    for instruction in code:
        op, a, b, c = instruction.op, instruction.a, instruction.b, instruction.c
        out = registers[instruction.out]
        if op == CONSTANT:
            number = numbers[a]
            for row in range(len(out)):
                out[row] = number
            continue
        x = registers[a]
        if op == LOOK_UP:
            for row in range(len(out)):
                index = np.trunc(x[row]) + c * (x[row] <= -1)
                out[row] = numbers[np.uint64(b + int(index))] if 0 <= index < c else math.nan
        elif op == SINGLE:
            for row in range(len(out)):
                out[row] = np.float32(x[row])
        elif op == EXP:
            for row in range(len(out)):
                out[row] = math.exp(x[row])
        elif op == WHERE:
            yes, no = registers[b], registers[c]
            for row in range(len(out)):
                out[row] = yes[row] if x[row] else no[row]
        else:
            _binary(op, x, registers[b], out)


@inline
def _load(matrix: Any, registers: Matrix) -> None:
    """The first registers are the columns of `matrix`."""
    for start in range(0, len(matrix), 8):  # a cache line of each register at a time
        for column in range(matrix.shape[1]):
            part = registers[column, start : start + 8]
            for row in range(len(part)):
                part[row] = matrix[np.uint64(start + row), column]


@kernel
def load32(matrix: Matrix32, registers: Matrix) -> None:
    _load(matrix, registers)


@kernel
def load64(matrix: Matrix, registers: Matrix) -> None:
    _load(matrix, registers)


@kernel
def unload(outputs: Ints, registers: Matrix, scores: Scores) -> None:
    for row in range(len(scores)):
        for column, register in enumerate(outputs):
            scores[row, column] = registers[register, row]
