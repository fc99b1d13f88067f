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
    def __init__(
        self, index: Index, section: CacheSection, subject: CacheSpec, random: np.random.Generator
    ) -> None:
        self._exact, self._space, self._index = index.exact, index.space, index
        self._judge = subject.judge
        self._evidence = NeighbourVote(index, section, subject)
        self._adopt = partial(kernels.adopt, self._exact.entries)
        self._hits = 0
        self._guard, self._step = None, MAX_STEP_ROWS
        if section.max_disagreement != "off":
            self._guard = ErrorBudget(section, subject, self._evidence.labels, random)
            # A failed audit withdraws its step's hits, so a step should seldom hold one.
            self._step = int(np.clip(1 / section.max_disagreement, 16, MAX_STEP_ROWS))

    def fill(self, batch: Batch, rows: Rows, on_miss: Score) -> None:
        """A long batch goes in steps, each of which learns from those before it."""
        if len(batch) <= self._step:
            self._fill(batch, rows, on_miss)
            return
        for start in range(0, len(batch), self._step):
            first, last = np.searchsorted(rows, (start, start + self._step))
            part = batch.part(slice(start, start + self._step))
            self._fill(part, rows[first:last] - start, partial(_shifted, on_miss, batch, start))

    def stats(self) -> dict[str, Any]:
        guarded = self._guard.stats() if self._guard else {}
        passed = {"near": self._evidence.near, "near_and_sure": self._evidence.near_and_sure}
        return self._exact.stats() | passed | {"similar_hits": self._hits} | guarded

    def _fill(self, batch: Batch, rows: Rows, on_miss: Score) -> None:
        exact, guard = self._exact, self._guard
        if not len(misses := exact.look_up(batch, rows)):
            if guard:
                outcome = self._final(batch)
                with exact.lock:
                    guard.settle(NO_CASES, batch.allowed, batch.scores, outcome)
            return
        rows = rows[: len(misses)]
        points = self._space.locate(batch, rows)
        near, cases, clues, scores, outcome = found = self._evidence.gather(batch, misses, points)
        with exact.lock:
            if guard:
                guard.choose(cases, clues)
            hits = self._adopt(
                misses, near, cases, scores, outcome, batch.scores, batch.outcome, batch.origins
            )

        if asks_model := hits < len(misses):
            exact.complete(batch, misses, on_miss)
            if guard:
                scores, outcome = batch.scores, self._final(batch)
                if self._audits_fail(batch, misses, found, outcome) and hits:
                    self._withdraw(batch, misses, cases, on_miss)
                    hits, outcome = 0, self._final(batch)
                    self._audits_fail(batch, misses, found, outcome)
            self._space.learn(batch, rows)

        with exact.lock:
            self._hits += hits
            if asks_model:
                self._index.add(misses, points)
                if guard:
                    guard.learn(misses, cases, clues, outcome)
            if guard:
                guard.settle(cases, batch.allowed, scores, outcome)

    def _final(self, batch: Batch) -> Outcomes:
        """What the arbiter will make of the batch as it stands."""
        outcome = batch.outcome.copy()
        self._judge(batch, batch.scores, outcome)
        return outcome

    def _audits_fail(
        self, batch: Batch, misses: Misses, found: Suggestions, final: Outcomes
    ) -> int:
        labels = self._evidence.labels
        return kernels.compare(
            labels, misses, batch.allowed, found.scores, batch.scores, final, found.cases
        )

    def _withdraw(self, batch: Batch, misses: Misses, cases: kernels.Cases, on_miss: Score) -> None:
        """Mistakes come in bursts, so the hits beside a failed audit go to the model after all."""
        reused = cases["fate"] == kernels.REUSED
        cases["fate"][reused] = kernels.WITHDRAWN
        again = misses[reused]
        for field, blank in (("state", PENDING), ("rung", NO_RUNG), ("truncated", False)):
            batch.outcome[field][again["row"]] = blank
        self._exact.complete(batch, again, on_miss)
        misses[reused] = again


def _shifted(on_miss: Score, whole: Batch, start: int, _: Batch, rows: Rows) -> None:
    on_miss(whole, rows + start)
