"""Mapping a record's values to a point, and to the group within which it may be compared."""

import math
from typing import Annotated, Final

import numpy as np

from shared_core.native.arrays import Floats32, Matrix, Matrix32, Records, Rows
from shared_core.native.jit import ONE, inline, kernel, mix
from shared_core.stages.cache.similar.index_kernels import PointInfos

NUMBER: Final = 0  # its rank, in one coordinate
ONE_HOT: Final = 1  # a category's code: missing, then unlisted, then each listed one
HASHED: Final = 2  # any code, as a pattern of signs over `width` coordinates
EQUAL: Final = 3  # no coordinate: the value is part of the group
MAGNITUDE: Final = 4  # no coordinate: `width` slots count towards the point's magnitude

PIECES: Final = 32
MISSING_RANK: Final = -1.5

COLUMN = np.dtype(
    [
        ("kind", np.int64),
        ("slot", np.int64),
        ("width", np.int64),
        ("period", np.float64),
        ("start", np.int64),  # its first coordinate
        ("first_piece", np.uint64),
        ("weight", np.float64),
    ]
)
Columns = Annotated[Records, COLUMN, 1]


@inline
def _rank(curves: Matrix, first: np.uint64, value: float) -> float:
    if math.isnan(value):
        return MISSING_RANK
    value = min(value, 1e308)  # unused pieces begin at infinity, and must not be selected
    selected = first - ONE
    for piece in range(PIECES):  # compared in parallel, which is faster than a search
        selected += np.uint64(curves[0, first + np.uint64(piece)] <= value)
    rank: float = curves[2, selected] + (value - curves[1, selected]) * curves[3, selected]
    return min(max(rank, -1e30), 1e30)


@kernel
def project(
    columns: Columns,
    curves: Matrix,
    origin: Floats32,
    first_group: int,
    values: Matrix,
    rows: Rows,
    points: Matrix32,
    infos: PointInfos,
) -> None:
    """Write the first `len(origin)` coordinates of each of `points`, and its `POINT_INFO`.

    `values` is `[batch rows, slots]`, and `points` and `infos` have a row for each of `rows`.
    `curves`, `[4, pieces]`, has `PIECES` linear pieces of each number's rank curve. Its rows are:
    where the piece begins, a value on it, that value's rank, and the slope. Columns may share
    coordinates.
    """
    for i, row in enumerate(rows):
        point, source, group = points[i], values[row], np.uint64(first_group)
        squares = 0.0
        for index in range(len(origin)):
            point[index] = -origin[index]
        for column in columns:
            value = source[np.uint64(column.slot)]
            word = np.float64(-2.0 if math.isnan(value) else value + 0.0).view(np.uint64)
            if column.kind == NUMBER:
                value = value % column.period if column.period else value
                rank = _rank(curves, column.first_piece, value)
                point[np.uint64(column.start)] += column.weight * rank
            elif column.kind == ONE_HOT:
                code = -2 if math.isnan(value) else math.floor(value)
                point[column.start + code + 2] += column.weight
            elif column.kind == HASHED:
                signs = mix(word + ONE)
                for index in range(column.width):
                    sign = 1 if signs >> np.uint64(index) & ONE else -1
                    point[column.start + index] += sign * column.weight / math.sqrt(column.width)
            elif column.kind == EQUAL:
                group = mix(group + ONE) ^ mix(word) ^ np.uint64(math.isnan(value))
            else:
                for element in source[column.slot : column.slot + column.width]:
                    squares += 0.0 if math.isnan(element) else element * element
        infos[i].group, infos[i].antonym_bits = group | ONE, 0
        infos[i].magnitude = min(math.sqrt(squares), 1e38)
