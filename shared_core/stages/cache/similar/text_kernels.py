"""Turning a text's MinHash values into its point and its LSH keys."""

import math
from typing import Annotated, Final

import numpy as np
from numpy.typing import NDArray

from shared_core.native.arrays import Floats32, Ints, Words
from shared_core.native.jit import kernel, mix

SIGNS: Final = 2
"""The number of coordinates for each MinHash value.

Equal values agree in all of them, and different values agree at random, so the cosine of two points
estimates the Jaccard similarity of their texts.
"""


@kernel
def embed_minhash(
    bands: Ints, values: Annotated[NDArray[np.uint32], np.uint32, 1], point: Floats32, keys: Words
) -> None:
    """Write one text's `point`, `[SIGNS * len(values)]`, and its `keys`, `[tables]`.

    Each table's key is a hash of the next `bands[table]` MinHash values.
    """
    size = 1 / math.sqrt(len(point))
    for i, value in enumerate(values):
        bits = mix(np.uint64(value))
        for sign in range(SIGNS):
            point[i * SIGNS + sign] = (2 * np.int64(bits >> np.uint64(sign) & 1) - 1) * size
    start = 0
    for table, rows in enumerate(bands):
        keys[table] = 0
        for value in values[start : start + rows]:
            keys[table] = mix(keys[table] + np.uint64(value))
        start += rows
