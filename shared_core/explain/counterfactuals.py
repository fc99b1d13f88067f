"""For each feature, the smallest change to it alone that gives a record another answer."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shared_core.api.explanation import Counterfactual
from shared_core.api.rungs import NO_RUNG
from shared_core.bundle.features import Sum
from shared_core.bundle.manifest import CacheSection
from shared_core.explain import candidates
from shared_core.pipeline.executor import run_stages
from shared_core.pipeline.pipeline import Pipeline
from shared_core.stages.arbiter.report import Answer
from shared_core.stages.batch import FALLBACK
from shared_core.stages.parse.fields import Field

MOST_SECONDS = 2.0
MOST_SHOWN = 10
ROUNDS = 20
POINTS_A_ROUND = 9
STEP_ROWS = 32
_SPARE_THE_MODEL = CacheSection(size=4096, bypass="never")

Found = tuple[Any, Answer]


class CounterfactualSearch:
    """Each value that it reports has been decided, with no similar hit, and gave that answer."""

    def __init__(
        self,
        pipeline: Pipeline,
        record: dict[str, Any],
        answer: Answer,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._pipeline = pipeline.with_cache(_SPARE_THE_MODEL)
        self._record, self._answer = record, answer
        policy, statistics = pipeline.policy, pipeline.bundle.statistics
        self._constants = candidates.constants_by_name([*policy.rules, *policy.gates])
        self._known = statistics.features if statistics else {}
        self._clock, self._end = clock, clock() + MOST_SECONDS

    def run(self) -> tuple[list[Counterfactual], list[str]]:
        """The smallest first; and the features that there was no time for."""
        pipeline = self._pipeline
        summed = {own.of for own in pipeline.manifest.features if isinstance(own, Sum)}
        fields = [f for f in pipeline.fields if f.in_model or f.name in {*self._constants, *summed}]
        ranked, unsearched = [], []
        for field in sorted(fields, key=self._promise, reverse=True):
            value, known = self._record[field.name], self._known.get(field.name)
            absent = [None] * (field.may_be_missing and value is not None)
            if found := self._smallest(field) or self._first(field, absent):
                change = Counterfactual(field.name, found[0], *found[1])
                ranked.append((candidates.distance(value, found[0], known), change))
            elif self._clock() > self._end:
                unsearched.append(field.name)
        ranked.sort(key=lambda pair: pair[0])
        return [change for _, change in ranked[:MOST_SHOWN]], unsearched

    def _promise(self, field: Field) -> tuple[bool, float]:
        known = self._known.get(field.name)
        return field.name in self._constants, known.effect if known else 0.0

    def _smallest(self, field: Field) -> Found | None:
        value, constants = self._record[field.name], self._constants.get(field.name, [])
        if field.type not in ("number", "time"):
            return self._first(field, candidates.others(field, value, constants))
        known = self._known.get(field.name)
        grid = candidates.numbers(field, value, constants, known)
        if value is None:
            return self._first(field, sorted(grid, key=abs))
        sides = [x for x in grid if x > value], [x for x in reversed(grid) if x < value]
        whole = candidates.is_whole(value, known)
        found = filter(None, (self._nearest(field, [value, *side], whole) for side in sides))
        return min(found, key=lambda own: abs(own[0] - value), default=None)

    def _nearest(self, field: Field, path: list[float], whole: bool) -> Found | None:
        """`path` leads away from the record's value. The first step that counts is subdivided."""
        best = None
        for _ in range(ROUNDS):
            if not (best := self._first(field, path[1:]) or best):
                return None
            near, far = path[path.index(best[0]) - 1 if best[0] in path else -1], best[0]
            points = np.linspace(near / 2, far / 2, POINTS_A_ROUND + 2) * 2
            between = dict.fromkeys(candidates.rounded(x, whole) for x in points.tolist())
            path = [near, *(x for x in between if min(near, far) < x < max(near, far))]
        return best

    def _first(self, field: Field, values: Sequence[Any]) -> Found | None:
        pipeline = self._pipeline
        for start in range(0, len(values), STEP_ROWS):
            if self._clock() > self._end:
                break
            some = values[start : start + STEP_ROWS]
            batch = pipeline.parser.records([self._record | {field.name: own} for own in some])
            run_stages(pipeline, batch)
            state, is_scored = batch.outcome["state"], batch.outcome["rung"] != NO_RUNG
            for row in np.flatnonzero(
                (state < FALLBACK) | (state == FALLBACK) & is_scored
            ).tolist():
                if (answer := pipeline.reporter.answer(batch, row)) != self._answer:
                    return some[row], answer
        return None
