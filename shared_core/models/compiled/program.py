"""Building programs, which are lists of steps over registers."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from shared_core.models.compiled import arithmetic_kernels as kernels
from shared_core.models.compiled.layers import Layer
from shared_core.models.compiled.network import Network
from shared_core.models.compiled.register_kernels import load_inputs, store_outputs
from shared_core.models.compiled.trees.ensemble import Ensemble
from shared_core.models.compiled.trees.forest import Forest
from shared_core.native.arrays import Floats, Ints, Records
from shared_core.native.calls import MAX_ROWS, Call, Scratch, View
from shared_core.stages.encode.encoder import Placement

MAX_REGISTER_BYTES = 8 << 20
"""Each thread keeps its registers, so a very wide model takes fewer rows in a call."""


class Step(Protocol):
    """Reads the program's input or some registers, and writes other registers."""

    def calls(self, scratch: Scratch, source: Placement, registers: View) -> list[Call]:
        """Describe the step. `registers` is `[registers, rows]`."""


class Arithmetic(NamedTuple):
    """A step of instructions, with their constant pool."""

    code: Records
    numbers: Floats

    def calls(self, scratch: Scratch, source: Placement, registers: View) -> list[Call]:
        return [Call(kernels.calculate, *self, registers)]


class ProgramBuilder:
    """Builds a program. Each distinct calculation gets a register, after those of the input."""

    def __init__(self, inputs: int) -> None:
        self.registers = self.inputs = inputs
        self.weight_bytes = self.slow_functions = 0
        self.loads_inputs = False
        """Whether any step reads an input from its register."""
        self.thresholds: dict[int, Floats] = {}
        """The split thresholds of each input column that the trees read directly."""
        self._steps: list[Step] = []
        self._register_of: dict[tuple[Any, ...], int] = {}
        self._code: list[tuple[int, ...]] = []
        self._numbers: list[Floats] = []
        self._constant_count = 0

    def apply(self, op: int, *operands: int) -> int:
        """Return the register that holds the result of `op` on the registers `operands`."""
        self.will_read(operands)
        if (op, *operands) not in self._register_of:
            self._register_of[op, *operands] = self._emit(op, *operands)
        return self._register_of[op, *operands]

    def constant(self, bits: int) -> int:
        """Return a register that holds a constant, given as the bits of a float or an integer."""
        if (bits,) not in self._register_of:
            number = np.array([bits], np.int64).view(np.float64)
            self._register_of[bits,] = self._emit(kernels.CONSTANT, self._add_constants(number))
        return self._register_of[bits,]

    def look_up(self, indices: Sequence[int], table: Floats) -> list[int]:
        """Return, for each of the registers `indices`, one that holds that element of `table`."""
        self.will_read(indices)
        start = self._add_constants(table)
        return [self._emit(kernels.LOOK_UP, index, start, len(table)) for index in indices]

    def find(self, words: Sequence[int], keys: Ints, values: Floats) -> list[int]:
        """Return, for each of the registers `words`, one that holds that key's value, or NaN."""
        self.will_read(words)
        pairs = 2 << len(keys).bit_length()
        kernels.fill_table(keys.view(np.uint64), values, table := np.full(2 * pairs, np.nan))
        start = self._add_constants(table)
        return [self._emit(kernels.FIND, word, start, pairs) for word in words]

    def network(self, layers: Sequence[Layer], inputs: Ints) -> Ints:
        """Add dense layers that read the registers `inputs`, and return those of their outputs."""
        first_output = self.registers
        self.registers += layers[-1].weights.shape[1]
        self.weight_bytes += sum(layer.padded_bytes for layer in layers)
        takes_whole_input = np.array_equal(inputs, range(self.inputs))
        self.will_read([] if takes_whole_input else inputs)
        self._add_step(Network(layers, None if takes_whole_input else inputs, first_output))
        return np.arange(first_output, self.registers)

    def trees(self, ensemble: Ensemble, inputs: Ints) -> Ints:
        """Add an ensemble that reads the registers `inputs`, and return those of its sums."""
        self.will_read(inputs)
        sums = [self._emit(kernels.CONSTANT, self._add_constants([base])) for base in ensemble.base]
        self._add_step(Forest(ensemble, inputs, sums[0]))
        splits = np.flatnonzero(~ensemble.is_leaf)
        splits = splits[np.argsort(inputs[ensemble.feature[splits]], kind="stable")]
        columns, starts = np.unique(inputs[ensemble.feature[splits]], return_index=True)
        by_column = zip(
            columns.tolist(), np.split(ensemble.threshold[splits], starts[1:]), strict=False
        )
        self.thresholds |= {
            column: thresholds for column, thresholds in by_column if column < self.inputs
        }
        return np.array(sums, np.int64)

    def will_read(self, registers: Iterable[int]) -> None:
        """Note that a step reads these registers."""
        self.loads_inputs |= any(register < self.inputs for register in registers)

    def steps(self) -> list[Step]:
        """Return the program so far."""
        if not self._code:
            return self._steps
        code, numbers = np.array(self._code, kernels.INSTRUCTION), np.hstack([[], *self._numbers])
        return [*self._steps, Arithmetic(code, numbers)]

    def _add_step(self, step: Step) -> None:
        self._steps = [*self.steps(), step]
        self._code, self._numbers, self._constant_count = [], [], 0

    def _add_constants(self, numbers: Sequence[float] | Floats) -> int:
        self._numbers.append(np.asarray(numbers, np.float64))
        self._constant_count += len(numbers)
        return self._constant_count - len(numbers)

    def _emit(self, op: int, a: int, b: int = 0, c: int = 0) -> int:
        self._code.append((op, self.registers, a, b, c))
        self.registers += 1
        self.slow_functions += op in kernels.SLOW_FUNCTIONS
        return self.registers - 1


class Program:
    """A compiled graph with one input of `width` columns, and one output of `outputs` columns."""

    def __init__(self, builder: ProgramBuilder, is_fp32: bool, outputs: Ints) -> None:
        self.width, self.outputs, self.thresholds = builder.inputs, len(outputs), builder.thresholds
        builder.will_read(outputs)
        self.steps = builder.steps()
        self._loading = builder.inputs if builder.loads_inputs else 0, is_fp32
        self._registers, self._outputs = builder.registers, outputs
        self.max_rows = min(max(MAX_REGISTER_BYTES // (8 * self._registers), 1), MAX_ROWS)
        """The most rows for one call."""

    def calls(self, scratch: Scratch, source: Placement, out: View) -> list[Call]:
        """Describe running the program on an FP64 input. `out` is `[rows, outputs]` and FP32."""
        registers = scratch.array(np.float64, self._registers, *source.rows.shape)
        return [
            Call(load_inputs, *self._loading, *source, registers),
            *(call for step in self.steps for call in step.calls(scratch, source, registers)),
            Call(store_outputs, self._outputs, registers, out),
        ]
