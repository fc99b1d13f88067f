"""The arithmetic before and after the model: each instruction fills one register, for all rows."""

import math
from typing import Annotated, Any, Final

import numpy as np

from shared_core.native.arrays import Floats, Matrix, Records, Words
from shared_core.native.jit import ONE, inline, kernel, mix

# The opcodes. An instruction has the operands a, b and c, and `numbers` is the constant pool.
CONSTANT: Final = 0  # numbers[a]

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

INSTRUCTION = np.dtype([(name, np.int64) for name in ("op", "out", "a", "b", "c")], align=True)
Code = Annotated[Records, INSTRUCTION, 1]
SLOW_FUNCTIONS: Final = (EXP, LOG, TANH, POWER)

LOG2_E: Final = math.log2(math.e)
LN2_HIGH: Final = 0.6931471803691238
LN2_LOW: Final = 1.9082149292705877e-10
"""log(2) is their sum. The first has few enough bits that its multiples are exact."""
EXP_SERIES: Final = tuple(1 / math.factorial(power) for power in range(13, -1, -1))


@inline
def _power_of_two(exponent: Any) -> float:
    return np.int64((exponent + 1023) << 52).view(np.float64)


@inline
def _exp(x: float) -> float:
    """Compute `math.exp` to within about an ulp, in a way that the compiler can vectorise."""
    clamped = min(max(x, -750.0), 750.0) if x == x else 0.0
    twos = np.rint(clamped * LOG2_E)
    remainder, series = (clamped - twos * LN2_HIGH) - twos * LN2_LOW, 0.0
    for coefficient in EXP_SERIES:
        series = series * remainder + coefficient
    half = np.int32(twos) >> 1  # in two steps, so that the result can be subnormal or infinite
    return series * _power_of_two(half) * _power_of_two(np.int32(twos) - half) if x == x else x


@inline
def _unary(op: int, x: Floats, out: Floats, rows: int) -> None:
    if op == ROUND_TO_FP32:
        for row in range(rows):
            out[row] = np.float32(x[row])
        return
    if op == EXP:
        for row in range(rows):
            out[row] = _exp(x[row])
        return
    for row in range(rows):  # the compiler makes a loop for each `op`
        if op == LOG:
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
def _binary(op: int, x: Floats, y: Floats, out: Floats, rows: int) -> None:
    if op == POWER:
        for row in range(rows):
            out[row] = x[row] ** y[row]
        return
    for row in range(rows):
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
    op: int, x: Floats, b: int, c: int, numbers: Floats, registers: Matrix, out: Floats, rows: int
) -> None:
    if op == TO_WORD:
        for row in range(rows):
            out[row] = np.int64(x[row] if abs(x[row]) < 2.0**63 else 0).view(np.float64)
    elif op == FIND:
        table = numbers[b:]
        for row in range(rows):
            out[row] = table[_probe(table, c, _to_bits(x[row])) + ONE]
    else:
        y = registers[b]
        for row in range(rows):
            first, second = _to_bits(x[row]), _to_bits(y[row])
            word = first + second if op == ADD_WORDS else first * second
            out[row] = np.uint64(word).view(np.float64)


@inline
def _calculate(code: Code, numbers: Floats, registers: Matrix, rows: int) -> None:
    for instruction in code:
        op, a, b, c = instruction.op, instruction.a, instruction.b, instruction.c
        out = registers[np.uint64(instruction.out)]
        if op == CONSTANT:
            number = numbers[a]
            for row in range(rows):
                out[row] = number
            continue
        x = registers[a]
        if op < ADD:
            _unary(op, x, out, rows)
        elif op < WHERE:
            _binary(op, x, registers[b], out, rows)
        elif op == WHERE:
            yes, no = registers[b], registers[c]
            for row in range(rows):
                out[row] = yes[row] if x[row] else no[row]
        elif op == LOOK_UP:
            for row in range(rows):
                index = x[row] + c * (x[row] < 0)
                out[row] = numbers[np.uint64(b + int(index))] if 0 <= index < c else math.nan
        else:
            _hashing(op, x, b, c, numbers, registers, out, rows)


@kernel
def calculate(code: Code, numbers: Floats, registers: Matrix) -> None:
    """Run the instructions in `code` on `registers`, `[registers, rows]`."""
    if registers.shape[1] == 1:  # the compiler makes a version without loops
        _calculate(code, numbers, registers, 1)
    else:
        _calculate(code, numbers, registers, registers.shape[1])
