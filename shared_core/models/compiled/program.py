"""Steps over registers: writing them, and running them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shared_core.models.compiled import arithmetic_kernels as kernels
from shared_core.models.compiled.ensemble import Ensemble
from shared_core.models.compiled.forest import Forest
from shared_core.native.arrays import Floats, Ints, Matrix, Scores

ROWS_AT_ONCE = 256
"""So that the registers stay in the processor's cache."""

Step = Callable[[Matrix], None]
Ready = tuple[Matrix, list[Callable[[], None]]]
"""Registers, and the steps bound to them."""


class ProgramBuilder:
    """Gives each distinct calculation a register of its own, after those of the input."""

    def __init__(self, inputs: int) -> None:
        self.registers = self._inputs = inputs
        self.thresholds: dict[int, Floats] = {}
        """For each column of the input that trees split as it is: where they do."""
        self._steps: list[Step] = []
        self._known: dict[tuple[Any, ...], int] = {}
        self._code: list[tuple[int, ...]] = []
        self._numbers: list[Floats] = []
        self._pooled = 0

    def apply(self, op: int, *operands: int) -> int:
        if (op, *operands) not in self._known:
            self._known[op, *operands] = self._write(op, *operands)
        return self._known[op, *operands]

    def constant(self, bits: int) -> int:
        """A float is given by its bits, as a hash's integers are."""
        if (bits,) not in self._known:
            number = np.array([bits], np.int64).view(np.float64)
            self._known[bits,] = self._write(kernels.CONSTANT, self._pool(number))
        return self._known[bits,]

    def look_up(self, indices: Sequence[int], table: Floats) -> list[int]:
        start = self._pool(table)
        return [self._write(kernels.LOOK_UP, index, start, len(table)) for index in indices]

    def find(self, words: Sequence[int], keys: Ints, values: Floats) -> list[int]:
        """For each of the registers `words`, the value of that key, or NaN."""
        pairs = 2 << len(keys).bit_length()
        kernels.fill_table(keys.view(np.uint64), values, table := np.full(2 * pairs, np.nan))
        start = self._pool(table)
        return [self._write(kernels.FIND, word, start, pairs) for word in words]

    def dot(self, inputs: Sequence[int], weights: Matrix) -> list[int]:
        start = self._pool(inputs)
        return [self._write(kernels.DOT, start, self._pool(w), len(inputs)) for w in weights.T]

    def trees(self, ensemble: Ensemble, inputs: Ints) -> Ints:
        """The registers that get its sums."""
        sums = [self._write(kernels.CONSTANT, self._pool([base])) for base in ensemble.base]
        self._steps = [*self.steps(), Forest(ensemble, inputs, sums[0])]
        self._code, self._numbers, self._pooled = [], [], 0
        splits = np.flatnonzero(~ensemble.is_leaf)
        splits = splits[np.argsort(inputs[ensemble.feature[splits]], kind="stable")]
        columns, starts = np.unique(inputs[ensemble.feature[splits]], return_index=True)
        each = zip(columns.tolist(), np.split(ensemble.threshold[splits], starts[1:]), strict=False)
        self.thresholds |= {column: own for column, own in each if column < self._inputs}
        return np.array(sums, np.int64)

    def steps(self) -> list[Step]:
        if not self._code:
            return self._steps
        code, numbers = np.array(self._code, kernels.INSTRUCTION), np.hstack([[], *self._numbers])
        return [*self._steps, partial(kernels.calculate, code, numbers)]

    def _pool(self, numbers: Sequence[float] | Floats) -> int:
        self._numbers.append(np.asarray(numbers, np.float64))
        self._pooled += len(numbers)
        return self._pooled - len(numbers)

    def _write(self, op: int, a: int, b: int = 0, c: int = 0) -> int:
        self._code.append((op, self.registers, a, b, c))
        self.registers += 1
        return self.registers - 1


class TreeProgram:
    """From the input of a graph, `[rows, width]` and C-contiguous, to its output."""

    def __init__(self, writer: ProgramBuilder, dtype: np.dtype[Any], outputs: Ints) -> None:
        self.thresholds = writer.thresholds
        self._registers, self._steps, self._outputs = writer.registers, writer.steps(), outputs
        self._load: Any = kernels.load32 if dtype == np.float32 else kernels.load64
        self._spares: list[Ready] = []
        """Those that no call is using. For one row, allocating costs as much as the trees."""

    def __call__(self, matrix: NDArray[Any]) -> Scores:
        if (rows := len(matrix)) > ROWS_AT_ONCE:
            starts = range(0, rows, ROWS_AT_ONCE)
            return np.concatenate([self(matrix[at : at + ROWS_AT_ONCE]) for at in starts])
        scores = np.empty((rows, len(self._outputs)), np.float32)
        if rows == 1:
            try:
                registers, calls = spare = self._spares.pop()
            except IndexError:
                registers, calls = spare = self._for_one_row()
            self._load(matrix, registers)
            for call in calls:
                call()
            kernels.unload(self._outputs, registers, scores)
            self._spares.append(spare)
            return scores
        registers = np.empty((self._registers, rows))
        self._load(matrix, registers)
        for step in self._steps:
            step(registers)
        kernels.unload(self._outputs, registers, scores)
        return scores

    def _for_one_row(self) -> Ready:
        registers = np.empty((self._registers, 1))
        calls: list[Callable[[], None]] = []
        for step in self._steps:
            calls += (
                step.calls_for(registers)
                if isinstance(step, Forest)
                else [partial(step, registers)]
            )
        return registers, calls
