"""The CUDA kernels. Each reads the same tables as the CPU kernel of the same name.

A thread works on one row: its index along the grid's x axis. Every array has room for all of the
grid's rows, so no kernel checks bounds. Where the grid has a y axis, it shares out the row's work.
Arrays are `[..., rows]`, so that neighbouring threads read neighbouring memory.
"""

import math
from typing import Annotated, Any, Final

import numpy as np

from shared_core.models.compiled import arithmetic_kernels as ops
from shared_core.models.compiled.trees import bins as binning
from shared_core.models.compiled.trees.walk import EARLY_EXIT_DEPTH, GROUP, MASK_BITS, child
from shared_core.native.arrays import (
    Bytes,
    Floats,
    IntMatrix,
    Ints,
    Matrix,
    Matrix32,
    Records,
    Scores,
    Words,
)
from shared_core.native.cuda import (
    BYTE,
    cuda,
    device_function,
    exp,
    floor,
    kernel,
    log,
    power,
    sqrt,
    tanh,
    trunc,
)
from shared_core.native.jit import mix

BLOCK_ROWS: Final = 128
"""The most threads in a block."""
BANK_BYTES: Final = 4
MAX_SHARED_COLUMNS: Final = 48 * 1024 // BLOCK_ROWS
"""The most bins of a row that fit in the shared memory which a block gets on any GPU."""

Groups = Annotated[Records, GROUP, 1]


def shared_offsets(columns: Any) -> Any:
    """Return where each of a thread's bins is in shared memory, from that thread's first.

    Each thread's bins are all in one memory bank, so threads at different splits do not conflict.
    """
    return columns // BANK_BYTES * BANK_BYTES * BLOCK_ROWS + columns % BANK_BYTES


_child, _mix = device_function(child), device_function(mix)
_shared_offset = device_function(shared_offsets)


@device_function
def _row() -> Any:
    return np.uint64(cuda.grid(1))


