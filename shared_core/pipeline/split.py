"""`SplitStages`: the stages before and after a GPU's work, as native calls on every thread.

On one thread they would take several times as long as the GPU does on a large batch.
"""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from shared_core.native.calls import Call, Integer, Memory, Scratch, ThreadScratch
from shared_core.native.linker import link
from shared_core.pipeline.stage import Stage
from shared_core.stages.batch import PENDING, Batch, Timer
from shared_core.stages.columns import BatchViews
from shared_core.stages.ladder.ladder import Ladder
from shared_core.stages.parse.parser import Parser
from shared_core.system.thread_pool import ThreadPool

ROWS_PER_CALL = 8192
"""With smaller calls, the threads would spend most of their time waiting for the GIL."""


class SplitStages:
    """Runs stages that `FusedStages` could link, but calls the ladder from Python between them."""

    def __init__(
        self,
        parser: Parser,
        stages: Sequence[Stage],
        ladder: Ladder,
        pool: ThreadPool,
        threads: int,
    ) -> None:
        self._ladder, self._pool, self._threads = ladder, pool, threads
        batch, scratch = BatchViews(parser.shape), Scratch(ROWS_PER_CALL)
        source, itemsize = Memory(), Integer()

        def calls(timer: Timer) -> list[Call]:
            described = (stage.calls for stage in stages if stage.timer == timer and stage.calls)
            return [call for describe in described for call in describe(scratch, batch)]

        copy, validate = parser.calls(batch, source, itemsize)
        before, after = [copy, validate, *calls(Timer.RULES)], calls(Timer.ARBITER)
        parameters = [scratch, source, itemsize, *batch.parameters, *batch.python_inputs]
        self._before = link(before, parameters, [validate], releases_gil=batch.rows >= 1)
        self._after = link(after, parameters, [batch.failures], releases_gil=batch.rows >= 1)
        self._scratch = ThreadScratch(scratch)

    def run(self, batch: Batch, source: Any, itemsize: int, inputs: Sequence[Any]) -> bool:
        """Decide a batch. Returns False, before the model is called, if a record is invalid."""
        rows, started = batch.rows, perf_counter()
        threads = min(max(rows // ROWS_PER_CALL, 1), self._threads)

        def run_in_parts(function: Callable[..., Any]) -> int:
            def run_part(first_row: int) -> Any:
                part = batch.memory, rows, first_row, min(ROWS_PER_CALL, rows - first_row)
                return function(self._scratch.memory, source, itemsize, *part, *inputs)[0]

            return sum(self._pool.share(run_part, range(0, rows, ROWS_PER_CALL), threads))

        if run_in_parts(self._before):
            return False
        batch.pending_input, batch.model_seconds, rules_ended = None, 0.0, perf_counter()
        self._ladder.score(batch, np.flatnonzero(batch.outcome["state"] == PENDING))
        model_ended = perf_counter()
        batch.failures = run_in_parts(self._after)
        batch.timestamps = [started, rules_ended, model_ended, perf_counter()]
        return True
