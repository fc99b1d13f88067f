"""Defaults and bounds, applied to a whole batch."""

import math
from typing import NamedTuple

import numpy as np

from shared_core.native.arrays import Flags, Floats, Ints, Matrix
from shared_core.native.jit import inline, kernel
from shared_core.stages.batch import INVALID, PENDING, Outcomes


class Slots(NamedTuple):
    """An element for each slot."""

    low: Floats
    high: Floats
    default: Floats
    """NaN for none."""
    optional: Flags
    binary: Flags
    """A bool: nothing between 0 and 1."""
    single: Flags
    """Part of a vector, which is FP32 however it arrived."""


@inline
def _fits(value: float, low: float, high: float, binary: bool) -> bool:
    return (low <= value) & (value <= high) & ~(binary & (value > 0) & (value < 1))  # type: ignore[return-value]


@kernel
def settle(
    low: Floats,
    high: Floats,
    default: Floats,
    optional: Flags,
    binary: Flags,
    single: Flags,
    values: Matrix,
    outcome: Outcomes,
    faults: Ints,
) -> int:
    """Fill in defaults, in place, and give each row its first state: `PENDING` or `INVALID`.

    `values` is `[rows, slots]`. `faults` gets each row's first faulty column, or -1. Returns how
    many rows have one.
    """
    count, rounds = 0, single.any()
    for row in range(len(values)):
        own, fitting = values[row], 0
        outcome[row].state, faults[row] = PENDING, -1
        for at in range(len(own)):  # with no branch, so that it takes many slots at once
            fitting += _fits(own[at], low[at], high[at], binary[at])
        for at in range(len(own) if fitting < len(own) else 0):
            if math.isnan(own[at]) and (optional[at] or not math.isnan(default[at])):
                own[at] = default[at]
            elif not _fits(own[at], low[at], high[at], binary[at]):
                outcome[row].state, faults[row] = INVALID, at
                count += 1
                break
        for at in range(len(own) if rounds and faults[row] < 0 else 0):
            own[at] = np.float32(own[at]) if single[at] else own[at]
    return count
