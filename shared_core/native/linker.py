"""Linking a sequence of kernel calls into one function that Python can call.

The function is a few lines of LLVM IR for each call, which pass the arguments as Numba's calling
convention wants them. Addresses and sizes are read from a table of constants, so all bundles of the
same structure share their machine code. LLVM comes with Numba, and no C compiler is needed.
"""

import ctypes
import itertools
import math
import os
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, cast

import numba
import numpy as np
from llvmlite import binding
from numba.core.compiler_lock import global_compiler_lock

from shared_core.native import jit
from shared_core.native.calls import Clock, Integer, Memory, Real, Size, Step, View

_ARRAY_DATA_OFFSET = object.__basicsize__
"""In an ndarray, the address of the data follows the object's header."""
_METH_FASTCALL = 0x80
_numbers = itertools.count()


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.POINTER(_MethodDefinition), ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


if hasattr(os, "register_at_fork"):  # a fork waits, or the child's LLVM would stay locked
    _LOCK = global_compiler_lock
    os.register_at_fork(
        before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
    )


@global_compiler_lock  # type: ignore[untyped-decorator]
def link(
    steps: Sequence[Step],
    parameters: Sequence[Integer | Real],
    results: Sequence[Size | Real] = (),
    releases_gil: Size = 0,
) -> Callable[..., Any]:
    """Return a function that takes `parameters`, runs `steps` and returns a tuple of `results`.

    It releases the GIL if `releases_gil` is not 0. Like a kernel, it does not check its arguments.

    Raises:
        TypeError: A call's arguments do not have the types that its kernel declares.
    """
    writer = _Writer()
    writer.read_parameters(parameters)
    gil_flag = writer.value(releases_gil)
    thread = writer.call_if(gil_flag, lambda: writer.call_python("PyEval_SaveThread"))
    for step in steps:
        writer.step(step)
    writer.call_if(gil_flag, lambda: writer.call_python("PyEval_RestoreThread", f"i64 {thread}"))
    writer.return_results(results)
    # The function owns the table, and with it every array whose address is in the table.
    owner = np.array(writer.constants, np.int64), steps
    definition = _compile("\n".join(writer.lines))
    return cast(Callable[..., Any], _new_function(definition, owner, None))


@cache
def _engine() -> Any:
    """Return the engine that holds the machine code of every linked function, for good."""
    machine = binding.Target.from_default_triple().create_target_machine(opt=0)
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine)


@cache
def _compile(body: str) -> _MethodDefinition:
    name, engine = f"linked_kernels_{next(_numbers)}", _engine()
    text = f"define i64 @{name}(i64 %owner, i64 %arguments, i64 %count) {{\n{body}\n}}"
    engine.add_module(module := binding.parse_assembly(text))
    engine.finalize_object()
    address = engine.get_function_address(name)
    engine.remove_module(module)  # which frees its IR
    return _MethodDefinition(b"linked_kernels", address, _METH_FASTCALL, None)


