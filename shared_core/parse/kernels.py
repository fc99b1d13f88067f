"""Defaults and bounds, applied to a whole batch."""

import math

import numpy as np
from numpy.typing import NDArray

from shared_core.batch import INVALID, Table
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
def settle(values: NDArray[np.float64], slots: Table, outcome: Table) -> list[tuple[int, int]]:
    """Fill in defaults, in place, and mark the rows that are out of bounds as `INVALID`.

    `values` is `[rows, slots]` and `slots` has a `SLOT` for each column. Returns the row and the
    first faulty column of each such row.
    """
    faults = []
    for row in range(values.shape[0]):
        for column in range(values.shape[1]):
            slot = slots[column]
            value = values[row, column]
            if math.isnan(value):
                value = slot.default
                valid = slot.optional or not math.isnan(value)
            else:
                valid = slot.low <= value <= slot.high and not (slot.binary and 0 < value < 1)
            if not valid:
                outcome[row].state = INVALID
                faults.append((row, column))
                break
            values[row, column] = np.float32(value) if slot.single else value
    return faults
