"""The cache stage with a guard: exact look-up, then suggestions, the guard, and the model."""

from functools import partial
from typing import Any

import numpy as np

from shared_core.api.rungs import NO_RUNG
from shared_core.bundle.manifest import CacheSection
from shared_core.native.arrays import Rows
from shared_core.stages.batch import PENDING, Batch, Outcomes
from shared_core.stages.cache.base import CacheSpec, Score
from shared_core.stages.cache.exact import ExactCache
from shared_core.stages.cache.guard import cases as kernels
from shared_core.stages.cache.guard.error_budget import ErrorBudget
from shared_core.stages.cache.guard.suggester import Boundaries, Suggester, Suggestions
from shared_core.stages.cache.kernels import Misses

MAX_STEP_ROWS = 256
NO_CASES = np.empty(0, kernels.CASE)


class GuardedCache:
    """A `Cache` that also answers a record with the scores that a suggester proposes."""

    def __init__(
        self,
        exact: ExactCache,
        suggester: Suggester,
        section: CacheSection,
        spec: CacheSpec,
        random: np.random.Generator,
    ) -> None:
        self._exact, self._suggester, self._choose_actions = exact, suggester, spec.choose_actions
        self._labels = labels = Boundaries.of(spec).labels
        never_reuse = np.isin(spec.actions, section.never_reuse)
        self._screen = partial(
            kernels.screen, labels, never_reuse, suggester.min_confidence, suggester.needs_agreement
        )
        self._hits = self._passed_screening = 0
        self._guard, self._step_rows = None, MAX_STEP_ROWS
        if section.max_disagreement != "off":
            self._guard = ErrorBudget(section, spec, labels, suggester.prior, random)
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
        counts = {
            "near_and_sure": self._passed_screening,
            f"{self._suggester.source}_hits": self._hits,
        }
        guard_stats = self._guard.stats() if self._guard else {}
        return self._exact.stats() | self._suggester.stats() | counts | guard_stats

    def _fill_step(self, batch: Batch, rows: Rows, on_miss: Score) -> None:
        exact, guard, suggester = self._exact, self._guard, self._suggester
        if not len(misses := exact.look_up(batch, rows)):
            if guard:
                outcome = self._final_outcomes(batch)
                with exact.lock:
                    guard.settle(NO_CASES, batch.allowed, batch.scores, outcome)
            return
        rows = rows[: len(misses)]
        cases, predictors, scores, outcome, _ = suggestions = Suggestions.blank(batch, misses)
        found = suggester.suggest(batch, rows, misses, suggestions)
        self._screen_final_actions(batch, misses, suggestions)
        with exact.lock:
            if guard:
                guard.choose(suggester.caution(), cases, predictors)
            hits = kernels.apply_hits(misses, cases, scores, outcome, batch.scores, batch.outcome)
            suggester.note_hits(batch, misses, cases, found)

        if needs_model := hits < len(misses):
            exact.complete(batch, misses, on_miss)
            if guard:
                scores, outcome = batch.scores, self._final_outcomes(batch)
                if self._mark_wrong_cases(batch, misses, suggestions, outcome) and hits:
                    self._withdraw(batch, misses, cases, on_miss)
                    hits, outcome = 0, self._final_outcomes(batch)
                    self._mark_wrong_cases(batch, misses, suggestions, outcome)
            suggester.learn(batch, rows, misses, found)

        with exact.lock:
            self._hits += hits
            if guard:
                if needs_model:
                    guard.learn(misses, cases, predictors, outcome)
                guard.settle(cases, batch.allowed, scores, outcome)

    def _screen_final_actions(self, batch: Batch, misses: Misses, suggestions: Suggestions) -> None:
        """Apply the rules and gates to the suggestions, and reject those that may not be given."""
        cases, predictors, scores, outcome, rival_scores = suggestions
        rival_outcome = outcome.copy()
        self._choose_actions(batch, scores, outcome)
        self._choose_actions(batch, rival_scores, rival_outcome)
        self._passed_screening += self._screen(
            misses, batch.allowed, scores, outcome, rival_outcome, cases, predictors
        )

    def _final_outcomes(self, batch: Batch) -> Outcomes:
        """Return the outcomes that the arbiter would give the batch with its current scores."""
        outcome = batch.outcome.copy()
        self._choose_actions(batch, batch.scores, outcome)
        return outcome

    def _mark_wrong_cases(
        self, batch: Batch, misses: Misses, suggestions: Suggestions, final: Outcomes
    ) -> int:
        """Compare the suggestions with the model's answers, and count the failed audits."""
        return kernels.compare(
            self._labels,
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
