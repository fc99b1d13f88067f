"""Describing a sequence of kernel calls, which `linker.link` turns into one native function.

Calling a kernel from Python takes longer than running it on one record. A description names the
same kernels with the same arguments, but uses placeholders for whatever is known only at run time:

    values, rows = Memory(), Integer()
    total = Call(add_up, View(values, np.float64, (rows, 4)))
    function = link([total], parameters=[values, rows], results=[total])
"""

import math
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shared_core.native.arrays import CACHE_LINE, aligned_bytes

MAX_ROWS: Final = 512
"""The most rows that one native call handles, so that its data stays in the processor's cache."""


class Integer:
    """An integer that is known only at run time: a parameter, or an expression of others."""

    def __init__(self, instruction: str = "", *operands: "Size") -> None:
        self.instruction, self.operands = instruction, operands

    def at_most(self, limit: int) -> "Integer":
        """Return the smaller of this and `limit`."""
        return (self < limit) * self + (self >= limit) * limit

    def __add__(self, other: "Size") -> "Integer":
        return Integer("add", self, other)

    def __sub__(self, other: "Size") -> "Integer":
        return Integer("sub", self, other)

    def __mul__(self, other: "Size") -> "Integer":
        return Integer("mul", self, other)

    def __lt__(self, other: "Size") -> "Integer":
        return Integer("icmp slt", self, other)

    def __ge__(self, other: "Size") -> "Integer":
        return Integer("icmp sge", self, other)

    __radd__, __rmul__ = __add__, __mul__


Size = int | Integer


class Memory(Integer):
    """A parameter that takes a C-contiguous array. Its value is the address of the array's data."""


class Real:
    """A parameter that takes a float."""


class Clock(Real):
    """A step that reads `time.perf_counter`."""


class View(NamedTuple):
    """A C-contiguous array whose address or shape is known only at run time."""

    address: "Size"
    dtype: DTypeLike
    shape: tuple[Size, ...]

    @classmethod
    def of(cls, array: NDArray[Any]) -> "View":
        """Return a view of an array that is never freed."""
        return cls(array.ctypes.data, array.dtype, array.shape)

    def flat(self) -> "View":
        """Return the same elements as one dimension."""
        return self._replace(shape=(math.prod(self.shape),))

    def first(self, count: Size) -> "View":
        """Return the first `count` rows."""
        return self._replace(shape=(count, *self.shape[1:]))


class Call(Integer):
    """A step that calls a kernel, which may be a `partial`. Its value is the kernel's result.

    The kernel is called only if `when` is not 0. Otherwise the result is 0.
    """

    def __init__(self, kernel: Callable[..., Any], *arguments: Any, when: Size = 1) -> None:
        super().__init__()
        if isinstance(kernel, partial):
            arguments, kernel = (*kernel.args, *arguments), kernel.func
        self.kernel, self.arguments, self.when = kernel, arguments, when


Step = Call | Clock


class Scratch(Memory):
    """A parameter for the memory that holds the temporary arrays of a sequence of calls."""

    def __init__(self, max_rows: int) -> None:
        super().__init__()
        self.size, self._max_rows = 0, max_rows

    def array(self, dtype: DTypeLike, *shape: Size, max_rows: int = sys.maxsize) -> View:
        """Reserve an array. Any size that is an `Integer` must not exceed either `max_rows`."""
        max_rows = min(max_rows, self._max_rows)
        view = View(self + self.size, dtype, shape)
        elements = math.prod(size if isinstance(size, int) else max_rows for size in shape)
        self.size += round_up(elements * np.dtype(dtype).itemsize, CACHE_LINE)
        return view


class ThreadScratch(threading.local):
    """Holds `memory` for a `Scratch`, which is allocated when each thread first uses it."""

    def __init__(self, scratch: Scratch) -> None:
        self.memory = aligned_bytes(scratch.size)


def round_up(number: Any, multiple: int) -> Any:
    """Round an integer, or each of an array of them, up to a multiple of `multiple`."""
    return -(-number // multiple) * multiple
