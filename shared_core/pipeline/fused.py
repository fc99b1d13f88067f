"""`FusedStages`: a pipeline's stages as one native call for each 512 rows.

It calls the same kernels in the same order as the stages do one by one, and a test checks that the
two agree. It handles only the usual case. If the cache is in use, the rung is demoted, a record is
invalid or the model fails on one, the executor runs the stages one by one instead. A batch
that is large enough for the GPU goes to `SplitStages`.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from time import perf_counter
from typing import Any

from shared_core.native.calls import (
    Clock,
    Integer,
    Memory,
    Scratch,
    Step,
    ThreadScratch,
)
from shared_core.native.linker import link
from shared_core.pipeline.split import SplitStages
from shared_core.pipeline.stage import Stage
from shared_core.stages.batch import INVALID, PENDING, Batch, Timer
from shared_core.stages.cache.base import Cache, NoCache
from shared_core.stages.cache.bypass import Bypass
from shared_core.stages.columns import BatchViews
from shared_core.stages.ladder.ladder import Ladder
from shared_core.stages.parse.parser import Parser
from shared_core.system.thread_pool import ThreadPool

MIN_ROWS_WITHOUT_GIL = 8
"""For fewer rows, getting the GIL back could take much longer than the call itself."""
SECONDS_WORTH_A_THREAD = 250e-6


class FusedStages:
    """Runs the stages of a pipeline whose top rung on the CPU is native."""

    def __init__(
        self, parser: Parser, stages: Sequence[Stage], bypass: Bypass | None, ladder: Ladder
    ) -> None:
        assert ladder.native and ladder.top_cpu  # noqa: PT018
        self._bypass, self._observer = bypass, ladder.observer
        self._rung = ladder.top_cpu
        self._max_call_rows = min(self._rung.max_rows, ladder.native.max_rows)
        self._scorer, self._threads = ladder.native, ladder.native.threads
        self._rows_per_thread = max(SECONDS_WORTH_A_THREAD / ladder.native.seconds_per_row, 1)
        self._max_unsplit_rows = min(self._max_call_rows, int(2 * self._rows_per_thread))
        self._pool = ThreadPool("laya-score", max(self._threads - 1, 1))
        self._gpu = ladder.gpu
        if ladder.gpu:
            self._split_stages = SplitStages(parser, stages, ladder, self._pool, self._threads)

        batch, scratch, source, itemsize = (
            BatchViews(parser.shape),
            Scratch(self._max_call_rows),
            Memory(),
            Integer(),
        )
        copy, validate = parser.calls(batch, source, itemsize)
        clocks = [Clock() for _ in range(len(Timer) + 1)]
        steps: list[Step] = [copy, validate, clocks[0]]
        for timer in Timer:
            for stage in (stage for stage in stages if stage.timer == timer and stage.calls):
                steps += stage.calls(scratch, batch)  # type: ignore[misc]
            steps.append(clocks[timer])
        self._call = link(
            steps,
            [scratch, source, itemsize, *batch.parameters, *batch.python_inputs],
            [validate + batch.unscored, batch.failures, *clocks],
            releases_gil=batch.rows >= MIN_ROWS_WITHOUT_GIL,
        )
        self._scratch = ThreadScratch(scratch)
        self._python_inputs = list(batch.python_inputs.values())

    @classmethod
    def of(
        cls, parser: Parser, stages: Sequence[Stage], cache: Cache, ladder: Ladder
    ) -> "FusedStages | None":
        """Fuse the stages, or return None if they cannot run without Python between them."""
        if not ladder.native or not isinstance(cache, NoCache | Bypass):
            return None
        if not all(stage.calls for stage in stages):
            return None
        return cls(parser, stages, cache if isinstance(cache, Bypass) else None, ladder)

    def run(self, batch: Batch) -> bool:
        """Finish and decide a batch. Returns False, leaving it as it was, if this is not enough."""
        rung, bypass, source, rows = self._rung, self._bypass, batch.pending_input, batch.rows
        if rung.fault or rung.score is not self._scorer or batch.is_copy:
            return False
        if bypass and bypass.rows_to_bypass <= 0:
            return False
        if source is None:  # an `itemsize` of 0 makes the call ignore its source
            source, itemsize = batch.memory, 0
        elif self._python_inputs:  # these may read only valid records
            return False
        else:
            itemsize = source.itemsize
        inputs = [compute(batch) for compute in self._python_inputs] if self._python_inputs else ()
        if (gpu := self._gpu) and rows >= gpu.min_rows and not gpu.fault:
            if (is_decided := self._split_stages.run(batch, source, itemsize, inputs)) and bypass:
                bypass.rows_to_bypass -= rows
            return is_decided
        if rows <= self._max_unsplit_rows:
            scratch = self._scratch.memory
            results = self._call(scratch, source, itemsize, batch.memory, rows, 0, rows, *inputs)
            invalid_or_unscored, failures, _, model_started, model_ended, _ = results
            call_rows, batch.model_seconds = rows, model_ended - model_started
        else:
            call_rows, call_seconds, results = self._run_in_parts(batch, source, itemsize, inputs)
            invalid_or_unscored, failures, _, _, model_ended, _ = results
            model_started = model_ended - call_seconds
        if invalid_or_unscored:
            if not itemsize:
                states = batch.outcome["state"]
                states[states != INVALID] = PENDING
            return False
        batch.pending_input, batch.failures, batch.timestamps = None, failures, results[2:]
        if bypass:
            bypass.rows_to_bypass -= rows
        self._observer.record_latency(rung, batch, call_rows, model_started, model_ended)
        return True

    def _run_in_parts(
        self, batch: Batch, source: Any, itemsize: int, inputs: Sequence[Any]
    ) -> tuple[int, float, Sequence[Any]]:
        """Returns the rows of one call, the model's mean time for them, and the results as one."""
        rows, started = batch.rows, perf_counter()
        threads = max(1, min(self._threads, int(rows / self._rows_per_thread)))
        size = min(self._max_call_rows, -(-rows // threads))

        def run_part(first_row: int) -> Any:
            part = batch.memory, rows, first_row, min(size, rows - first_row)
            return self._call(self._scratch.memory, source, itemsize, *part, *inputs)

        parts = self._pool.share(run_part, range(0, rows, size), threads)
        invalid_or_unscored, failures, *clocks = map(sum, zip(*parts, strict=True))
        seconds = [end - start for start, end in pairwise(clocks)]
        # Each stage gets its share of the time that has passed, in which threads overlapped.
        ended = perf_counter()
        scale = min(1, (ended - started) / max(sum(seconds), 1e-9))
        shares = [scale * stage_seconds for stage_seconds in seconds]
        batch.model_seconds = shares[Timer.CACHE - 1]
        timestamps = accumulate(shares, initial=ended - sum(shares))
        results = invalid_or_unscored, failures, *timestamps
        return size, seconds[Timer.CACHE - 1] / len(parts), results
