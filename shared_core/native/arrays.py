"""The array types that kernels take. All are C-contiguous, and each gives its dtype and rank."""

from typing import Annotated, Any, Final

import numpy as np
from numpy.typing import NDArray

CACHE_LINE: Final = 64

Floats = Annotated[NDArray[np.float64], np.float64, 1]
Ints = Annotated[NDArray[np.int64], np.int64, 1]
Links = Annotated[NDArray[np.int32], np.int32, 1]
Flags = Annotated[NDArray[np.bool_], np.bool_, 1]
Floats32 = Annotated[NDArray[np.float32], np.float32, 1]
Words = Annotated[NDArray[np.uint64], np.uint64, 1]
ByteArray = Annotated[NDArray[np.uint8], np.uint8, 1]

Matrix = Annotated[NDArray[np.float64], np.float64, 2]
Matrix32 = Annotated[NDArray[np.float32], np.float32, 2]
IntMatrix = Annotated[NDArray[np.int64], np.int64, 2]
Matrix8 = Annotated[NDArray[np.int8], np.int8, 2]
Bytes = Annotated[NDArray[np.uint8], np.uint8, 2]
Mask = Annotated[NDArray[np.bool_], np.bool_, 2]
Bits = Annotated[NDArray[np.uint64], np.uint64, 2]

Rows = Ints
"""Row numbers of a batch, ascending."""

Scores = Matrix32
"""`[rows, classes]`."""

Records = NDArray[Any]
"""An array with named fields. A kernel takes one as `Annotated[Records, ITS_DTYPE, 1]`."""


def aligned_bytes(size: int) -> ByteArray:
    """Allocate memory that starts at a cache line, so that no vector in it spans two."""
    memory = np.empty(size + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][:size]


def aligned(array: NDArray[Any]) -> NDArray[Any]:
    """Return a copy of an array that starts at a cache line."""
    copy = aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
