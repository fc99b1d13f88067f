"""A CUDA driver for a machine with no GPU. As a pytest plugin, it replaces the real driver.

Numba's simulator runs neither its compiler nor its host code. With this driver both run as they do
on hardware: kernels are compiled to machine code for an H100, and launched through the driver's
API. Each launch then runs the kernel's LLVM IR on the CPU, one thread after another.

Queued work runs only when its stream is synchronised, new memory holds garbage, and memory and
streams belong to one device. Tests inject errors through `driver.faults`.
"""

# ruff: noqa: N802, RUF012

import ctypes
import itertools
import os
import re
import subprocess
import tempfile
import threading
from collections import Counter
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache, partial
from pathlib import Path

import numpy as np
from llvmlite import binding

DEVICES = 2
OUT_OF_MEMORY, INVALID_CONTEXT, ILLEGAL_ADDRESS, NOT_SUPPORTED = 2, 201, 700, 801
ERROR_NAMES = {
    OUT_OF_MEMORY: b"CUDA_ERROR_OUT_OF_MEMORY",
    INVALID_CONTEXT: b"CUDA_ERROR_INVALID_CONTEXT",
    ILLEGAL_ADDRESS: b"CUDA_ERROR_ILLEGAL_ADDRESS",
    NOT_SUPPORTED: b"CUDA_ERROR_NOT_SUPPORTED",
}
GARBAGE, GUARD_BYTES, SHARED_BYTES = 0xA5, 4096, 48 * 1024
SHIM = """
void *(*resolve)(const char *);
int cuGetProcAddress_v2(const char *name, void **f, int v, long flags, int *status) {
    *f = resolve(name);
    if (status) *status = 0;
    return 0;
}
"""


def put(address, value, kind=c_void_p):
    kind.from_address(address).value = value


class KernelNode(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("parameters", c_void_p),
        ("extra", c_void_p),
        ("kernel", c_void_p),
    )