@device_function
def _position(index: int, width: int) -> Any:
    """Return the row and column of this thread's `index`th element in an array on the host.

    A block's threads take neighbouring elements of its rows, so that they cross the bus together.
    """
    element, columns = np.uint32(index * cuda.blockDim.x + cuda.threadIdx.x), np.uint32(width)
    return cuda.blockIdx.x * cuda.blockDim.x + np.int64(element // columns), element % columns


@device_function
def _load_inputs(matrix: Any, registers: Matrix) -> None:
    for index in range(cuda.blockIdx.y, matrix.shape[1], cuda.gridDim.y):
        row, column = _position(index, matrix.shape[1])
        registers[column, row] = matrix[row, column]


@kernel
def load_inputs32(matrix: Matrix32, registers: Matrix) -> None:
    """Copy the host's `matrix`, `[rows, width]`, into the first of `registers`, `[..., rows]`."""
    _load_inputs(matrix, registers)


@kernel
def load_inputs64(matrix: Matrix, registers: Matrix) -> None:
    """As `load_inputs32`, for a graph with an FP64 input."""
    _load_inputs(matrix, registers)


@kernel
def store_outputs(outputs: Ints, scores: Scores, registers: Matrix) -> None:
    """Copy the registers that `outputs` lists into `scores`, `[rows, outputs]` on the host."""
    for index in range(len(outputs)):
        row, column = _position(index, len(outputs))
        scores[row, column] = registers[outputs[column], row]


@device_function
def _unary(op: int, x: Any) -> Any:
    if op == ops.ROUND_TO_FP32:
        return np.float32(x)
    if op == ops.EXP:
        return exp(x)
    if op == ops.LOG:
        return log(x)
    if op == ops.SQRT:
        return sqrt(x)
    if op == ops.FLOOR:
        return floor(x)
    if op == ops.TRUNCATE:
        return trunc(x)
    return abs(x) if op == ops.ABS else tanh(x)


@device_function
def _binary(op: int, x: Any, y: Any) -> Any:
    if op == ops.ADD:
        return x + y
    if op == ops.SUBTRACT:
        return x - y
    if op == ops.MULTIPLY:
        return x * y
    if op == ops.DIVIDE:
        return x / y
    if op == ops.POWER:
        return power(x, y)
    if op == ops.EQUAL:
        return 1.0 if x == y else 0.0
    if op == ops.LESS:
        return 1.0 if x < y else 0.0
    is_first = x >= y if op == ops.MAXIMUM else x <= y
    return x if is_first or math.isnan(x) else y


@device_function
def _to_bits(number: Any) -> Any:
    return np.float64(number).view(np.uint64)


@device_function
def _find(numbers: Floats, start: int, pairs: int, key: Any) -> Any:
    """Return the value of a key, or NaN, in the hash table of `pairs` at `numbers[start:]`."""
    pair = np.int64(_mix(key) & np.uint64(pairs - 1))
    while True:
        value = numbers[start + 2 * pair + 1]
        if math.isnan(value) or _to_bits(numbers[start + 2 * pair]) == key:
            return value
        pair = (pair + 1) & (pairs - 1)


@kernel
def calculate(code: ops.Code, numbers: Floats, registers: Matrix) -> None:
    """Run the instructions in `code` on `registers`, `[registers, rows]`."""
    row = _row()
    for index in range(len(code)):
        instruction = code[index]
        op, a, b, c = instruction["op"], instruction["a"], instruction["b"], instruction["c"]
        x = numbers[a] if op == ops.CONSTANT else registers[a, row]
        if op == ops.CONSTANT:
            result = x
        elif op < ops.ADD:
            result = _unary(op, x)
        elif op < ops.WHERE:
            result = _binary(op, x, registers[b, row])
        elif op == ops.WHERE:
            result = registers[b if x != 0 else c, row]
        elif op == ops.LOOK_UP:
            position = x + c if x < 0 else x
            result = numbers[b + int(position)] if 0 <= position < c else math.nan
        elif op == ops.TO_WORD:
            result = np.int64(x if abs(x) < 2.0**63 else 0).view(np.float64)
        elif op == ops.FIND:
            result = _find(numbers, b, c, _to_bits(x))
        else:
            first, second = _to_bits(x), _to_bits(registers[b, row])
            word = first + second if op == ops.ADD_WORDS else first * second
            result = np.uint64(word).view(np.float64)
        registers[instruction["out"], row] = result


@kernel
def dense(
    inputs: Ints, weights: Matrix, bias: Floats, rectifies: bool, first: int, registers: Matrix
) -> None:
    """Apply a layer to the registers `inputs`, and write those from `first` on.

    `weights` is `[outputs, inputs]`. Each output is summed in the same order as on the CPU.
    """
    row = _row()
    for output in range(cuda.blockIdx.y, len(weights), cuda.gridDim.y):
        total = 0.0
        for index in range(len(inputs)):
            total += registers[inputs[index], row] * weights[output, index]
        total += bias[output]
        registers[first + output, row] = 0.0 if rectifies and total < 0 else total


@device_function
def _rank(search: Any, keys: Floats, value: Any) -> Any:
    """Return how many of a search's thresholds are below `value`, or its category's rank or -1."""
    rank = start = 0
    for level in range(search["levels"]):
        start, step = int(search["starts"][level]), binning.FAN_OUT
        rank *= binning.FAN_OUT
        while step > 1:  # a node's last key is never below the value
            step >>= 1
            rank += step if value > keys[start + rank + step - 1] else 0
    return -1 if search["is_category"] and keys[start + rank] != value else rank


@kernel
def bin_by_column(searches: binning.Searches, keys: Floats, bins: Bytes, registers: Matrix) -> None:
    """Bin `registers` into `bins`, `[columns, rows]`."""
    row = _row()
    for index in range(cuda.blockIdx.y, len(searches), cuda.gridDim.y):
        search = searches[index]
        value = registers[search["register"], row]
        rank = _rank(search, keys, value)
        for column in range(search["columns"]):
            if math.isnan(value):
                byte = binning.MISSING
            elif search["is_category"]:
                bit = rank - column * binning.CATEGORIES_PER_COLUMN
                byte = 1 << bit if 0 <= bit < binning.CATEGORIES_PER_COLUMN else 0
            else:
                above = rank - column * binning.THRESHOLDS_PER_COLUMN
                byte = min(max(above, 0), binning.THRESHOLDS_PER_COLUMN)
            bins[search["first_column"] + np.uint64(column), row] = byte


@device_function
def _walk(groups: Groups, slots: Words, values: IntMatrix, row_bins: Any, sums: IntMatrix) -> None:
    """Walk this block's share of the groups. Sums are integers, so their order does not matter."""
    row, share = _row(), (len(groups) + cuda.gridDim.y - 1) // cuda.gridDim.y
    for index in range(cuda.blockIdx.y * share, min((cuda.blockIdx.y + 1) * share, len(groups))):
        group = groups[index]
        roots = group["roots"]
        a, b, c, d = roots[0], roots[1], roots[2], roots[3]
        e, f, g, h = roots[4], roots[5], roots[6], roots[7]
        for level in range(group["depth"]):
            if level > EARLY_EXIT_DEPTH and not (a | b | c | d | e | f | g | h) & MASK_BITS:
                break
            a, b = _child(slots, row_bins, a), _child(slots, row_bins, b)
            c, d = _child(slots, row_bins, c), _child(slots, row_bins, d)
            e, f = _child(slots, row_bins, e), _child(slots, row_bins, f)
            g, h = _child(slots, row_bins, g), _child(slots, row_bins, h)
        for k in range(values.shape[1]):
            total = 0
            for leaf in (a, b, c, d, e, f, g, h):
                total += values[leaf >> np.uint64(32), k]
            cuda.atomic.add(sums, (np.int64(group["output"]) + k, np.int64(row)), total)


@kernel
def walk(groups: Groups, slots: Words, values: IntMatrix, bins: Bytes, sums: IntMatrix) -> None:
    """Add each tree's leaf to `sums`, `[outputs, rows]`. `bins` is `[columns, rows]`."""
    _walk(groups, slots, values, bins[:, _row()], sums)


@kernel
def walk_in_shared_memory(
    groups: Groups, slots: Words, values: IntMatrix, bins: Bytes, sums: IntMatrix
) -> None:
    """A faster `walk`, for nodes whose columns have been replaced by their `shared_offsets`.

    A thread reads only the bins that it copied, so it waits for no other.
    """
    shared, row = cuda.shared.array(0, BYTE), _row()
    row_bins = shared[BANK_BYTES * cuda.threadIdx.x :]
    for column in range(len(bins)):
        row_bins[_shared_offset(column)] = bins[column, row]
    _walk(groups, slots, values, row_bins, sums)


@kernel
def add_sums(offset: Ints, step: Floats, first: int, sums: IntMatrix, registers: Matrix) -> None:
    """Add the fixed-point `sums` to the registers from `first` on, and reset them to 0."""
    row = _row()
    for output in range(len(step)):
        registers[first + output, row] += (sums[output, row] + offset[output]) * step[output]
        sums[output, row] = 0
