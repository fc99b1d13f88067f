"""The executor: every record, from any caller, is decided by a pipeline's stages here.

`execute` is the path of a request: parse, run the stages, record, answer. Tools and explanations
call `run_stages` directly, because nobody acts on their decisions and nothing is recorded.
"""

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from shared_core.api.decision import Decision, Decisions
from shared_core.api.errors import LayaError, at_row
from shared_core.native.arrays import Rows
from shared_core.pipeline.pipeline import Pipeline
from shared_core.pipeline.request import Request, RequestPart
from shared_core.pipeline.stage import Stage
from shared_core.pipeline.turns import decide_in_turns
from shared_core.stages.arbiter.decisions import BatchDecisions
from shared_core.stages.arbiter.report import next_batch_id
from shared_core.stages.batch import INVALID, Batch


def run_stages(pipeline: Pipeline, batch: Batch) -> None:
    """Take a parsed batch through the pipeline's stages, and note in it when each one ended."""
    if not ((fused := pipeline.fused) and fused.run(batch)):
        _run_one_by_one(pipeline, batch)


def _run_one_by_one(pipeline: Pipeline, batch: Batch) -> None:
    batch.model_seconds = 0.0
    batch.timestamps = timestamps = [perf_counter(), 0.0, 0.0, 0.0]

    def run(stages: Sequence[Stage], rows: Batch) -> None:
        for timer, run_stage, _ in stages:
            run_stage(rows)
            timestamps[timer] = perf_counter()

    if (windows := pipeline.windows) and windows.counts_actions:
        run(pipeline.stages[:1], batch)
        decide_in_turns(windows, batch, partial(run, pipeline.stages[1:]))
    else:
        run(pipeline.stages, batch)


def execute(requests: Sequence[Request]) -> None:
    """Decide requests together, as one batch for each pipeline. Read each with `Request.answer`.

    A request that is invalid, or has a row without an answer, fails alone. Only an unexpected
    exception is raised.
    """
    if len(requests) == 1 and len(parts := requests[0].parts) == 1:  # nothing to group
        batch = _JoinedBatch([(requests[0], parts[0])])
        batch.decide()
        batch.record()
        return

    groups: dict[object, list[tuple[Request, RequestPart]]] = {}
    for request in requests:
        for part in request.parts:
            key = part.pipeline, type(part.records), *part.vectors
            groups.setdefault(key, []).append((request, part))

    # Every batch is parsed first, so that no row of an invalid request reaches a model. Every batch
    # is decided before any is recorded, so that no row of a failed request is traced.
    batches = list(map(_JoinedBatch, groups.values()))
    for batch in batches:
        batch.decide()
    for batch in batches:
        batch.record()


def execute_one(pipeline: Pipeline, record: Any) -> Decision:
    """A faster `execute` for a request of one record. A test checks that the two agree.

    It builds no `Request` and reuses a batch, since those cost more than the decision itself.

    Raises:
        LayaError: The record is invalid, has no answer, or cannot be traced.
    """
    parser, start = pipeline.parser, perf_counter()
    try:
        pooled = parser.pool.pop()
    except IndexError:
        pooled = Batch(1, parser.shape)
    try:
        batch = parser.one(record, pooled)
        batch_id = _decide_alone(pipeline, batch, False, start)
    except LayaError as error:
        pipeline.recorder.meter.count_refusal(error, perf_counter() - start)
        raise
    decision = pipeline.reporter.decision(batch, 0, batch_id, 0)
    parser.pool.append(pooled)
    return decision


def execute_many(pipeline: Pipeline, records: Any, is_partial: bool) -> Decisions:
    """A faster `execute` for one request to one pipeline. Raises as `execute_one` does."""
    start = perf_counter()
    try:
        batch = pipeline.parser.deferred(records)
        batch_id = _decide_alone(pipeline, batch, is_partial, start)
    except LayaError as error:
        pipeline.recorder.meter.count_refusal(error, perf_counter() - start)
        raise
    return BatchDecisions(pipeline.reporter, batch, batch_id, 0, range(batch.rows))


