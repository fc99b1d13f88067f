"""`GpuProgram`: a listing whose tables stay on a GPU, and the buffers that each caller needs."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shared_core.models.compiled.gpu import kernels
from shared_core.models.compiled.gpu.kernels import BLOCK_ROWS
from shared_core.models.compiled.listing import Dense, Instructions, Listing, Trees
from shared_core.models.compiled.trees import walk
from shared_core.models.compiled.trees.binned import BinnedTrees
from shared_core.models.compiled.trees.bins import Binning
from shared_core.native.arrays import Scores
from shared_core.native.calls import round_up
from shared_core.native.cuda import Kernel, cuda
from shared_core.native.cuda_graph import KernelGraph, Launch

MAX_ROWS = 65_536
MAX_BUFFER_BYTES = 256 << 20
"""On the device, for each caller. A very wide model therefore takes fewer rows in a call."""
BLOCKS_TO_FILL_A_GPU = 4096


class Buffer:
    """Stands for an array of `[length, rows]` on the device, of which each caller has its own."""

    def __init__(self, dtype: type[np.generic], length: int) -> None:
        self.dtype, self.length = np.dtype(dtype), length


class KernelCall(NamedTuple):
    """One kernel call. Its arguments are numbers, tables on the device and `Buffer`s."""

    kernel: Kernel
    arguments: tuple[Any, ...]
    parts: int = 1
    """Into how many parts a row's work can be split."""
    shared_bytes: int = 0


