"""`KernelGraph`: kernel launches that are described once, and then queued with one driver call.

Numba takes about 30 microseconds to launch a kernel, which is longer than most of ours run. The
graph is built node by node, because recording a stream fails if any thread synchronises the device.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver

from shared_core.native.cuda import IS_SIMULATED, Kernel


class Launch(NamedTuple):
    """One kernel call. Its arguments are integers, and arrays on the device or in pinned memory."""

    kernel: Kernel
    arguments: tuple[Any, ...]
    grid: tuple[int, int]
    threads: int
    shared_bytes: int


class KernelGraph:
    """Runs launches in order on a stream. It is built with the device's context current."""

    def __init__(self, launches: Sequence[Launch], stream: Any) -> None:
        self._launches, self._stream = launches, stream  # which keeps their arrays alive
        if IS_SIMULATED:
            return
        self._handle = int(stream.handle)
        graph, previous = _checked(driver.cuGraphCreate(0)), list[Any]()
        try:
            for launch in launches:
                previous = [_add_node(graph, previous, launch)]
            self._executable = _checked(driver.cuGraphInstantiate(graph, 0))
        finally:
            driver.cuGraphDestroy(graph)
        weakref.finalize(self, driver.cuGraphExecDestroy, self._executable).atexit = False

    def run(self) -> None:
        """Queue the launches, and wait for them to finish."""
        if IS_SIMULATED:
            for kernel, arguments, grid, threads, shared_bytes in self._launches:
                kernel.compiled[grid, threads, self._stream, shared_bytes](*arguments)
            return
        _checked(driver.cuGraphLaunch(self._executable, self._handle))
        _checked(driver.cuStreamSynchronize(self._handle))


def _add_node(graph: Any, dependencies: list[Any], launch: Launch) -> Any:
    (overload,) = launch.kernel.compiled.overloads.values()
    words = np.array([word for value in launch.arguments for word in _words(value)], np.int64)
    pointers = words.ctypes.data + words.itemsize * np.arange(len(words))
    node = driver.CUDA_KERNEL_NODE_PARAMS()
    node.kern = int(overload.library.get_cufunc().kernel.handle)
    node.gridDimX, node.gridDimY, node.gridDimZ = *launch.grid, 1
    node.blockDimX, node.blockDimY, node.blockDimZ = launch.threads, 1, 1
    node.sharedMemBytes, node.kernelParams = launch.shared_bytes, pointers.ctypes.data
    return _checked(driver.cuGraphAddKernelNode(graph, dependencies, len(dependencies), node))


def _words(value: Any) -> list[int]:
    """Return an argument's parameters in Numba's calling convention.

    Pinned memory has the same address on the device as on the host.
    """
    if np.isscalar(value):
        return [int(value)]  # type: ignore[arg-type]
    is_on_host = isinstance(value, np.ndarray)
    address = value.ctypes.data if is_on_host else value.__cuda_array_interface__["data"][0]
    return [0, 0, value.size, value.dtype.itemsize, address, *value.shape, *value.strides]


def _checked(result: tuple[Any, ...]) -> Any:
    """Return what a driver call gave, or raise its error."""
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(result[0].name)
    return result[-1]
