"""The kernel that applies defaults and checks bounds for a whole batch."""

import math
from typing import NamedTuple

import numpy as np

from shared_core.native.arrays import Flags, Floats, Floats32, Ints, Matrix
from shared_core.native.intrinsics import keep_scalar
from shared_core.native.jit import inline, kernel
from shared_core.native.vectors import load, to_bits
from shared_core.stages.batch import INVALID, PENDING, Outcomes


class SlotConstraints(NamedTuple):
    """The constraints on each slot. Every array has one element for each slot."""

    low: Floats
    high: Floats
    default: Floats
    """NaN if the slot has no default."""
    optional: Flags
    is_bool: Flags
    """Whether the slot is a bool, which allows no value between 0 and 1."""
    is_fp32: Flags
    """Whether the slot is part of a vector, which is always rounded to FP32."""
    has_bools: bool
    has_vectors: bool


@inline
def _is_valid(value: float, low: float, high: float, is_bool: bool) -> bool:
    return (low <= value) & (value <= high) & ~(is_bool & (value > 0) & (value < 1))  # type: ignore[return-value]


@inline
def _is_within(record: Floats, low: Floats, high: Floats) -> bool:
    """Return whether every value is within its bounds, which a missing one is not."""
    if len(record) < 8:
        is_within = True
        for slot in range(len(record)):
            keep_scalar()
            is_within &= (low[slot] <= record[slot]) & (record[slot] <= high[slot])
        return is_within
    lanes = np.uint64(255)
    for next_slot in range(0, len(record), 8):
        slot = min(next_slot, len(record) - 8)
        values = load(record, slot)
        lanes &= to_bits((values >= load(low, slot)) & (load(high, slot) >= values))
    return lanes == 255  # type: ignore[no-any-return]


@kernel
def copy_input(itemsize: int, as_fp32: Floats32, as_fp64: Floats, values: Floats) -> None:
    """Copy an input array to `values`. It is given as both types, and `itemsize` says which."""
    for index in range(len(values) if itemsize == 4 else 0):
        values[index] = as_fp32[index]
    for index in range(len(values) if itemsize == 8 else 0):
        values[index] = as_fp64[index]


@kernel
def validate_rows(
    low: Floats,
    high: Floats,
    default: Floats,
    optional: Flags,
    is_bool: Flags,
    is_fp32: Flags,
    has_bools: bool,
    has_vectors: bool,
    values: Matrix,
    outcome: Outcomes,
    faults: Ints,
) -> int:
    """Fill in defaults in place, and set each row's initial state to `PENDING` or `INVALID`.

    `values` is `[rows, slots or more]`, and the arrays before it are `SlotConstraints`. `faults`,
    `[rows]`, receives each row's first invalid slot, or -1. Returns the number of invalid rows.
    """
    invalid_rows = 0
    for row in range(len(values)):
        record = values[row, : len(low)]
        outcome[row].state, faults[row] = PENDING, -1
        is_complete = _is_within(record, low, high)
        for slot in range(len(record) if has_bools else 0):
            is_complete &= _is_valid(record[slot], low[slot], high[slot], is_bool[slot])
        for slot in range(0 if is_complete else len(record)):
            if math.isnan(record[slot]) and (optional[slot] or not math.isnan(default[slot])):
                record[slot] = default[slot]
            elif not _is_valid(record[slot], low[slot], high[slot], is_bool[slot]):
                outcome[row].state, faults[row] = INVALID, slot
                invalid_rows += 1
                break
        for slot in range(len(record) if has_vectors and faults[row] < 0 else 0):
            record[slot] = np.float32(record[slot]) if is_fp32[slot] else record[slot]
    return invalid_rows
