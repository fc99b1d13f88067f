"""Building and running programs, which are lists of steps over registers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shared_core.models.compiled import arithmetic_kernels as kernels
from shared_core.models.compiled.ensemble import Ensemble
from shared_core.models.compiled.forest import MIN_SWEEP_ROWS, Forest
from shared_core.native.arrays import Floats, Ints, Matrix, Scores

ROWS_AT_ONCE = 256
"""Larger inputs are split, so that the registers stay in the processor's cache."""

Step = Callable[[Matrix], None]
Workspace = tuple[Matrix, list[Callable[[], None]]]
"""Preallocated registers, and the steps bound to them."""


class ProgramBuilder:
    """Builds a program. Each distinct calculation gets a register, after those of the input."""

    def __init__(self, inputs: int) -> None:
        self.registers = self._inputs = inputs
        self.thresholds: dict[int, Floats] = {}
        """The split thresholds of each input column that the trees read directly."""
        self._steps: list[Step] = []
        self._register_of: dict[tuple[Any, ...], int] = {}
        self._code: list[tuple[int, ...]] = []
        self._numbers: list[Floats] = []
        self._constant_count = 0

    def apply(self, op: int, *operands: int) -> int:
        """Return the register that holds the result of `op` on the registers `operands`."""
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
        start = self._add_constants(table)
        return [self._emit(kernels.LOOK_UP, index, start, len(table)) for index in indices]

    def find(self, words: Sequence[int], keys: Ints, values: Floats) -> list[int]:
        """Return, for each of the registers `words`, one that holds that key's value, or NaN."""
        pairs = 2 << len(keys).bit_length()
        kernels.fill_table(keys.view(np.uint64), values, table := np.full(2 * pairs, np.nan))
        start = self._add_constants(table)
        return [self._emit(kernels.FIND, word, start, pairs) for word in words]

    def dot(self, inputs: Sequence[int], weights: Matrix) -> list[int]:
        """Return the registers that hold the product of the registers `inputs` and `weights`."""
        start = self._add_constants(inputs)
        return [
            self._emit(kernels.DOT, start, self._add_constants(w), len(inputs)) for w in weights.T
        ]

    def trees(self, ensemble: Ensemble, inputs: Ints) -> Ints:
        """Add an ensemble that reads the registers `inputs`, and return those of its sums."""
        sums = [self._emit(kernels.CONSTANT, self._add_constants([base])) for base in ensemble.base]
        self._steps = [*self.steps(), Forest(ensemble, inputs, sums[0])]
        self._code, self._numbers, self._constant_count = [], [], 0
        splits = np.flatnonzero(~ensemble.is_leaf)
        splits = splits[np.argsort(inputs[ensemble.feature[splits]], kind="stable")]
        columns, starts = np.unique(inputs[ensemble.feature[splits]], return_index=True)
        by_column = zip(
            columns.tolist(), np.split(ensemble.threshold[splits], starts[1:]), strict=False
        )
        self.thresholds |= {
            column: thresholds for column, thresholds in by_column if column < self._inputs
        }
        return np.array(sums, np.int64)

    def steps(self) -> list[Step]:
        """Return the program so far."""
        if not self._code:
            return self._steps
        code, numbers = np.array(self._code, kernels.INSTRUCTION), np.hstack([[], *self._numbers])
        return [*self._steps, partial(kernels.calculate, code, numbers)]

    def _add_constants(self, numbers: Sequence[float] | Floats) -> int:
        self._numbers.append(np.asarray(numbers, np.float64))
        self._constant_count += len(numbers)
        return self._constant_count - len(numbers)

    def _emit(self, op: int, a: int, b: int = 0, c: int = 0) -> int:
        self._code.append((op, self.registers, a, b, c))
        self.registers += 1
        return self.registers - 1


class TreeProgram:
    """A compiled graph: maps its input, `[rows, width]` and C-contiguous, to its output."""

    def __init__(self, builder: ProgramBuilder, dtype: np.dtype[Any], outputs: Ints) -> None:
        self.thresholds = builder.thresholds
        self._registers, self._steps, self._outputs = builder.registers, builder.steps(), outputs
        self._load: Any = kernels.load32 if dtype == np.float32 else kernels.load64
        self._workspace_pools: list[list[Workspace]] = [[] for _ in range(MIN_SWEEP_ROWS)]
        """Idle workspaces, by row count. For a few rows, allocating costs as much as the trees."""

    def __call__(self, matrix: NDArray[Any]) -> Scores:
        if (rows := len(matrix)) > ROWS_AT_ONCE:
            starts = range(0, rows, ROWS_AT_ONCE)
            return np.concatenate([self(matrix[start : start + ROWS_AT_ONCE]) for start in starts])
        scores = np.empty((rows, len(self._outputs)), np.float32)
        if rows < MIN_SWEEP_ROWS:
            pool = self._workspace_pools[rows]
            try:
                registers, calls = workspace = pool.pop()
            except IndexError:
                registers, calls = workspace = self._new_workspace(rows)
            self._load(matrix, registers)
            for call in calls:
                call()
            kernels.unload(self._outputs, registers, scores)
            pool.append(workspace)
            return scores
        registers = np.empty((self._registers, rows))
        self._load(matrix, registers)
        for step in self._steps:
            step(registers)
        kernels.unload(self._outputs, registers, scores)
        return scores

    def _new_workspace(self, rows: int) -> Workspace:
        registers = np.empty((self._registers, rows))
        calls: list[Callable[[], None]] = []
        for step in self._steps:
            calls += (
                step.calls_for(registers)
                if isinstance(step, Forest)
                else [partial(step, registers)]
            )
        return registers, calls
