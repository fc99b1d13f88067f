"""The arithmetic before and after the trees: each instruction fills one register, for all rows."""

import math
from typing import Annotated, Any, Final

import numpy as np

from shared_core.native.arrays import Floats, Ints, Matrix, Matrix32, Records, Scores, Words
from shared_core.native.jit import ONE, inline, kernel, mix

CONSTANT: Final = 0  # numbers[a]
DOT: Final = 1  # the c registers that numbers[a:] names, times numbers[b:]

# Of the register a:
SINGLE: Final = 2  # rounded to FP32
EXP: Final = 3
LOG: Final = 4
SQRT: Final = 5
FLOOR: Final = 6
TRUNCATE: Final = 7
ABS: Final = 8
TANH: Final = 9

# Of the registers a and b:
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
LOOK_UP: Final = 20  # a among the c at numbers[b:], from the end if negative; NaN if out of range

# For hashing. These registers and numbers hold the bits of 64-bit integers, which wrap around.
TO_WORD: Final = 21
ADD_WORDS: Final = 22
MULTIPLY_WORDS: Final = 23
FIND: Final = 24  # the value of the key a, in the hash table of c pairs at numbers[b:]

INSTRUCTION = np.dtype([(name, np.int64) for name in ("op", "out", "a", "b", "c")])


@inline
def _unary(op: int, x: Floats, out: Floats) -> None:
    if op == SINGLE:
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
def _word(number: float) -> Any:
    return np.float64(number).view(np.uint64)


@inline
def _place(table: Floats, pairs: int, key: np.uint64) -> Any:
    """Where a key is, or else would be put. Each pair is a key and its value, NaN if it is free."""
    mask = np.uint64(pairs - 1)
    at = mix(key) & mask
    while not math.isnan(table[at + at + ONE]) and _word(table[at + at]) != key:
        at = (at + ONE) & mask
    return at + at


@kernel
def fill_table(keys: Words, values: Floats, table: Floats) -> None:
    """`table` is all NaN, with a power of two of pairs, and more of them than there are keys."""
    for number, key in enumerate(keys):
        at = _place(table, len(table) // 2, key)
        table[at], table[at + ONE] = np.uint64(key).view(np.float64), values[number]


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
            out[row] = table[_place(table, c, _word(x[row])) + ONE]
    else:
        y = registers[b]
        for row in range(len(out)):
            first, second = _word(x[row]), _word(y[row])
            word = first + second if op == ADD_WORDS else first * second
            out[row] = np.uint64(word).view(np.float64)


@kernel
def calculate(code: Annotated[Records, INSTRUCTION, 1], numbers: Floats, registers: Matrix) -> None:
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
