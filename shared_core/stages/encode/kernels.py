"""Kernels that apply the arithmetic encodings to selected rows of a batch."""

import math
from typing import Annotated, Any, Final, NamedTuple

import numpy as np

from shared_core.native.arrays import Floats, Matrix, Matrix32, Records, Rows
from shared_core.native.jit import inline, kernel

COPY: Final = 0
SCALE: Final = 1
ONE_HOT: Final = 2
BUCKET: Final = 3  # one-hot, or the bucket's number if it is one column wide
CYCLE: Final = 4  # sine and cosine, with `scale` as the period
SKIP: Final = 5  # a `Block` fills these columns
FLOOR: Final = 6  # a category's code, without the fraction that tells unlisted values apart


class Step(NamedTuple):
    """How one feature is encoded."""

    op: int
    slot: int
    """The first slot that the step reads."""
    width: int
    """The number of columns that the step writes."""
    first_edge: int = 0
    last_edge: int = 0
    low: float = -math.inf
    high: float = math.inf
    shift: float = 0.0
    scale: float = 1.0


STEP = np.dtype(list(Step.__annotations__.items()))
Steps = Annotated[Records, STEP, 1]


@inline
def _encode(steps: Steps, edges: Floats, values: Matrix, rows: Rows, out: Any) -> None:
    """Encode `values[rows]` into `out`.

    `values` is `[batch rows, slots]` and `out` is `[len(rows), total width of the steps]`. `edges`
    holds the bucket edges of all steps. Each step writes the columns after those of the previous
    step. A missing value gives NaN in all of its columns, and an unlisted category (-1) gives a
    one-hot encoding of all zeros. A bucket includes its lower edge.
    """
    for out_row in range(len(rows)):
        source, target, column = values[rows[out_row]], out[out_row], 0
        for step in steps:
            value, columns = source[step.slot], target[column : column + step.width]
            column += step.width
            if step.op == COPY:
                copied = source[step.slot :]
                for offset in range(len(columns)):
                    columns[offset] = copied[offset]
                continue
            background = math.nan if math.isnan(value) else 0.0
            for offset in range(len(columns)):
                columns[offset] = background
            if math.isnan(value):
                continue
            value = min(max(value, step.low), step.high)
            if step.op == ONE_HOT and value >= 0:
                columns[int(value)] = 1.0
            elif step.op == FLOOR:
                columns[0] = math.floor(value)
            elif step.op == SCALE:
                columns[0] = (value - step.shift) / step.scale
            elif step.op == CYCLE:
                angle = 2 * math.pi * (value % step.scale / step.scale)
                columns[0], columns[1] = math.sin(angle), math.cos(angle)
            elif step.op == BUCKET:
                edge = step.first_edge
                while edge < step.last_edge and edges[edge] <= value:
                    edge += 1
                if len(columns) == 1:
                    columns[0] = edge - step.first_edge
                else:
                    columns[edge - step.first_edge] = 1.0


@kernel
def encode32(steps: Steps, edges: Floats, values: Matrix, rows: Rows, out: Matrix32) -> None:
    """Run `_encode` with an FP32 `out`."""
    _encode(steps, edges, values, rows, out)


@kernel
def encode64(steps: Steps, edges: Floats, values: Matrix, rows: Rows, out: Matrix) -> None:
    """Run `_encode` with an FP64 `out`."""
    _encode(steps, edges, values, rows, out)
