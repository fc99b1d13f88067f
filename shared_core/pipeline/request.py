"""One caller's request, from the moment it is admitted until it has an answer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shared_core.api.decision import Decision, Decisions
from shared_core.api.errors import LayaError
from shared_core.api.options import NO_CALLER, Caller, RequestOptions
from shared_core.pipeline.pipeline import Pipeline
from shared_core.pipeline.shared_windows import SharedWindows
from shared_core.stages.arbiter.report import next_batch_id

Tensors = Mapping[str, NDArray[Any]]


@dataclass(slots=True)
class RequestPart:
    """The rows of one request that go to one pipeline. A canary or `route_by` makes several."""

    pipeline: Pipeline
    row_numbers: Sequence[int]
    """The position of each row in the request."""
    records: Sequence[Any] | NDArray[Any]
    vectors: Tensors
    """Vector features that were sent as tensors, by name."""
    on_answer: Callable[[], None] | None = None
    """Called if the request is answered, and not if it fails."""
    shared_windows: SharedWindows | None = None
    """Set during a rollout whose two versions have different windows."""
    decisions: Decisions = field(init=False)

    def take(self, rows: list[int], pipeline: Pipeline) -> "RequestPart":
        """Return a part with only `rows`, counted within this part, to be decided by `pipeline`."""
        source = self.records
        records = source[rows] if isinstance(source, np.ndarray) else [source[row] for row in rows]
        vectors = {name: vector[rows] for name, vector in self.vectors.items()}
        return RequestPart(pipeline, [self.row_numbers[row] for row in rows], records, vectors)


@dataclass(slots=True)
class Request:
    """A request whose size and shape have been checked. Its records are not parsed yet."""

    rows: int
    options: RequestOptions
    parts: list[RequestPart]
    unrouted: dict[int, LayaError]
    """The errors of the rows that name no bundle. Only a partial request has any."""
    error: LayaError | None = None
    """Why the request as a whole has failed."""
    admitted_at: float = field(default_factory=perf_counter)
    size: int = 0
    """How many bytes it had on the wire, or 0 if it came from Python."""
    caller: Caller = NO_CALLER
    report: "Callable[[Decisions], Decisions] | None" = None
    """Turns the decisions into what the caller gets, if the option `report` is set."""

    def fail(self, error: LayaError) -> None:
        """Fail the request. If several rows fail, the caller gets the error of the first row."""
        if self.error is None or (error._row or 0) < (self.error._row or 0):
            self.error = error

    def answer(self) -> Decisions | LayaError:
        """Return the request's error, or else the decisions of its parts in the caller's order."""
        if self.error:
            return self.error
        for part in self.parts:
            if part.on_answer:
                part.on_answer()
        is_whole = len(self.parts) == 1 and not self.unrouted
        decisions = self.parts[0].decisions if is_whole else self._merge_parts()
        return self.report(decisions) if self.report else decisions

    def count(self, error: LayaError | None, started_at: float | None = None) -> None:
        """Add the request to the metrics of its first bundle.

        Args:
            error: What the caller gets instead of an answer, if anything.
            started_at: When the request left the queue; None if it never did.
        """
        if self.parts and not self.options.explain:
            meter, now = self.parts[0].pipeline.recorder.meter, perf_counter()
            seconds, waited = now - self.admitted_at, (started_at or now) - self.admitted_at
            if error:
                meter.count_refusal(error, seconds, waited)
            else:
                meter.count_request(seconds, waited)

    def _merge_parts(self) -> Decisions:
        errors = dict(self.unrouted)
        decisions = {row: _unrouted_decision(error) for row, error in errors.items()}
        width = max((part.pipeline.width for part in self.parts), default=0)
        probabilities = np.full((self.rows, width), np.nan, np.float32)
        for part in self.parts:
            decisions.update(zip(part.row_numbers, part.decisions, strict=True))
            errors |= {
                part.row_numbers[row]: error for row, error in part.decisions._errors().items()
            }
            probabilities[part.row_numbers, : part.pipeline.width] = part.decisions.probabilities
        return Decisions([decisions[row] for row in range(self.rows)], probabilities, errors)


def _unrouted_decision(error: LayaError) -> Decision:
    fields: dict[str, Any] = dict.fromkeys(Decision.__struct_fields__)
    fields.update(
        gated=False, rules=(), unknown_rules=(), reasons=(), flags=(), version="", digest=""
    )
    fields.update(id=f"{next_batch_id()}-0", error=str(error))
    return Decision(**fields)
