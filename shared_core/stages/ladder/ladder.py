"""The ladder stage. Rows that fail on one rung go to the next, and the rest keep their scores."""

import copy
import logging
from typing import Any, Self, cast

import numpy as np

from shared_core.api.errors import BundleError
from shared_core.api.rungs import RUNGS
from shared_core.api.settings import Settings
from shared_core.bundle.manifest import Manifest
from shared_core.native.arrays import Rows
from shared_core.native.calls import MAX_ROWS, Call, Integer, Scratch
from shared_core.stages.batch import PENDING, Batch
from shared_core.stages.columns import BatchViews
from shared_core.stages.ladder.base import Model, NativeScorer, RungDownError, Scorer
from shared_core.stages.ladder.circuit_breaker import CircuitBreaker, NullCircuitBreaker
from shared_core.stages.ladder.kernels import accept
from shared_core.stages.ladder.rung import NOT_FINITE, Fault, ProbeSample, Rung
from shared_core.stages.ladder.self_test import SelfTest, SelfTestError

log = logging.getLogger("laya_plugins")

BATCH_ROWS = 256
SECONDS_BETWEEN_WARNINGS = 10


class Ladder:
    """A model's rungs, in fallback order.

    The last rung, `rules`, is implemented by the arbiter, which answers the rows left pending.
    """

    def __init__(
        self,
        manifest: Manifest,
        model: Model,
        examples: Batch,
        self_test: SelfTest,
        settings: Settings,
    ) -> None:
        self._status_at_load: dict[str, str] = {}
        requested, rungs = settings.rungs or RUNGS, []
        loaders = model.rungs(settings)
        for name in (name for name in RUNGS if name in requested and name in loaders):
            try:
                self_test.check(score := loaders[name]())
                rungs.append(_create_rung(name, score, examples))
                self._status_at_load[name] = "up"
            except RungDownError as reason:
                self._status_at_load[name] = f"down: {reason}"
                # The default and a hardware profile mean "this rung and all below it". A rung
                # that is down is then expected, unless it is the one that the profile chose.
                is_explicitly_requested = (
                    requested != RUNGS[-len(requested) :] or name == requested[0] != RUNGS[0]
                )
                should_warn = is_explicitly_requested or isinstance(reason, SelfTestError)
                log.log(
                    logging.WARNING if should_warn else logging.INFO,
                    "rung %s is down: %s",
                    name,
                    reason,
                )
        if rungs:
            model.trim(rungs[0].name)
        top = rungs[0].score if rungs else None
        self.native = top if isinstance(top, NativeScorer) else None
        """The top rung's scorer, if it can share a native call with the other stages."""
        self.batch_rows = settings.batch_rows or (MAX_ROWS if self.native else BATCH_ROWS)
        self.may_hang = any(model.may_hang(rung.name) for rung in rungs)
        self.ends_in_rules = "rules" in requested
        # A model that cannot run on the CPU is broken. Serving without a model is allowed only if
        # the settings ask for it, by including `rules` and leaving out `cpu`.
        if not rungs and ("cpu" in requested or not self.ends_in_rules):
            reasons = "; ".join(
                f"{name} is {state}" for name, state in self._status_at_load.items()
            )
            raise BundleError(f"no rung can run the model: {reasons}")
        if self.ends_in_rules:
            self._status_at_load["rules"] = "up"
        has_fallback = self.ends_in_rules and bool(manifest.fallback_actions)
        self.breaker = CircuitBreaker(manifest.name, rungs, settings, has_fallback)
        self.observer: CircuitBreaker | NullCircuitBreaker = self.breaker

    def dry_run(self) -> Self:
        """Return a ladder with the same rungs, whose calls do not affect the circuit breaker."""
        ladder = copy.copy(self)
        ladder.observer = NullCircuitBreaker()
        return ladder

    @property
    def status(self) -> dict[str, str]:
        """The state of each requested rung: "up", or "down: " and the reason."""
        faults = {rung.name: rung.fault for rung in self.breaker.rungs}
        return self._status_at_load | {
            n: f"down: {f.kind}: {f.detail}" for n, f in faults.items() if f
        }

    def stats(self) -> dict[str, Any]:
        """Return the top active rung, and the counts of demotions and recoveries."""
        active, moves = self.breaker.active, self.breaker.moves.copy()
        return {
            "rung": active[0].name if active else "rules",
            "moves": [
                {"rung": rung, "reason": reason, "count": count}
                for (rung, reason), count in moves.items()
            ],
        }

    def score(self, batch: Batch, rows: Rows) -> None:
        """Score each of `rows` on the highest rung that can answer it."""
        max_rows = self.batch_rows
        for rung in self.breaker.active:
            if 0 < (count := len(rows)) <= max_rows:
                answered = self._score_on_rung(rung, batch, rows)
            else:
                answered = self._score_parts(
                    rung, batch, np.split(rows, range(max_rows, len(rows), max_rows))
                )
            if answered == count:
                return
            rows = rows[batch.outcome["state"][rows] == PENDING]

    def calls(self, scratch: Scratch, batch: BatchViews) -> list[Call]:
        """Describe `score` on the top rung, which is `native`. The caller handles any failure."""
        assert self.native
        rows, code = batch.rows_to_score, self.breaker.rungs[0].code
        scores = scratch.array(np.float32, *rows.shape, batch.scores.shape[1])
        answered = Call(accept, scores, rows, code, batch.scores, batch.outcome)
        batch.unscored = cast(Integer, rows.shape[0]) - answered
        return [*self.native.calls(scratch, batch.values, rows, scores), answered]

    def _score_parts(self, rung: Rung, batch: Batch, parts: list[Rows]) -> int:
        """Score each part, but stop if the rung is demoted, so that it cannot hang on each one."""
        answered, initial_fault = 0, rung.fault
        for part in parts:
            if len(part) and rung.fault is initial_fault:
                answered += self._score_on_rung(rung, batch, part)
        return answered

    def _score_on_rung(self, rung: Rung, batch: Batch, rows: Rows) -> int:
        """Score rows on a rung, bisecting to isolate bad records. Return how many were answered."""
        clock = self.breaker.clock
        start = clock()
        try:
            scores = rung.score(batch, rows)
        except Exception as error:
            batch.model_seconds += clock() - start
            if self._is_record_at_fault(rung, Fault.of(error)) and len(rows) > 1:
                return self._score_parts(rung, batch, np.array_split(rows, 2))
            return 0
        batch.model_seconds += (now := clock()) - start
        self.observer.record_latency(rung, batch, rows, start, now)
        answered = accept(scores, rows, rung.code, batch.scores, batch.outcome)
        if answered < len(rows):
            self._is_record_at_fault(rung, NOT_FINITE)
        return answered

    def _is_record_at_fault(self, rung: Rung, fault: Fault) -> bool:
        """Return whether a record caused the fault. If the rung fails its probe too, demote it."""
        if rung.check_sample(rung.probe):
            self.observer.demote(rung, fault)
            return False
        if (now := self.breaker.clock()) - rung.warned_at >= SECONDS_BETWEEN_WARNINGS:
            rung.warned_at = now
            log.warning(
                "rung %s failed on a record, which was passed to the next rung: %s",
                rung.name,
                fault.detail,
            )
        return True


def _create_rung(name: str, score: Scorer, examples: Batch) -> Rung:
    """Create a rung whose probe is the first example that it can answer."""
    probes = [ProbeSample(examples, row) for row in np.arange(len(examples))[:, None]]
    rung = Rung(name, score, probes[0])
    rung.probe = next((probe for probe in probes if not rung.check_sample(probe)), rung.probe)
    return rung
