"""How kernels are compiled, and the bit operations that they share."""

import contextlib
import inspect
import sys
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, TypeVar, cast, get_args

import numba
import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from shared_core.api.errors import LayaError
from shared_core.native.arrays import Bits

if numba.config.DISABLE_JIT:
    raise LayaError(
        "NUMBA_DISABLE_JIT is set, but laya-plugins works only with compiled kernels, which rely "
        "on fixed-width integer arithmetic; unset that variable for this process"
    )

Function = TypeVar("Function", bound=Callable[..., Any])

ONE = np.uint64(1)

_SCALARS = {int: numba.int64, float: numba.float64, bool: numba.boolean}


def kernel(function: Function) -> Function:
    """Compile a function for its annotated types, release the GIL in it, and cache it on disk.

    For one record, calling a kernel costs more than running it, so two kinds of overhead are
    removed. Arrays are not reference-counted, which means that a kernel cannot allocate. And
    argument types are not checked against the annotations, unless NUMBA_BOUNDSCHECK=1 turns on
    every check.
    """
    return _compile(function, nogil=True)


def atomic_kernel(function: Function) -> Function:
    """Compile a kernel that holds the GIL, so that threads need no lock for what it writes."""
    return _compile(function, nogil=False)


def linked_kernel(function: Function) -> Function:
    """Compile a kernel only when `link` first needs it. Most bundles need few of these."""
    return cast(Function, _Deferred(function))


class _Deferred:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @cached_property
    def compiled(self) -> Callable[..., Any]:
        return kernel(self._function)

    def __call__(self, *arguments: Any) -> Any:
        return self.compiled(*arguments)


@cache
def _announce_compiling() -> None:
    if sys.stderr and sys.stderr.isatty():
        print("Compiling native code for this processor, which is done once ...", file=sys.stderr)


def _compile(function: Function, nogil: bool) -> Function:
    signature = signature_of(function)
    jit = numba.njit(nogil=nogil, error_model="numpy", _nrt=False)
    dispatcher = jit(function)
    if not numba.config.BOUNDSCHECK:  # Numba's cache cannot tell the two builds apart
        with contextlib.suppress(RuntimeError):  # no writable folder: compile at each start
            dispatcher.enable_caching()
    try:
        entry_point = dispatcher.compile(signature)
    except OSError:  # Numba's cache cannot be read or written, as on a full disk
        dispatcher = jit(function)
        entry_point = dispatcher.compile(signature)
    if dispatcher.stats.cache_misses:
        _announce_compiling()
    dispatcher.disable_compile()
    compiled = dispatcher if numba.config.BOUNDSCHECK else entry_point
    _DISPATCHERS[compiled] = dispatcher
    return cast(Function, compiled)


_DISPATCHERS: dict[object, Any] = {}  # an entry point does not keep its own machine code alive


def native_function(compiled: Callable[..., Any]) -> tuple[int, tuple[Any, ...]]:
    """Return the address of a kernel's machine code, and the Numba types of its arguments."""
    compiled = compiled.compiled if isinstance(compiled, _Deferred) else compiled
    ((types, result),) = _DISPATCHERS[compiled].overloads.items()
    return result.library.get_pointer_to_function(result.fndesc.llvm_func_name), types


def signature_of(function: Callable[..., Any]) -> tuple[Any, ...]:
    """Return the Numba types of a function's annotated parameters."""
    parameters = inspect.signature(function).parameters.values()
    return tuple(_numba_type(parameter.annotation) for parameter in parameters)


def _numba_type(annotation: Any) -> Any:
    if annotation in _SCALARS:
        return _SCALARS[annotation]
    _, dtype, rank = get_args(annotation)
    return array_type(np.dtype(dtype), rank)


@cache
def array_type(dtype: np.dtype[Any], rank: int) -> Any:
    """Return Numba's type for a C-contiguous array."""
    return numba.types.Array(numba.from_dtype(dtype), rank, "C")


def inline(function: Function) -> Function:
    """Compile a helper that is inlined into each kernel that calls it."""
    return cast(Function, numba.njit(inline="always", error_model="numpy", _nrt=False)(function))


def subroutine(function: Function) -> Function:
    """Compile a helper that kernels call. Unlike `inline`, it is compiled only once."""
    return cast(Function, numba.njit(error_model="numpy", _nrt=False)(function))


@inline
def has_bit(bits: Bits, row: int, index: int) -> bool:
    """Return bit `index` of a row of `bits`, which is `[rows, 64-bit words]`."""
    return bool(bits[row, index >> 6] >> np.uint64(index & 63) & ONE)


@inline
def set_bit(bits: Bits, row: int, index: int) -> None:
    """Set bit `index` of a row of `bits`, which is `[rows, 64-bit words]`."""
    bits[row, index >> 6] |= ONE << np.uint64(index & 63)


@inline
def lowest_bit(word: np.uint64) -> int:
    """Return the index of the lowest bit that is set."""
    return np.int64(trailing_zeros(word))  # type: ignore[return-value]


@inline
def mix(x: np.uint64) -> np.uint64:
    """Hash a 64-bit integer with SplitMix64's finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@inline
def count_bits(word: np.uint64) -> np.uint64:
    """Return the number of bits that are set. LLVM turns this pattern into one instruction."""
    word -= word >> ONE & np.uint64(0x5555555555555555)
    pairs = np.uint64(0x3333333333333333)
    word = (word & pairs) + (word >> np.uint64(2) & pairs)
    word = (word + (word >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
    return word * np.uint64(0x0101010101010101) >> np.uint64(56)
