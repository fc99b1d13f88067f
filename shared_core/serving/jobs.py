"""Deciding many requests as one batch, with each getting its own answer or its own error."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shared_core.arbiter.report import Report, next_batch_id
from shared_core.batch import Batch
from shared_core.decision import Decision, Decisions
from shared_core.errors import LayaError, Unavailable
from shared_core.pipeline import Pipeline

log = logging.getLogger("laya_plugins")

Tensors = Mapping[str, NDArray[Any]]


@dataclass(slots=True)
class Part:
    """The rows of one request that go to one bundle."""

    pipeline: Pipeline
    numbers: Sequence[int]
    """Which of the request's rows these are."""
    records: Sequence[Any] | NDArray[Any]
    vectors: Tensors
    report: Report = field(init=False)
    if_answered: Callable[[], None] | None = None

    def take(self, rows: list[int], pipeline: Pipeline) -> "Part":
        """Some of these rows, perhaps for another bundle."""
        given = self.records
        records = given[rows] if isinstance(given, np.ndarray) else [given[row] for row in rows]
        vectors = {name: vector[rows] for name, vector in self.vectors.items()}
        return Part(pipeline, [self.numbers[row] for row in rows], records, vectors)


@dataclass(slots=True)
class Job:
    """A request that has passed its checks."""

    rows: int
    partial: bool
    parts: list[Part]
    unrouted: dict[int, LayaError]
    """The rows of a partial request that name no bundle."""
    failure: tuple[int, LayaError] | None = None

    def fail(self, failure: tuple[int, LayaError] | None) -> None:
        if failure and (self.failure is None or failure[0] < self.failure[0]):
            self.failure = failure


def run(jobs: Sequence[Job]) -> list[Decisions | LayaError]:
    """The answer to each job. Raises nothing."""
    try:
        return _run(jobs)
    except Exception:
        if len(jobs) > 1:  # whatever went wrong, it is not the other requests' fault
            return [run([job])[0] for job in jobs]
        log.exception("a request could not be decided")
        return [Unavailable("the request could not be decided; the server's log has the cause")]


def _run(jobs: Sequence[Job]) -> list[Decisions | LayaError]:
    groups: dict[object, list[tuple[Job, Part]]] = defaultdict(list)
    for job in jobs:
        for part in job.parts:
            groups[part.pipeline, type(part.records), *part.vectors].append((job, part))

    # Everything is parsed first, so that no row of a request that is refused reaches a model.
    batches = [_Joined(members) for members in groups.values()]
    for batch in batches:
        batch.decide()
    return [job.failure[1] if job.failure else _answer(job) for job in jobs]


class _Joined:
    """Parts for one bundle, parsed into one batch."""

    def __init__(self, members: list[tuple[Job, Part]]) -> None:
        self._pipeline = members[0][1].pipeline
        self._batch = batch = parse(self._pipeline, [part for _, part in members])
        self._members = []
        start = 0
        for job, part in members:
            rows = slice(start, start := start + len(part.numbers))
            self._members.append((job, part, rows))
            if batch.problems and not job.partial:
                for row, number in enumerate(part.numbers, rows.start):
                    if row in batch.problems:
                        job.fail((number, batch.problems[row].at(number)))
                        break

    def decide(self) -> None:
        batch, batch_id = self._batch, next_batch_id()
        for job, _, rows in self._members:
            if job.failure:
                batch.withdraw(rows)
        self._pipeline.decide(batch)
        for job, part, rows in self._members:
            part.report = Report(self._pipeline.reporter, batch, batch_id, rows, part.numbers)
            if batch.failures and not job.partial and not job.failure:
                job.fail(part.report.first_failure())


def parse(pipeline: Pipeline, parts: list[Part]) -> Batch:
    parser = pipeline.parser
    if isinstance(parts[0].records, np.ndarray):
        return parser.array(*[part.records for part in parts])  # type: ignore[arg-type]
    vectors = {name: np.concatenate([p.vectors[name] for p in parts]) for name in parts[0].vectors}
    return parser.records([record for part in parts for record in part.records], vectors)


def _answer(job: Job) -> Decisions:
    for part in job.parts:
        if part.if_answered:
            part.if_answered()
    if len(job.parts) == 1 and not job.unrouted:
        return job.parts[0].report
    decisions = {row: _refusal(error) for row, error in job.unrouted.items()}
    width = max((part.pipeline.width for part in job.parts), default=0)
    probabilities = np.full((job.rows, width), np.nan, np.float32)
    for part in job.parts:
        decisions.update(zip(part.numbers, part.report, strict=True))
        probabilities[part.numbers, : part.pipeline.width] = part.report.probabilities
    return Decisions([decisions[row] for row in range(job.rows)], probabilities)


def _refusal(error: LayaError) -> Decision:
    fields: dict[str, Any] = dict.fromkeys(Decision.__struct_fields__)
    fields.update(gated=False, rules=(), flags=(), version="", digest="")
    fields.update(id=f"{next_batch_id()}-0", error=str(error))
    return Decision(**fields)
