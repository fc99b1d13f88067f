"""A program's listing: its steps over registers, before they are laid out for a CPU or a GPU."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shared_core.models.compiled import arithmetic_kernels as kernels
from shared_core.models.compiled.layers import Layer
from shared_core.models.compiled.trees.ensemble import Ensemble
from shared_core.native.arrays import Floats, Ints, Records


class Instructions(NamedTuple):
    """A step of arithmetic, with its constant pool."""

    code: Records
    numbers: Floats


class Trees(NamedTuple):
    """Reads the registers `inputs`, and adds the trees' sums to those from `first_output` on."""

    ensemble: Ensemble
    inputs: Ints
    first_output: int


class Dense(NamedTuple):
    """Reads the registers `inputs` (None for the whole input), and writes from `first_output`."""

    layers: Sequence[Layer]
    inputs: Ints | None
    first_output: int


Step = Instructions | Trees | Dense


class Listing(NamedTuple):
    """A graph with one input of `width` columns, which are the first of its `registers`."""

    width: int
    is_fp32: bool
    """Whether the input is rounded to FP32 first."""
    loads_inputs: bool
    """Whether any step reads an input from its register."""
    registers: int
    steps: Sequence[Step]
    outputs: Ints
    """The register of each column of the output."""
    thresholds: dict[int, Floats]
    """The split thresholds of each input column that the trees read directly."""


class ListingBuilder:
    """Builds a listing. Each distinct calculation gets a register, after those of the input."""

    def __init__(self, inputs: int) -> None:
        self.registers = self.inputs = inputs
        self.weight_bytes = self.slow_functions = 0
        self._loads_inputs = False
        self._thresholds: dict[int, Floats] = {}
        self._steps: list[Step] = []
        self._register_of: dict[tuple[Any, ...], int] = {}
        self._code: list[tuple[int, ...]] = []
        self._numbers: list[Floats] = []
        self._constant_count = 0

    def apply(self, op: int, *operands: int) -> int:
        """Return the register that holds the result of `op` on the registers `operands`."""
        self._will_read(operands)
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
        self._will_read(indices)
        start = self._add_constants(table)
        return [self._emit(kernels.LOOK_UP, index, start, len(table)) for index in indices]

    def find(self, words: Sequence[int], keys: Ints, values: Floats) -> list[int]:
        """Return, for each of the registers `words`, one that holds that key's value, or NaN."""
        self._will_read(words)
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
        self._will_read([] if takes_whole_input else inputs)
        self._add_step(Dense(layers, None if takes_whole_input else inputs, first_output))
        return np.arange(first_output, self.registers)

    def trees(self, ensemble: Ensemble, inputs: Ints) -> Ints:
        """Add an ensemble that reads the registers `inputs`, and return those of its sums."""
        self._will_read(inputs)
        sums = [self._emit(kernels.CONSTANT, self._add_constants([base])) for base in ensemble.base]
        self._add_step(Trees(ensemble, inputs, sums[0]))
        splits = np.flatnonzero(~ensemble.is_leaf)
        splits = splits[np.argsort(inputs[ensemble.feature[splits]], kind="stable")]
        columns, starts = np.unique(inputs[ensemble.feature[splits]], return_index=True)
        by_column = zip(
            columns.tolist(), np.split(ensemble.threshold[splits], starts[1:]), strict=False
        )
        self._thresholds |= {
            column: thresholds for column, thresholds in by_column if column < self.inputs
        }
        return np.array(sums, np.int64)

    def finish(self, is_fp32: bool, outputs: Ints) -> Listing:
        """Return the listing whose output is the registers `outputs`."""
        self._will_read(outputs)
        return Listing(
            self.inputs,
            is_fp32,
            self._loads_inputs,
            self.registers,
            self._steps_so_far(),
            outputs,
            self._thresholds,
        )

    def _will_read(self, registers: Iterable[int]) -> None:
        self._loads_inputs |= any(register < self.inputs for register in registers)

    def _steps_so_far(self) -> list[Step]:
        if not self._code:
            return self._steps
        code, numbers = np.array(self._code, kernels.INSTRUCTION), np.hstack([[], *self._numbers])
        return [*self._steps, Instructions(code, numbers)]

    def _add_step(self, step: Step) -> None:
        self._steps = [*self._steps_so_far(), step]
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
