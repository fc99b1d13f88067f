"""How CUDA kernels are compiled. With NUMBA_ENABLE_CUDASIM=1 they run as Python instead."""

import contextlib
import importlib
from collections.abc import Callable
from functools import cached_property
from typing import Any, cast

import numba
import numpy as np
from numba import cuda

from shared_core.native.jit import Function, signature_of

__all__ = ["cuda", "exp", "floor", "log", "power", "sqrt", "tanh", "trunc"]

BYTE = numba.uint8

# numba-cuda 0.30 compiles nothing without this name, which NumPy 2.5 removed.
vars(np).setdefault("row_stack", np.vstack)
numba.config.CUDA_LOW_OCCUPANCY_WARNINGS = False  # a small batch needs only a small grid

# Under the simulator, the functions of `math` would raise where a GPU gives NaN or infinity.
IS_SIMULATED = bool(numba.config.ENABLE_CUDASIM)
_library: Any = np if IS_SIMULATED else importlib.import_module("numba.cuda.libdevice")
exp, log, sqrt, tanh = _library.exp, _library.log, _library.sqrt, _library.tanh
floor, trunc = _library.floor, _library.trunc
power = np.float_power if IS_SIMULATED else _library.pow


class Kernel:
    """A CUDA kernel with annotated types. It is compiled on first use, and cached on disk."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function, self.signature = function, signature_of(function)

    @cached_property
    def compiled(self) -> Any:
        """Call it as `compiled[grid, block, stream, shared_bytes](*arguments)`."""
        # There may be no writable folder for the cache, or a full disk.
        with contextlib.suppress(RuntimeError, OSError):
            return cuda.jit(self.signature, cache=True)(self.function)
        return cuda.jit(self.signature)(self.function)


kernel = Kernel


def device_function(function: Function) -> Function:
    """Compile a helper for CUDA kernels. It may be one that `jit.inline` compiled for the CPU."""
    return cast(Function, cuda.jit(device=True)(getattr(function, "py_func", function)))