class Driver(threading.local):
    """The driver's functions, by their names without `cu`. Each takes up to six words."""

    faults = {}
    """By function name: an error code to return, or a function to call first."""
    calls = Counter()
    memory, pinned, queues, graphs, kernels = {}, {}, {}, {}, []
    launches = Counter()
    """By stream. A stream's handle is its device's context, modulo 16."""

    def __init__(self):
        self.contexts = []

    def call(self, name, *arguments):
        self.calls[name] += 1
        fault = self.faults.get(name) or self.faults.get("*")
        if "GetError" not in name and (code := fault() if callable(fault) else fault):
            return code
        if not (function := getattr(self, name.removeprefix("cu"), None)):
            print("the emulator has no", name)
            return NOT_SUPPORTED
        try:
            return function(*arguments[: function.__code__.co_argcount - 1]) or 0
        except Exception as error:  # ctypes would swallow it
            print(f"{name}: {error!r}")
            return INVALID_CONTEXT

    @property
    def context(self):
        return self.contexts[-1]

    def succeed(self):
        pass

    Init = StreamDestroy = LibraryUnload = DevicePrimaryCtxRelease = succeed

    def GetErrorName(self, code, out):
        put(out, ERROR_NAMES[c_int(code).value], c_char_p)

    GetErrorString = GetErrorName

    def DriverGetVersion(self, out):
        put(out, 13000, c_int)

    def DeviceGetCount(self, out):
        put(out, DEVICES, c_int)

    def DeviceGet(self, out, index):
        put(out, index, c_int)

    def DeviceGetAttribute(self, out, attribute):
        put(out, {75: 9, 76: 0}.get(c_int(attribute).value, 1), c_int)  # compute capability 9.0

    def DeviceGetName(self, out):
        ctypes.memmove(out, b"emulator\0", 9)

    def DeviceGetUuid(self, out):
        ctypes.memset(out, 1, 16)

    def DevicePrimaryCtxRetain(self, out, device):
        put(out, c_int(device).value + 1)

    def CtxGetCurrent(self, out):
        put(out, self.contexts[-1] if self.contexts else None)

    def CtxSetCurrent(self, context):
        self.contexts[-1:] = [context] if context else []

    def CtxPushCurrent(self, context):
        self.contexts.append(context)

    def CtxPopCurrent(self, out):
        put(out, self.contexts.pop())

    def CtxGetDevice(self, out):
        put(out, self.context - 1, c_int)

    def MemGetInfo(self, free, total):
        put(free, 1 << 36, c_size_t), put(total, 1 << 36, c_size_t)

    def MemAlloc(self, out, size):
        block = np.full(size + 2 * GUARD_BYTES, GARBAGE, np.uint8)
        self.memory[address := block.ctypes.data + GUARD_BYTES] = block, self.context
        put(out, address)

    def MemFree(self, address):
        self._free(self.memory.pop(address))

    def MemHostAlloc(self, out, size):
        block = np.full(size, GARBAGE, np.uint8)
        self.pinned[block.ctypes.data] = block
        put(out, block.ctypes.data)

    def MemFreeHost(self, address):
        self._free(self.pinned.pop(address))

    def _free(self, block):
        """A real driver waits for queued work first. Here, the work keeps the block alive."""
        for queue in filter(None, list(self.queues.values())):
            queue.append(partial(id, block))

    def StreamCreate(self, out):
        self.queues[stream := 16 * next(_numbers) + self.context] = []
        put(out, stream)

    def StreamGetCtx(self, stream, out):
        put(out, stream % 16)

    def StreamSynchronize(self, stream):
        while self.queues.get(stream):
            self.queues[stream].pop(0)()
        for block, _ in list(self.memory.values()):
            assert (block[:GUARD_BYTES] == GARBAGE).all(), "a write before an array"
            assert (block[-GUARD_BYTES:] == GARBAGE).all(), "a write past an array"

    CtxSynchronize = succeed

    def MemcpyHtoD(self, target, source, size):
        assert self.memory[target][1] == self.context
        ctypes.memmove(target, source, size)

    def MemcpyHtoDAsync(self, target, source, size, stream):
        assert self.memory[target][1] == self.context == stream % 16
        data = source if source in self.pinned else ctypes.string_at(source, size)
        self.queues[stream].append(partial(ctypes.memmove, target, data, size))

    def LibraryLoadData(self, out, code):
        assert ctypes.string_at(code, 4) == b"\x7fELF", "not machine code"
        put(out, next(_numbers))

    def LibraryGetKernel(self, out, _, name):
        self.kernels.append(ctypes.string_at(name).decode())
        put(out, len(self.kernels))

    def KernelGetAttribute(self, out):
        put(out, 1024, c_int)

    def GraphCreate(self, out):
        self.graphs[graph := 16 * next(_numbers)] = []
        put(out, graph)

    def GraphAddKernelNode(self, out, graph, dependencies, count, node):
        node, nodes = KernelNode.from_address(node), self.graphs[graph]
        previous = [c_void_p.from_address(dependencies).value] if count else []
        assert previous == [len(nodes)][: len(nodes)], "each kernel must wait for the one before"
        assert 0 < min(node.grid) <= node.grid[1] < 65536
        assert node.shared_bytes <= SHARED_BYTES
        run, sizes = _on_cpu(self.kernels[node.kernel - 1])
        pointers = (c_void_p * len(sizes)).from_address(node.parameters)
        values = [
            int.from_bytes(ctypes.string_at(pointer, size), "little")
            for pointer, size in zip(pointers, sizes, strict=True)
        ]
        addresses = [value for value in values if value >> 32 and value not in self.pinned]
        assert all(self.memory[address][1] == self.context for address in addresses)
        nodes.append(partial(run, values, *node.grid[:2], node.block[0], node.shared_bytes))
        put(out, len(nodes))

    def GraphInstantiateWithFlags(self, out, graph):
        self.graphs[executable := 16 * next(_numbers) + self.context] = self.graphs[graph]
        put(out, executable)

    def GraphDestroy(self, graph):
        del self.graphs[graph]

    GraphExecDestroy = GraphDestroy

    def GraphLaunch(self, executable, stream):
        assert executable % 16 == stream % 16
        self.launches[stream] += 1
        self.queues[stream] += self.graphs[executable]


_REGISTERS = [f"{name}.{axis}" for name in ("tid", "ctaid", "ntid", "nctaid") for axis in "xyz"]
_compile_lock = threading.Lock()


