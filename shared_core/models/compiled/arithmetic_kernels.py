"""The arithmetic before and after the trees: each instruction fills one register, for all rows."""

import math
from typing import Annotated, Any, Final

import numpy as np

from shared_core.native.arrays import Floats, Ints, Matrix, Matrix32, Records, Scores, Words
from shared_core.native.jit import ONE, inline, kernel, mix

# The opcodes. An instruction has the operands a, b and c, and `numbers` is the constant pool.
CONSTANT: Final = 0  # numbers[a]
DOT: Final = 1  # the dot product of the c registers listed at numbers[a:] with numbers[b:]

# Functions of register a:
ROUND_TO_FP32: Final = 2  # rounded to FP32
EXP: Final = 3
LOG: Final = 4
SQRT: Final = 5
FLOOR: Final = 6
TRUNCATE: Final = 7
ABS: Final = 8
TANH: Final = 9

# Functions of registers a and b:
ADD: Final = 10
SUBTRACT: Final = 11
MULTIPLY: Final = 12
DIVIDE: Final = 13
POWER: Final = 14
MAXIMUM: Final = 15
MINIMUM: Final = 16
EQUAL: Final = 17
LESS: Final = 18

WHERE: Final = 19  # b if a, else c
# Indexes numbers[b : b + c] by register a, from the end if negative. NaN if out of range.
LOOK_UP: Final = 20

# For hashing. These registers and numbers hold the bits of 64-bit integers, which wrap around.
TO_WORD: Final = 21
ADD_WORDS: Final = 22
MULTIPLY_WORDS: Final = 23
FIND: Final = 24  # looks up register a in the hash table of c pairs at numbers[b:]

INSTRUCTION = np.dtype([(name, np.int64) for name in ("op", "out", "a", "b", "c")])


@inline
def _unary(op: int, x: Floats, out: Floats) -> None:
    if op == ROUND_TO_FP32:
        for row in range(len(out)):
            out[row] = np.float32(x[row])
        return
    for row in range(len(out)):  # the compiler makes a loop for each `op`
        if op == EXP:
            out[row] = math.exp(x[row])
        elif op == LOG:
            out[row] = math.log(x[row])
        elif op == SQRT:
            out[row] = math.sqrt(x[row])
        elif op == FLOOR:
            out[row] = np.floor(x[row])
        elif op == TRUNCATE:
            out[row] = np.trunc(x[row])
        else:
            out[row] = abs(x[row]) if op == ABS else math.tanh(x[row])


@inline
def _binary(op: int, x: Floats, y: Floats, out: Floats) -> None:
    if op == POWER:
        for row in range(len(out)):
            out[row] = x[row] ** y[row]
        return
    for row in range(len(out)):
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
        elif op == LESS:
            out[row] = x[row] < y[row]
        else:
            out[row] = np.maximum(x[row], y[row]) if op == MAXIMUM else np.minimum(x[row], y[row])


@inline
def _to_bits(number: float) -> Any:
    return np.float64(number).view(np.uint64)


@inline
def _probe(table: Floats, pairs: int, key: np.uint64) -> Any:
    """Return the offset in `table` at which a key is stored, or would be stored.

    The table is a flat array of (key, value) pairs, and a free pair has the value NaN.
    """
    mask = np.uint64(pairs - 1)
    offset = mix(key) & mask
    while not math.isnan(table[offset + offset + ONE]) and _to_bits(table[offset + offset]) != key:
        offset = (offset + ONE) & mask
    return offset + offset


@kernel
def fill_table(keys: Words, values: Floats, table: Floats) -> None:
    """Insert `keys` and `values` into `table`, a flat array of (key, value) pairs.

    `table` starts as all NaN. Its number of pairs is a power of two above `len(keys)`.
    """
    for i, key in enumerate(keys):
        offset = _probe(table, len(table) // 2, key)
        table[offset], table[offset + ONE] = np.uint64(key).view(np.float64), values[i]


@inline
def _hashing(
    op: int, x: Floats, b: int, c: int, numbers: Floats, registers: Matrix, out: Floats
) -> None:
    if op == TO_WORD:
        for row in range(len(out)):
            out[row] = np.int64(x[row] if abs(x[row]) < 2.0**63 else 0).view(np.float64)
    elif op == FIND:
        table = numbers[b:]
        for row in range(len(out)):
            out[row] = table[_probe(table, c, _to_bits(x[row])) + ONE]
    else:
        y = registers[b]
        for row in range(len(out)):
            first, second = _to_bits(x[row]), _to_bits(y[row])
            word = first + second if op == ADD_WORDS else first * second
            out[row] = np.uint64(word).view(np.float64)


@kernel
def calculate(code: Annotated[Records, INSTRUCTION, 1], numbers: Floats, registers: Matrix) -> None:
    """Run the instructions in `code` on `registers`, `[registers, rows]`."""
    for instruction in code:
        op, a, b, c = instruction.op, instruction.a, instruction.b, instruction.c
        out = registers[instruction.out]
        if op <= DOT:
            start = numbers[a] if op == CONSTANT else 0.0
            for row in range(len(out)):
                out[row] = start
            for term in range(c):
                x, weight = registers[int(numbers[a + term])], numbers[b + term]
                for row in range(len(out)):
                    out[row] += x[row] * weight
            continue
        x = registers[a]
        if op < ADD:
            _unary(op, x, out)
        elif op < WHERE:
            _binary(op, x, registers[b], out)
        elif op == WHERE:
            yes, no = registers[b], registers[c]
            for row in range(len(out)):
                out[row] = yes[row] if x[row] else no[row]
        elif op == LOOK_UP:
            for row in range(len(out)):
                index = x[row] + c * (x[row] < 0)
                out[row] = numbers[np.uint64(b + int(index))] if 0 <= index < c else math.nan
        else:
            _hashing(op, x, b, c, numbers, registers, out)


@inline
def _load(matrix: Any, registers: Matrix) -> None:
    """Copy the columns of `matrix` into the first registers."""
    for start in range(0, len(matrix), 8):  # a cache line of each register at a time
        for column in range(matrix.shape[1]):
            part = registers[column, start : start + 8]
            for row in range(len(part)):
                part[row] = matrix[np.uint64(start + row), column]


@kernel
def load32(matrix: Matrix32, registers: Matrix) -> None:
    """Copy an FP32 input, `[rows, columns]`, into the first of `registers`, `[registers, rows]`."""
    _load(matrix, registers)


@kernel
def load64(matrix: Matrix, registers: Matrix) -> None:
    """Copy an FP64 input, `[rows, columns]`, into the first of `registers`, `[registers, rows]`."""
    _load(matrix, registers)


@kernel
def unload(outputs: Ints, registers: Matrix, scores: Scores) -> None:
    """Copy the registers that `outputs` lists into `scores`, `[rows, outputs]`."""
    for row in range(len(scores)):
        for column, register in enumerate(outputs):
            scores[row, column] = registers[register, row]
