"""Scaling and one-hot encoding, for chosen rows of a batch."""

import math
from typing import Annotated, Any, Final

import numpy as np

from shared_core.arrays import Matrix, Matrix32, Records, Rows
from shared_core.jit import inline, kernel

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

Steps = Annotated[Records, STEP, 1]


@inline
def _encode(steps: Steps, values: Matrix, rows: Rows, out: Any) -> None:
    """Write `values[rows]`, encoded, to `out`: `[len(rows), total width of the steps]`.

    Each `STEP` fills the columns after those of the one before. A missing value fills its own with
    NaN, and an unlisted category, -1, is hot in none.
    """
    for at in range(len(rows)):
        source, target, column = values[rows[at]], out[at], 0
        for step in steps:
            value, part = source[step.slot], target[column : column + step.width]
            if step.op == SCALE:
                part[0] = (value - step.mean) / step.std
            elif step.op == COPY:
                copied = source[step.slot :]
                for offset in range(len(part)):
                    part[offset] = copied[offset]
            else:
                cold = math.nan if math.isnan(value) else 0.0
                for offset in range(len(part)):
                    part[offset] = cold
                if value >= 0:
                    part[int(value)] = 1.0
            column += step.width


@kernel
def encode32(steps: Steps, values: Matrix, rows: Rows, out: Matrix32) -> None:
    _encode(steps, values, rows, out)


@kernel
def encode64(steps: Steps, values: Matrix, rows: Rows, out: Matrix) -> None:
    _encode(steps, values, rows, out)
