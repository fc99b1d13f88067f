"""The cache stage with similar hits: exact look-up, then neighbours, the guard, and the model."""

from functools import partial
from typing import Any

import numpy as np

from shared_core.api.rungs import NO_RUNG
from shared_core.bundle.manifest import CacheSection
from shared_core.native.arrays import Rows
from shared_core.stages.batch import PENDING, Batch, Outcomes
from shared_core.stages.cache.base import CacheSpec, Score
from shared_core.stages.cache.kernels import Misses
from shared_core.stages.cache.similar import vote_kernels as kernels
from shared_core.stages.cache.similar.error_budget import ErrorBudget
from shared_core.stages.cache.similar.index import Index
from shared_core.stages.cache.similar.vote import NeighbourVote, Suggestions

MAX_STEP_ROWS = 256
NO_CASES = np.empty(0, kernels.CASE)


class SimilarCache:
    """A `Cache` that also answers a record with the scores of a similar one."""

    def __init__(
        self, index: Index, section: CacheSection, spec: CacheSpec, random: np.random.Generator
    ) -> None:
        self._exact, self._space, self._index = index.exact, index.space, index
        self._choose_actions = spec.choose_actions
        self._vote = NeighbourVote(index, section, spec)
        self._apply_hits = partial(kernels.apply_hits, self._exact.entries)
        self._hits = 0
        self._guard, self._step_rows = None, MAX_STEP_ROWS
        if section.max_disagreement != "off":
            self._guard = ErrorBudget(section, spec, self._vote.labels, random)
            # A failed audit withdraws its step's hits, so steps are short enough to seldom fail.
            self._step_rows = int(np.clip(1 / section.max_disagreement, 16, MAX_STEP_ROWS))

    def fill(self, batch: Batch, rows: Rows, on_miss: Score) -> None:
        """Give `rows` their scores. A long batch goes in steps that each learn from the last."""
        if len(batch) <= self._step_rows:
            self._fill_step(batch, rows, on_miss)
            return
        for start in range(0, len(batch), self._step_rows):
            first, last = np.searchsorted(rows, (start, start + self._step_rows))
            part = batch.part(slice(start, start + self._step_rows))
            self._fill_step(
                part,
                rows[first:last] - start,
                partial(_score_in_whole_batch, on_miss, batch, start),
            )

    def stats(self) -> dict[str, Any]:
        guard_stats = self._guard.stats() if self._guard else {}
        vote_stats = {"near": self._vote.near, "near_and_sure": self._vote.near_and_sure}
        return self._exact.stats() | vote_stats | {"similar_hits": self._hits} | guard_stats

    def _fill_step(self, batch: Batch, rows: Rows, on_miss: Score) -> None:
        exact, guard = self._exact, self._guard
        if not len(misses := exact.look_up(batch, rows)):
            if guard:
                outcome = self._final_outcomes(batch)
                with exact.lock:
                    guard.settle(NO_CASES, batch.allowed, batch.scores, outcome)
            return
        rows = rows[: len(misses)]
        points = self._space.locate(batch, rows)
        neighbours, cases, predictors, scores, outcome = suggestions = self._vote.suggest(
            batch, misses, points
        )
        with exact.lock:
            if guard:
                guard.choose(cases, predictors)
            hits = self._apply_hits(
                misses,
                neighbours,
                cases,
                scores,
                outcome,
                batch.scores,
                batch.outcome,
                batch.origins,
            )

        if needs_model := hits < len(misses):
            exact.complete(batch, misses, on_miss)
            if guard:
                scores, outcome = batch.scores, self._final_outcomes(batch)
                if self._mark_wrong_cases(batch, misses, suggestions, outcome) and hits:
                    self._withdraw(batch, misses, cases, on_miss)
                    hits, outcome = 0, self._final_outcomes(batch)
                    self._mark_wrong_cases(batch, misses, suggestions, outcome)
            self._space.learn(batch, rows)

        with exact.lock:
            self._hits += hits
            if needs_model:
                self._index.add(misses, points)
                if guard:
                    guard.learn(misses, cases, predictors, outcome)
            if guard:
                guard.settle(cases, batch.allowed, scores, outcome)

    def _final_outcomes(self, batch: Batch) -> Outcomes:
        """Return the outcomes that the arbiter would give the batch with its current scores."""
        outcome = batch.outcome.copy()
        self._choose_actions(batch, batch.scores, outcome)
        return outcome

    def _mark_wrong_cases(
        self, batch: Batch, misses: Misses, suggestions: Suggestions, final: Outcomes
    ) -> int:
        """Compare the suggestions with the model's answers, and count the failed audits."""
        labels = self._vote.labels
        return kernels.compare(
            labels,
            misses,
            batch.allowed,
            suggestions.scores,
            batch.scores,
            final,
            suggestions.cases,
        )

    def _withdraw(self, batch: Batch, misses: Misses, cases: kernels.Cases, on_miss: Score) -> None:
        """Send a step's hits to the model after a failed audit, since mistakes come in bursts."""
        reused = cases["status"] == kernels.REUSED
        cases["status"][reused] = kernels.WITHDRAWN
        withdrawn = misses[reused]
        for field, blank in (("state", PENDING), ("rung", NO_RUNG), ("truncated", False)):
            batch.outcome[field][withdrawn["row"]] = blank
        self._exact.complete(batch, withdrawn, on_miss)
        misses[reused] = withdrawn


def _score_in_whole_batch(on_miss: Score, whole: Batch, start: int, _: Batch, rows: Rows) -> None:
    on_miss(whole, rows + start)