def _decide_alone(pipeline: Pipeline, batch: Batch, is_partial: bool, start: float) -> str:
    """Decide and record a batch that is a whole request, and may be unfinished. Returns its id."""
    fused = pipeline.fused
    if not (fused and batch.pending_input is not None and fused.run(batch)):
        if (problems := pipeline.parser.finish(batch).problems) and not is_partial:
            raise at_row(problems[min(problems)].error(), min(problems))
        run_stages(pipeline, batch)
    if batch.failures and not is_partial:
        row = int(np.argmax(batch.outcome["state"] >= INVALID))
        raise at_row(pipeline.reporter.error(batch, row), row)
    batch_id = next_batch_id()
    pipeline.recorder.record(batch, batch_id, batch.timestamps[0] - start, True)
    return batch_id


def parse(pipeline: Pipeline, parts: Sequence[RequestPart]) -> Batch:
    """Parse parts into one batch. All hold records, or all hold arrays, with the same vectors."""
    parser, first = pipeline.parser, parts[0]
    if isinstance(first.records, np.ndarray):
        return parser.array(*[part.records for part in parts])  # type: ignore[arg-type]
    if len(parts) == 1:
        return parser.records(first.records, first.vectors)
    vectors = {name: np.concatenate([p.vectors[name] for p in parts]) for name in first.vectors}
    return parser.records([record for part in parts for record in part.records], vectors)


class _JoinedBatch:
    """The parts that several requests have for one pipeline, parsed into one batch."""

    __slots__ = ("_batch", "_id", "_members", "_parse_seconds", "_pipeline", "_shared")

    def __init__(self, members: list[tuple[Request, RequestPart]]) -> None:
        self._pipeline, self._id, start = members[0][1].pipeline, next_batch_id(), perf_counter()
        self._batch = batch = parse(self._pipeline, [part for _, part in members])
        self._parse_seconds = perf_counter() - start
        self._members: list[tuple[Request, BatchDecisions, slice]] = []
        self._shared = [member for member in members if member[1].shared_windows]
        end = 0
        for request, part in members:
            rows = slice(end, end := end + len(part.row_numbers))
            decisions = BatchDecisions(
                self._pipeline.reporter, batch, self._id, rows.start, part.row_numbers
            )
            part.decisions = decisions
            self._members.append((request, decisions, rows))
            if batch.problems and not request.options.partial:
                for row, row_number in enumerate(part.row_numbers, rows.start):
                    if row in batch.problems:
                        request.fail(at_row(batch.problems[row].error(), row_number))
                        break

    def decide(self) -> None:
        if not self._drop_failed_requests(self._batch.mark_invalid):
            return
        try:
            shared = [
                (p.shared_windows, p) for r, p in self._shared if p.shared_windows and not r.error
            ]
            for windows, _ in shared:
                windows.count_records()
            run_stages(self._pipeline, self._batch)
            for windows, part in shared:
                windows.count_actions(self._pipeline, part.row_numbers, part.decisions.actions)
        except LayaError as refusal:  # the window store is overloaded or closed
            self._fail_all(refusal)
            return
        if self._batch.failures:
            for request, decisions, _ in self._members:
                if request.error or request.options.partial:
                    continue
                if error := decisions.first_error():
                    request.fail(error)
        for request, decisions, rows in self._members:
            if request.options.reasons and not request.error:
                self._add_reasons(request, decisions, np.arange(rows.start, rows.stop))

    def _add_reasons(self, request: Request, decisions: BatchDecisions, rows: Rows) -> None:
        reasoner = self._pipeline.reasoner
        try:
            decisions.reasons = reasoner.reasons(self._batch, rows, request.options.reasons)
            decisions.are_reasons_estimates = reasoner.are_estimates
        except LayaError as error:
            request.fail(error)

    def record(self) -> None:
        if not self._drop_failed_requests(self._batch.refuse):
            return
        recorder, request_ids = self._pipeline.recorder, list[str | None]()
        if recorder.tracer and any(request.caller.request_id for request, _, _ in self._members):
            for request, decisions, _ in self._members:
                request_ids += [request.caller.request_id or None] * len(decisions)
        try:
            recorder.record(self._batch, self._id, self._parse_seconds, False, request_ids)
        except LayaError as error:
            self._fail_all(error)

    def _fail_all(self, error: LayaError) -> None:
        for request, _, _ in self._members:
            request.error = request.error or error

    def _drop_failed_requests(self, drop: Callable[[slice], None]) -> bool:
        """Call `drop` on each failed request's rows, and return whether any request is left."""
        has_live_request = False
        for request, _, rows in self._members:
            if request.error:
                drop(rows)
            else:
                has_live_request = True
        return has_live_request
