"""Defaults and bounds, applied to a whole batch."""

import math
from typing import Annotated

import numpy as np

from shared_core.arrays import Ints, Matrix, Records
from shared_core.batch import INVALID, PENDING, Outcomes
from shared_core.jit import kernel

SLOT = np.dtype(
    [
        ("low", np.float64),
        ("high", np.float64),
        ("default", np.float64),  # NaN for none
        ("optional", np.bool_),
        ("binary", np.bool_),  # a bool: nothing between 0 and 1
        ("single", np.bool_),  # part of a vector, which is FP32 however it arrived
    ],
    align=True,
)


@kernel
def settle(
    slots: Annotated[Records, SLOT, 1], values: Matrix, outcome: Outcomes, faults: Ints
) -> int:
    """Fill in defaults, in place, and give each row its first state: `PENDING` or `INVALID`.

    `values` is `[rows, slots]`. `faults` gets each row's first faulty column, or -1. Returns how
    many rows have one.
    """
    count = 0
    for row in range(values.shape[0]):
        outcome[row].state, faults[row] = PENDING, -1
        for column in range(values.shape[1]):
            slot = slots[column]
            value = values[row, column]
            if math.isnan(value):
                value = slot.default
                valid = slot.optional or not math.isnan(value)
            else:
                valid = slot.low <= value <= slot.high and not (slot.binary and 0 < value < 1)
            if not valid:
                outcome[row].state, faults[row] = INVALID, column
                count += 1
                break
            values[row, column] = np.float32(value) if slot.single else value
    return count
