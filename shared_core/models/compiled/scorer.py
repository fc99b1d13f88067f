"""`CompiledScorer`: a program with the encoding before it and the probabilities after it."""

from collections.abc import Callable

import numpy as np

from shared_core.models import scorers
from shared_core.models.compiled.program import Program
from shared_core.models.outputs import ModelOutputs
from shared_core.native.arrays import Matrix, Rows, Scores
from shared_core.native.calls import Call, Integer, Memory, Scratch, ThreadScratch, View
from shared_core.native.linker import link
from shared_core.stages.batch import Batch
from shared_core.stages.encode.encoder import NumberEncoder, Placement
from shared_core.stages.ladder.base import NativeScorer, Scorer

Describe = Callable[[Scratch, View, View, View], list[Call]]
"""Describes the calls that score `matrix[rows]`, given `(scratch, matrix, rows, scores)`."""


def linked(describe: Describe, width: int, max_rows: int) -> Callable[[Matrix, Rows], Scores]:
    """Return a function that scores `matrix[rows]`, and gives `width` scores for each row."""
    matrix, rows, scores, scratch = Memory(), Memory(), Memory(), Scratch(max_rows)
    sizes = matrix_rows, columns, count = Integer(), Integer(), Integer()
    calls = describe(
        scratch,
        View(matrix, np.float64, (matrix_rows, columns)),
        View(rows, np.int64, (count,)),
        View(scores, np.float32, (count, width)),
    )
    run = link(calls, [scratch, matrix, rows, scores, *sizes], releases_gil=count >= 8)
    local = ThreadScratch(scratch)

    def score(matrix: Matrix, rows: Rows) -> Scores:
        if (count := len(rows)) > max_rows:
            parts = np.split(rows, range(max_rows, count, max_rows))
            return np.concatenate([score(matrix, part) for part in parts])
        scores = np.empty((count, width), np.float32)
        run(local.memory, matrix, rows, scores, *matrix.shape, count)
        return scores

    return score


def run_on_matrix(program: Program) -> Callable[[Matrix], Scores]:
    """Return a function from a program's whole input, as FP64, to its output."""
    score = linked(
        lambda s, matrix, rows, out: program.calls(s, Placement(matrix, 0, rows), out),
        program.outputs,
        program.max_rows,
    )
    return lambda matrix: score(np.ascontiguousarray(matrix, np.float64), np.arange(len(matrix)))


class CompiledScorer(NativeScorer):
    """A scorer that is only kernels. `encoder` must give FP64, and have no blocks."""

    def __init__(
        self,
        encoder: NumberEncoder,
        program: Program,
        outputs: ModelOutputs,
        threads: int,
        seconds_per_row: float,
    ) -> None:
        self.threads, self.seconds_per_row = threads, seconds_per_row
        self.max_rows = program.max_rows
        self._encoder, self._program, self._outputs = encoder, program, outputs
        score = linked(self.calls, outputs.width, program.max_rows)
        self._score: Scorer = scorers.across_threads(
            lambda batch, rows: score(batch.values, rows), threads, seconds_per_row
        )

    def __call__(self, batch: Batch, rows: Rows) -> Scores:
        return self._score(batch, rows)

    def calls(self, scratch: Scratch, values: View, rows: View, scores: View) -> list[Call]:
        encoding, source = self._encoder.calls(scratch, values, rows)
        raw, conversion = self._outputs.calls(scratch, self._program.outputs, scores)
        program = self._program.calls(scratch, source, raw)
        return [*encoding, *program, *conversion]
