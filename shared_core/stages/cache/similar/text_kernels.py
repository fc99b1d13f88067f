"""From a text's MinHash values to its point and its LSH keys."""

import math
from typing import Annotated, Final

import numpy as np
from numpy.typing import NDArray

from shared_core.native.arrays import Floats32, Ints, Words
from shared_core.native.jit import kernel, mix

SIGNS: Final = 2
"""Coordinates for each value. Equal values agree in all, and others at random, so the cosine of
two points estimates their texts' Jaccard similarity."""


@kernel
def spread(
    bands: Ints, values: Annotated[NDArray[np.uint32], np.uint32, 1], point: Floats32, keys: Words
) -> None:
    """`point` is `SIGNS` times as long as `values`. Each key takes as many as its band says."""
    size = 1 / math.sqrt(len(point))
    for at, value in enumerate(values):
        bits = mix(np.uint64(value))
        for sign in range(SIGNS):
            point[at * SIGNS + sign] = (2 * np.int64(bits >> np.uint64(sign) & 1) - 1) * size
    start = 0
    for table, rows in enumerate(bands):
        keys[table] = 0
        for value in values[start : start + rows]:
            keys[table] = mix(keys[table] + np.uint64(value))
        start += rows
