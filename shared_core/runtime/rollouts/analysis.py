"""Compares a candidate with the serving bundle by deciding the same records with both."""

import math
import random
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from shared_core.api.decision import Decision
from shared_core.pipeline.executor import parse, run_stages
from shared_core.pipeline.pipeline import Pipeline
from shared_core.pipeline.request import RequestPart
from shared_core.runtime.rollouts.results import Tally, slowdown_bucket
from shared_core.stages.arbiter.decisions import BatchDecisions
from shared_core.stages.batch import REFUSED, Batch

NEGLIGIBLE_SECONDS = 0.001


def decisions_differ(old: Decision | None, new: Decision | None) -> bool:
    """Return whether two decisions disagree.

    They disagree if either is missing, or if their actions or labels differ. When there is no
    action to compare, they also disagree if any score differs by more than 10%.
    """
    if old is None or new is None or (old.action, old.labels) != (new.action, new.labels):
        return True
    pairs = zip((old.scores or {}).values(), (new.scores or {}).values(), strict=False)
    return old.action is None and not all(math.isclose(*pair, rel_tol=0.1) for pair in pairs)


class TimedDecisions(NamedTuple):
    """One pipeline's decisions for a sample, and the time that they took."""

    seconds: float
    answers: list[Decision | None]
    is_answered: list[bool]
    """For each record, whether a rule or the model answered it. A fallback does not count."""
    batch: Batch | None = None


class CanaryAnalysis:
    """Counts a candidate's errors, disagreements and slow samples against the serving bundle.

    Both bundles decide the records in a dry run, so their caches are neither read nor changed.
    """

    def __init__(
        self,
        current: Pipeline,
        candidate: Pipeline,
        max_slowdown: float,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._pipelines = [current.dry_run(), candidate.dry_run()]
        self._max_slowdown, self._clock = max_slowdown, clock
        self.tally = Tally()
        """Other threads read it, so it is replaced and never changed."""

    def compare(self, sample: RequestPart, served_ids: Sequence[str | None] = ()) -> None:
        """Decide a sample with both bundles, and record the differences.

        The candidate's decisions are traced for the rows that have one of `served_ids`.
        """
        # Shuffled, because in a fixed order a busy machine can keep interrupting the same bundle.
        shuffled = random.sample(self._pipelines, 2)
        answers = {pipeline: self._decide(pipeline, sample) for pipeline in shuffled}
        old, new = (answers[pipeline] for pipeline in self._pipelines)
        if served_ids and new.batch and (tracer := self._pipelines[1].recorder.tracer):
            new.batch.outcome["state"][[served is None for served in served_ids]] = REFUSED
            tracer.put_shadow(new.batch, [served or "" for served in served_ids])
        rows = np.flatnonzero(old.is_answered).tolist()
        allowed_seconds = max(self._max_slowdown * old.seconds, old.seconds + NEGLIGIBLE_SECONDS)
        counts = {
            "compared": len(rows),
            "errors": sum(not new.is_answered[row] for row in rows),
            "disagreement": sum(decisions_differ(old.answers[r], new.answers[r]) for r in rows),
            "timed": 1,
            "slow": int(new.seconds > allowed_seconds),
            slowdown_bucket(max(new.seconds, 1e-9) / max(old.seconds, 1e-9)): 1,
        }
        self.tally = self.tally + Tally(counts)

    def _decide(self, pipeline: Pipeline, sample: RequestPart) -> TimedDecisions:
        count, start = len(sample.row_numbers), self._clock()
        try:
            run_stages(pipeline, batch := parse(pipeline, [sample]))
        except Exception:  # for example, an array or a vector of the wrong width for this bundle
            return TimedDecisions(self._clock() - start, [None] * count, [False] * count)
        seconds = self._clock() - start
        decisions = list(BatchDecisions(pipeline.reporter, batch, "", 0, range(count)))
        is_answered = [decision.source not in (None, "fallback") for decision in decisions]
        return TimedDecisions(seconds, list(decisions), is_answered, batch)
