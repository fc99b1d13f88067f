"""Scaling and one-hot encoding, for chosen rows of a batch."""

import math
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from shared_core.batch import Rows, Table
from shared_core.jit import kernel

COPY: Final = 0
SCALE: Final = 1
ONE_HOT: Final = 2

STEP = np.dtype(
    [
        ("op", np.int64),
        ("slot", np.int64),  # the first that it reads
        ("width", np.int64),  # how many columns it writes
        ("mean", np.float64),
        ("std", np.float64),
    ]
)


@kernel
def encode(steps: Table, values: NDArray[np.float64], rows: Rows, out: NDArray[Any]) -> None:
    """Write `values[rows]`, encoded, to `out`: `[len(rows), total width of the steps]`.

    Each `STEP` fills the columns after those of the one before. A missing value fills its own with
    NaN, and an unlisted category, -1, is hot in none.
    """
    for at in range(len(rows)):
        row, column = rows[at], 0
        for step in steps:
            value = values[row, step.slot]
            if step.op == SCALE:
                out[at, column] = (value - step.mean) / step.std
            elif step.op == COPY:
                for offset in range(step.width):
                    out[at, column + offset] = values[row, step.slot + offset]
            else:
                cold = math.nan if math.isnan(value) else 0.0
                for offset in range(step.width):
                    out[at, column + offset] = cold
                if value >= 0:
                    out[at, column + int(value)] = 1.0
            column += step.width
