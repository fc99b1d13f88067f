"""The kernel that applies defaults and checks bounds for a whole batch."""

import math
from typing import NamedTuple

import numpy as np

from shared_core.native.arrays import Flags, Floats, Ints, Matrix
from shared_core.native.jit import inline, kernel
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


@inline
def _is_valid(value: float, low: float, high: float, is_bool: bool) -> bool:
    return (low <= value) & (value <= high) & ~(is_bool & (value > 0) & (value < 1))  # type: ignore[return-value]


@kernel
def validate_rows(
    low: Floats,
    high: Floats,
    default: Floats,
    optional: Flags,
    is_bool: Flags,
    is_fp32: Flags,
    values: Matrix,
    outcome: Outcomes,
    faults: Ints,
) -> int:
    """Fill in defaults in place, and set each row's initial state to `PENDING` or `INVALID`.

    `values` is `[rows, slots]`, and the arrays before it are `[slots]` (see `SlotConstraints`).
    `faults`, `[rows]`, receives each row's first invalid slot, or -1. Returns the number of invalid
    rows.
    """
    invalid_rows, has_vectors = 0, is_fp32.any()
    for row in range(len(values)):
        record, valid_slots = values[row], 0
        outcome[row].state, faults[row] = PENDING, -1
        for slot in range(len(record)):  # branch-free, so that it is vectorised
            valid_slots += _is_valid(record[slot], low[slot], high[slot], is_bool[slot])
        for slot in range(len(record) if valid_slots < len(record) else 0):
            if math.isnan(record[slot]) and (optional[slot] or not math.isnan(default[slot])):
                record[slot] = default[slot]
            elif not _is_valid(record[slot], low[slot], high[slot], is_bool[slot]):
                outcome[row].state, faults[row] = INVALID, slot
                invalid_rows += 1
                break
        for slot in range(len(record) if has_vectors and faults[row] < 0 else 0):
            record[slot] = np.float32(record[slot]) if is_fp32[slot] else record[slot]
    return invalid_rows
