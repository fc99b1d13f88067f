"""How a candidate compares with the bundle that serves, on the same records."""

import math
import random
import statistics
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shared_core.api.decision import Decision
from shared_core.api.settings import Settings
from shared_core.pipeline.executor import parse, run_stages
from shared_core.pipeline.pipeline import Pipeline
from shared_core.pipeline.request import RequestPart
from shared_core.stages.arbiter.report import BatchDecisions

WINDOW = 2000
NEGLIGIBLE_SECONDS = 0.001


def differ(old: Decision | None, new: Decision | None) -> bool:
    """In action or labels; or, where there is no action to compare, by a tenth of a score."""
    if old is None or new is None or (old.action, old.labels) != (new.action, new.labels):
        return True
    pairs = zip((old.scores or {}).values(), (new.scores or {}).values(), strict=False)
    return old.action is None and not all(math.isclose(*pair, rel_tol=0.1) for pair in pairs)


def _is_past(limit: float, found: float, count: int, doubt: float) -> bool:
    """Whether `found` of `count` is a share above `limit` by more than `doubt` standard errors."""
    return found > limit * count + doubt * math.sqrt(limit * (1 - limit) * count)


class TimedDecisions(NamedTuple):
    seconds: float
    answers: list[Decision | None]
    is_sound: list[bool]
    """Whether a rule or the model answered, rather than a fallback or nothing."""


class CanaryAnalysis:
    """Over the latest `WINDOW` records. Both decide with no cache, which this leaves untouched."""

    def __init__(
        self, current: Pipeline, candidate: Pipeline, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._pipelines = [current.dry_run(), candidate.dry_run()]
        self._clock = clock
        self.compared = 0
        self._records: deque[tuple[bool, bool]] = deque(maxlen=WINDOW)
        """Whether only the candidate failed it, and whether their answers differ."""
        self._seconds: deque[tuple[float, float]] = deque(maxlen=WINDOW // 20)
        """What each of the two took over a sample."""

    def compare(self, sample: RequestPart) -> None:
        # In a fixed order, a busy machine's interruptions can keep falling on the same one.
        turns = random.sample(self._pipelines, 2)
        answers = {pipeline: self._decide(pipeline, sample) for pipeline in turns}
        old, new = (answers[pipeline] for pipeline in self._pipelines)
        self._seconds.append((old.seconds, new.seconds))
        for row in np.flatnonzero(old.is_sound).tolist():
            self._records.append(
                (not new.is_sound[row], differ(old.answers[row], new.answers[row]))
            )
            self.compared += 1

    def figures(self) -> dict[str, float]:
        errors, differences = (
            np.reshape(list(self._records) or (0, 0), (-1, 2)).mean(axis=0).tolist()
        )
        ratios = [new / max(old, 1e-9) for old, new in list(self._seconds)]
        slowdown = statistics.median(ratios or [0])
        return {"errors": errors, "disagreement": differences, "slowdown": slowdown}

    def breach(self, settings: Settings, doubt: float) -> str | None:
        """The limit that it is past, by more than `doubt` standard errors."""
        figures, count = self.figures(), len(self._records)
        shares = {
            "errors": settings.max_candidate_errors,
            "disagreement": settings.max_candidate_disagreement,
        }
        for name, limit in shares.items():
            if _is_past(limit, figures[name] * count, count, doubt):
                return f"{name} {figures[name]:.1%} of {count} records, past {limit:.1%}"
        limit = settings.max_candidate_slowdown
        slow = sum(new > max(limit * old, old + NEGLIGIBLE_SECONDS) for old, new in self._seconds)
        if _is_past(0.5, slow, len(self._seconds), doubt):
            return f"slowdown {figures['slowdown']:.1f} times, past {limit:g}"
        return None

    def _decide(self, pipeline: Pipeline, sample: RequestPart) -> TimedDecisions:
        count, start = len(sample.numbers), self._clock()
        try:
            run_stages(pipeline, batch := parse(pipeline, [sample]))
        except Exception:  # an array or a vector of a width that it does not take, say
            return TimedDecisions(self._clock() - start, [None] * count, [False] * count)
        seconds = self._clock() - start
        report = list(BatchDecisions(pipeline.reporter, batch, "", slice(0, count), range(count)))
        is_sound = [decision.source not in (None, "fallback") for decision in report]
        return TimedDecisions(seconds, list(report), is_sound)