class GpuProgram:
    """A listing with trees, laid out for one CUDA device."""

    def __init__(self, listing: Listing, device: int) -> None:
        self.device, self.width, self.is_fp32 = device, listing.width, listing.is_fp32
        self.registers = Buffer(np.float64, listing.registers)
        self.buffers = [self.registers]
        self.calls: list[KernelCall] = []
        with cuda.gpus[device]:
            self.outputs = cuda.to_device(listing.outputs)
            for step in listing.steps:
                if isinstance(step, Instructions):
                    self._add(kernels.calculate, *step, self.registers)
                elif isinstance(step, Trees):
                    self._add_trees(step)
                else:
                    self._add_dense(step)
            cuda.synchronize()  # callers' streams may not wait for these uploads
        row_bytes = 8 * self.width + sum(b.length * b.dtype.itemsize for b in self.buffers)
        rows_that_fit = max(MAX_BUFFER_BYTES // row_bytes, 1)
        self.max_rows = min(1 << (rows_that_fit.bit_length() - 1), MAX_ROWS)
        """The most rows for one call, which is a power of two."""

    def _add(self, kernel: Kernel, *arguments: Any, parts: int = 1, shared_bytes: int = 0) -> None:
        on_device = tuple(
            cuda.to_device(np.ascontiguousarray(value)) if isinstance(value, np.ndarray) else value
            for value in arguments
        )
        self.calls.append(KernelCall(kernel, on_device, parts, shared_bytes))

    def _add_trees(self, step: Trees) -> None:
        binning = Binning(step.ensemble, step.inputs)
        trees = BinnedTrees(step.ensemble, binning)
        bins, sums = Buffer(np.uint8, max(binning.columns, 1)), Buffer(np.int64, len(trees.step))
        self.buffers += [bins, sums]
        walk_kernel, shared_bytes = kernels.walk, 0
        if bins.length <= kernels.MAX_SHARED_COLUMNS:
            trees.tests["column"] = kernels.shared_offsets(trees.tests["column"])
            walk_kernel = kernels.walk_in_shared_memory
            shared_bytes = round_up(bins.length, kernels.BANK_BYTES) * BLOCK_ROWS
        groups, slots, values = walk.tables(trees)
        if len(groups):  # or every tree is a single leaf
            searches = binning.searches, binning.keys
            self._add(
                kernels.bin_by_column, *searches, bins, self.registers, parts=len(searches[0])
            )
            tables = groups, slots, values
            self._add(
                walk_kernel, *tables, bins, sums, parts=len(groups), shared_bytes=shared_bytes
            )
        scaling = trees.offset, trees.step, step.first_output
        self._add(kernels.add_sums, *scaling, sums, self.registers)

    def _add_dense(self, step: Dense) -> None:
        """Add a launch for each layer. Beside trees, a listing's layers are all FP64."""
        inputs = np.arange(self.width) if step.inputs is None else step.inputs
        for number, layer in enumerate(step.layers, 1):
            width, first = layer.weights.shape[1], step.first_output
            if number < len(step.layers):  # a hidden layer gets new registers
                first = self.registers.length
                self.registers.length += width
            bias = np.zeros(width) + (0 if layer.bias is None else layer.bias)
            tables = inputs, layer.weights.T, bias, layer.rectifies, first
            self._add(kernels.dense, *tables, self.registers, parts=width)
            inputs = first + np.arange(width)


class Workspace:
    """A stream and buffers for one call at a time, which grow to the largest batch so far."""

    def __init__(self, program: GpuProgram) -> None:
        self._program, self._capacity = program, 0
        self._stream: Any = None
        self.input: NDArray[Any] = np.zeros((0, program.width))
        """Pinned memory, to which the caller writes the program's input."""

    def has_room(self, rows: int) -> bool:
        return self._capacity >= rows

    def reserve(self, rows: int) -> None:
        """Replace the buffers with ones that have room for `rows`."""
        with cuda.gpus[self._program.device]:
            self._allocate(1 << (rows - 1).bit_length())

    def run(self, rows: int) -> Scores:
        """Run the program on the first `rows` of `input`."""
        grid_rows = _grid_rows(rows)
        if grid_rows not in self._graphs:
            with cuda.gpus[self._program.device]:
                self._graphs[grid_rows] = self._plan(grid_rows)
        capacity, self._capacity = self._capacity, 0  # a call that fails may leave sums behind
        self._graphs[grid_rows].run()
        self._capacity = capacity
        return np.array(self._output[:rows])

    def _allocate(self, rows: int) -> None:
        program, self._capacity = self._program, 0
        self._stream = stream = self._stream or cuda.stream()
        self._graphs: dict[int, KernelGraph] = {}
        dtype = np.float32 if program.is_fp32 else np.float64
        self.input = cuda.pinned_array((rows, program.width), dtype)
        self._output = cuda.pinned_array((rows, len(program.outputs)), np.float32)
        self.input[:] = 0
        self._buffers = {
            buffer: cuda.to_device(np.zeros((buffer.length, rows), buffer.dtype), stream)
            for buffer in program.buffers
        }
        self._capacity = rows

    def _plan(self, rows: int) -> KernelGraph:
        """Lay out the kernels for `rows` rows. The first and last use pinned memory directly."""
        program, registers = self._program, self._program.registers
        load_inputs = kernels.load_inputs32 if program.is_fp32 else kernels.load_inputs64
        calls = [
            KernelCall(load_inputs, (self.input, registers), parts=program.width),
            *program.calls,
            KernelCall(kernels.store_outputs, (program.outputs, self._output, registers)),
        ]
        return KernelGraph([self._bind(call, rows) for call in calls], self._stream)

    def _bind(self, call: KernelCall, rows: int) -> Launch:
        threads = min(rows, BLOCK_ROWS)
        blocks = rows // threads
        grid = blocks, min(call.parts, max(BLOCKS_TO_FILL_A_GPU // blocks, 1))
        arguments = tuple(self._buffers[a] if isinstance(a, Buffer) else a for a in call.arguments)
        return Launch(call.kernel, arguments, grid, threads, call.shared_bytes)


def _grid_rows(rows: int) -> int:
    """Round up to one of a few sizes, each of which is planned once. The extra rows are ignored."""
    power_of_two = 1 << (rows - 1).bit_length()
    return min(power_of_two, int(round_up(rows, max(power_of_two // 16, BLOCK_ROWS))))
