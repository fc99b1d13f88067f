"""The ladder stage. Rows that one rung fails go to the next, and the others keep their answer."""

import copy
import logging
from typing import Any, Self

import numpy as np

from shared_core.api.errors import BundleError
from shared_core.api.rungs import RUNGS
from shared_core.api.settings import Settings
from shared_core.bundle.manifest import Manifest
from shared_core.native.arrays import Rows
from shared_core.stages.batch import PENDING, Batch
from shared_core.stages.ladder.base import Model, RungDownError, Scorer
from shared_core.stages.ladder.circuit_breaker import CircuitBreaker, NullCircuitBreaker
from shared_core.stages.ladder.kernels import accept
from shared_core.stages.ladder.rung import NOT_FINITE, Fault, ProbeSample, Rung
from shared_core.stages.ladder.self_test import SelfTest, SelfTestError

log = logging.getLogger("laya_plugins")

BATCH_ROWS = 256
SECONDS_BETWEEN_WARNINGS = 10


class Ladder:
    """A model's rungs. The last, `rules`, is the arbiter's: it answers the rows left pending."""

    def __init__(
        self,
        manifest: Manifest,
        model: Model,
        examples: Batch,
        self_test: SelfTest,
        settings: Settings,
    ) -> None:
        self._batch_rows = settings.batch_rows or BATCH_ROWS
        self._at_load: dict[str, str] = {}
        wanted, rungs = settings.rungs or RUNGS, []
        loaders = model.rungs(settings)
        for name in (name for name in RUNGS if name in wanted and name in loaders):
            try:
                self_test.check(score := loaders[name]())
                rungs.append(_mount(name, score, examples))
                self._at_load[name] = "up"
            except RungDownError as reason:
                self._at_load[name] = f"down: {reason}"
                is_asked_for = wanted != RUNGS[-len(wanted) :] or name == wanted[0] != RUNGS[0]
                is_news = is_asked_for or isinstance(reason, SelfTestError)
                log.log(
                    logging.WARNING if is_news else logging.INFO,
                    "rung %s is down: %s",
                    name,
                    reason,
                )
        self.may_hang = any(model.may_hang(rung.name) for rung in rungs)
        self.ends_in_rules = "rules" in wanted
        # Serving without the model is never a default, and a model that the CPU fails is broken.
        if not rungs and ("cpu" in wanted or not self.ends_in_rules):
            reasons = "; ".join(f"{name} is {state}" for name, state in self._at_load.items())
            raise BundleError(f"no rung can run the model: {reasons}")
        if self.ends_in_rules:
            self._at_load["rules"] = "up"
        has_fallback = self.ends_in_rules and bool(manifest.fallback_actions)
        self.breaker = CircuitBreaker(manifest.name, rungs, settings, has_fallback)
        self._observer: CircuitBreaker | NullCircuitBreaker = self.breaker

    def dry_run(self) -> Self:
        """The same rungs, for calls that must not count for or against them."""
        other = copy.copy(self)
        other._observer = NullCircuitBreaker()
        return other

    @property
    def status(self) -> dict[str, str]:
        """For each rung that was wanted: "up", or "down: " and the reason."""
        faults = {rung.name: rung.fault for rung in self.breaker.rungs}
        return self._at_load | {n: f"down: {f.kind}: {f.detail}" for n, f in faults.items() if f}

    def stats(self) -> dict[str, Any]:
        active, moves = self.breaker.active, self.breaker.moves.copy()
        return {
            "rung": active[0].name if active else "rules",
            "moves": [{"rung": r, "reason": why, "count": n} for (r, why), n in moves.items()],
        }

    def score(self, batch: Batch, rows: Rows) -> None:
        """Score `rows` on the highest rung that answers each."""
        step = self._batch_rows
        for rung in self.breaker.active:
            if 0 < len(rows) <= step:
                answered = self._ask(rung, batch, rows)
            else:
                answered = self._ask_each(rung, batch, np.split(rows, range(step, len(rows), step)))
            if answered == len(rows):
                return
            rows = rows[batch.outcome["state"][rows] == PENDING]

    def _ask_each(self, rung: Rung, batch: Batch, parts: list[Rows]) -> int:
        """Until the rung is demoted: it should not hang once for each part."""
        answered, before = 0, rung.fault
        for part in parts:
            if len(part) and rung.fault is before:
                answered += self._ask(rung, batch, part)
        return answered

    def _ask(self, rung: Rung, batch: Batch, rows: Rows) -> int:
        """Returns how many rows were answered."""
        clock = self.breaker.clock
        start = clock()
        try:
            scores = rung.score(batch, rows)
        except Exception as error:
            batch.model_seconds += clock() - start
            if self._blames_a_record(rung, Fault.of(error)) and len(rows) > 1:
                return self._ask_each(rung, batch, np.array_split(rows, 2))
            return 0
        batch.model_seconds += (now := clock()) - start
        self._observer.took(rung, batch, rows, start, now)
        answered = accept(scores, rows, rung.code, batch.scores, batch.outcome)
        if answered < len(rows):
            self._blames_a_record(rung, NOT_FINITE)
        return answered

    def _blames_a_record(self, rung: Rung, fault: Fault) -> bool:
        """If the rung also fails a record that it is known to answer, it is demoted instead."""
        if rung.fails(rung.probe):
            self._observer.demote(rung, fault)
            return False
        if (now := self.breaker.clock()) - rung.warned_at >= SECONDS_BETWEEN_WARNINGS:
            rung.warned_at = now
            log.warning(
                "rung %s failed on a record, which went to the next: %s", rung.name, fault.detail
            )
        return True


def _mount(name: str, score: Scorer, examples: Batch) -> Rung:
    probes = [ProbeSample(examples, row) for row in np.arange(len(examples))[:, None]]
    rung = Rung(name, score, probes[0])
    rung.probe = next((probe for probe in probes if not rung.fails(probe)), rung.probe)
    return rung
