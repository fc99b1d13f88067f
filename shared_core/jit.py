"""How kernels are compiled, and the bit operations that they share."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

Function = TypeVar("Function", bound=Callable[..., Any])

ONE = np.uint64(1)


def kernel(function: Function) -> Function:
    """Compile on first use, release the GIL, and keep the machine code on disk."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    with contextlib.suppress(RuntimeError):  # no writable folder anywhere: compile at each start
        compiled.enable_caching()
    return cast(Function, compiled)


def inline(function: Function) -> Function:
    """A helper of kernels, merged into each so that its arrays cost no reference counting."""
    return cast(Function, numba.njit(inline="always", error_model="numpy")(function))


@inline
def has_bit(bits: NDArray[np.uint64], row: int, index: int) -> bool:
    return bool(bits[row, index >> 6] >> np.uint64(index & 63) & ONE)


@inline
def set_bit(bits: NDArray[np.uint64], row: int, index: int) -> None:
    bits[row, index >> 6] |= ONE << np.uint64(index & 63)


@inline
def lowest_bit(word: np.uint64) -> int:
    return np.int64(trailing_zeros(word))  # type: ignore[return-value]