@cache
def _on_cpu(name):
    """Compile a kernel's IR for the CPU. Returns its launcher, and its parameters' sizes."""
    from shared_core.models.compiled.gpu import kernels

    (sources,) = (
        overload.library.llvm_strs
        for kernel in vars(kernels).values()
        if isinstance(kernel, kernels.kernel) and "compiled" in vars(kernel)
        for overload in kernel.compiled.overloads.values()
        if overload.entry_name == name
    )
    with _compile_lock:
        module, *others = (binding.parse_assembly(_retarget(source)) for source in sources)
        for other in others:
            module.link_in(other)
        types = [str(argument.type) for argument in module.get_function(name).arguments]
        module.link_in(binding.parse_assembly(_block_loop(name, types)))
        machine = binding.Target.from_default_triple().create_target_machine()
        engine = binding.create_mcjit_compiler(module, machine)
        engine.finalize_object()
    run_block = ctypes.PYFUNCTYPE(None, c_void_p)(engine.get_function_address("run_block"))
    registers = (c_int * len(_REGISTERS)).from_address(engine.get_global_value_address("registers"))

    def run(values, blocks_x, blocks_y, threads, shared_bytes, engine=engine):
        words = np.array(values, np.uint64)
        with _compile_lock:
            for y, x in np.ndindex(blocks_y, blocks_x):
                registers[:] = 0, 0, 0, x, y, 0, threads, 1, 1, blocks_x, blocks_y, 1
                _shared[:] = GARBAGE
                run_block(words.ctypes.data)
                assert (_shared[shared_bytes:] == GARBAGE).all(), "a write past shared memory"

    return run, [1 if kind in ("i1", "i8") else 8 for kind in types]


def _retarget(source):
    """Remove what is particular to NVIDIA's target. Its math functions become the C library's."""
    source = re.sub(
        r"^(target |!nvvm|!.*@|declare .*llvm\.nvvm|@\"?llvm\.used).*$", "", source, flags=re.M
    )
    source = re.sub(r" ?addrspace\(\d\)", "", source).replace("addrspacecast", "bitcast")
    source = re.sub(
        r'asm sideeffect "mov.u32 \$0, %dynamic_smem_size;", "=r"', "@smem_size", source
    )
    source = re.sub(r'"?llvm\.nvvm\.read\.ptx\.sreg\.([\w.]+)"?', r"read.\1", source)
    source = re.sub(
        r'^@"?_cudapy_smem\w*"? = .*$', "@shared = external global [0 x i8]", source, flags=re.M
    )
    source = re.sub(r'"?_cudapy_smem\w*"?', "shared", source)
    source = source.replace("__nv_isnand", "isnan").replace("__nv_", "")
    declared = [f"read.{register}" for register in _REGISTERS] + ["smem_size"]
    return source + "".join(f"\ndeclare i32 @{function}()" for function in declared)


def _block_loop(name, types):
    """Return IR for the special registers, and for a function that runs each thread of a block."""
    readers = "".join(
        f"define i32 @read.{register}() {{\n"
        f"%v = load volatile i32, ptr getelementptr (i32, ptr @registers, i64 {index})\n"
        "ret i32 %v }\n"
        for index, register in enumerate(_REGISTERS)
    )
    loads = "".join(
        f"%p{n} = getelementptr i64, ptr %words, i64 {n}\n%a{n} = load {kind}, ptr %p{n}\n"
        for n, kind in enumerate(types)
    )
    arguments = ", ".join(f"{kind} %a{n}" for n, kind in enumerate(types))
    return f"""
        @registers = global [{len(_REGISTERS)} x i32] zeroinitializer
        {readers}
        define i32 @smem_size() {{ ret i32 {SHARED_BYTES} }}
        declare void @"{name}"({", ".join(types)})
        define void @run_block(ptr %words) {{
            {loads}
            br label %thread
        thread:
            call void @"{name}"({arguments})
            %this = call i32 @read.tid.x()
            %next = add i32 %this, 1
            store volatile i32 %next, ptr @registers
            %threads = call i32 @read.ntid.x()
            %more = icmp slt i32 %next, %threads
            br i1 %more, label %thread, label %done
        done:
            ret void
        }}"""


@cache
def _entry_point(name):
    call = partial(driver.call, name.decode())
    return ctypes.CFUNCTYPE(c_int, *[c_size_t] * 6)(call)


@ctypes.CFUNCTYPE(c_void_p, c_char_p)
def _resolve(name):
    return ctypes.cast(_entry_point(name), c_void_p).value


def install():
    """Load this driver under the real one's name, before anything looks for that."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "libcuda.so.1")
        command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", library]
        subprocess.run(command, input=SHIM, text=True, check=True)
        shim = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    c_void_p.in_dll(shim, "resolve").value = ctypes.cast(_resolve, c_void_p).value
    binding.add_symbol("shared", _shared.ctypes.data)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(DEVICES)))


def pytest_configure():
    install()


_numbers = itertools.count(1)
_shared = np.empty(SHARED_BYTES + GUARD_BYTES, np.uint8)
driver = Driver()