class _Writer:
    """Writes the function's body. Every integer, address and Python object in it is an `i64`."""

    def __init__(self) -> None:
        self.lines = ["start:", "%result = alloca i64", "%error = alloca i64"]
        self.constants: list[int] = []
        self._values: dict[Any, str] = {}
        self._failures = "0"
        first_item = self._load(self._emit(f"add i64 %owner, {tuple.__basicsize__}"))
        self._table = self._load(self._emit(f"add i64 {first_item}, {_ARRAY_DATA_OFFSET}"))
        self._label = "%start"

    def read_parameters(self, parameters: Sequence[Integer | Real]) -> None:
        for index, parameter in enumerate(parameters):
            argument = self._load(self._emit(f"add i64 %arguments, {8 * index}"))
            if isinstance(parameter, Memory):
                value = self._load(self._emit(f"add i64 {argument}, {_ARRAY_DATA_OFFSET}"))
            elif isinstance(parameter, Real):
                value = self.call_python("PyFloat_AsDouble", f"i64 {argument}", returns="double")
            else:
                value = self.call_python("PyLong_AsLongLong", f"i64 {argument}")
            self._values[parameter] = value

    def step(self, step: Step) -> None:
        if isinstance(step, Clock):
            self._values[step] = self._read_clock()
            return
        address, types = jit.native_function(step.kernel)
        arguments = ["i64* %result", "i64* %error"]
        for argument, declared in zip(step.arguments, types, strict=True):
            arguments += self._flatten(argument, declared)
        self.lines.append("store i64 0, i64* %result")
        status = self.call_if(
            self.value(step.when),
            lambda: self._emit(f"zext i32 {self._call(address, arguments, 'i32')} to i64"),
        )
        self._failures = self._emit(f"or i64 {self._failures}, {status}")
        self._values[step] = self._emit("load i64, i64* %result")

    def return_results(self, results: Sequence[Size | Real]) -> None:
        """Return the results, or raise `IndexError`, which only a bounds check can cause."""
        has_failed = self._emit(f"icmp ne i64 {self._failures}, 0")
        self.lines += [f"br i1 {has_failed}, label %fail, label %succeed", "fail:"]
        self.call_python("PyErr_SetNone", f"i64 {self._constant(id(IndexError))}")
        self.lines += ["ret i64 0", "succeed:"]
        result_tuple = self.call_python("PyTuple_New", f"i64 {len(results)}")
        for index, result in enumerate(results):
            if isinstance(result, Real):
                item = self.call_python("PyFloat_FromDouble", f"double {self._values[result]}")
            else:
                item = self.call_python("PyLong_FromLongLong", f"i64 {self.value(result)}")
            self.call_python("PyTuple_SetItem", *(f"i64 {v}" for v in (result_tuple, index, item)))
        self.lines.append(f"ret i64 {result_tuple}")

    def value(self, size: Size) -> str:
        """Return the register that holds an integer."""
        if size not in self._values:
            if not isinstance(size, Integer):
                value = self._constant(size)
            else:
                left, right = map(self.value, size.operands)
                value = self._emit(f"{size.instruction} i64 {left}, {right}")
                if size.instruction.startswith("icmp"):
                    value = self._emit(f"zext i1 {value} to i64")
            self._values[size] = value
        return self._values[size]

    def call_if(self, flag: str, write_call: Callable[[], str]) -> str:
        """Write a call that is skipped if `flag` is 0. Returns its result, or else 0."""
        before, is_set = self._label, self._emit(f"icmp ne i64 {flag}, 0")
        then, after = (f"{name}{len(self.lines)}" for name in ("then", "after"))
        self.lines += [f"br i1 {is_set}, label %{then}, label %{after}", f"{then}:"]
        result = write_call()
        self.lines += [f"br label %{after}", f"{after}:"]
        self._label = f"%{after}"
        return self._emit(f"phi i64 [0, {before}], [{result}, %{then}]")

    def call_python(self, name: str, *arguments: str, returns: str = "i64") -> str:
        """Write a call of a function of Python's C API."""
        address = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value
        return self._call(cast(int, address), arguments, returns)

    def _read_clock(self) -> str:
        if sys.version_info >= (3, 13):
            self.call_python("PyTime_PerfCounterRaw", "i64* %result")
            nanoseconds = self._emit("load i64, i64* %result")
        else:
            nanoseconds = self.call_python("_PyTime_GetPerfCounter")
        return self._emit(f"fdiv double {self._emit(f'sitofp i64 {nanoseconds} to double')}, 1.0e9")

    def _flatten(self, argument: Any, declared: Any) -> list[str]:
        """Return the machine-level arguments for one argument of a kernel."""
        if isinstance(argument, Real):
            return [f"double {self._values[argument]}"]
        if declared == numba.float64:
            bits = self._constant(np.float64(argument).view(np.int64))
            return [f"double {self._emit(f'bitcast i64 {bits} to double')}"]
        if declared == numba.boolean:
            return [f"i8 {self._emit(f'trunc i64 {self.value(argument)} to i8')}"]
        if declared == numba.int64:
            return [f"i64 {self.value(argument)}"]
        dtype, shape = np.dtype(argument.dtype), argument.shape
        is_contiguous = isinstance(argument, View) or argument.flags.c_contiguous
        if not is_contiguous or (jit.array_type(dtype, len(shape)) != declared):
            raise TypeError(f"a kernel takes {declared}, and is given {dtype}{list(shape)}")
        is_view = isinstance(argument, View)
        operand = self.value if is_view else self._constant
        strides = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
        address = argument.address if is_view else argument.ctypes.data
        fields = math.prod(shape), dtype.itemsize, address, *shape, *strides
        return ["i64 0", "i64 0", *(f"i64 {operand(field)}" for field in fields)]

    def _call(self, address: int, arguments: Sequence[str], returns: str) -> str:
        signature = f"{returns} ({', '.join(argument.split()[0] for argument in arguments)})"
        function = self._emit(f"inttoptr i64 {self._constant(address)} to {signature}*")
        return self._emit(f"call {signature} {function}({', '.join(arguments)})")

    def _constant(self, number: Any) -> str:
        self.constants.append(number)
        return self._load(self._emit(f"add i64 {self._table}, {8 * len(self.constants) - 8}"))

    def _load(self, address: str) -> str:
        return self._emit(f"load i64, i64* {self._emit(f'inttoptr i64 {address} to i64*')}")

    def _emit(self, instruction: str) -> str:
        self.lines.append(f"%v{len(self.lines)} = {instruction}")
        return f"%v{len(self.lines) - 1}"
