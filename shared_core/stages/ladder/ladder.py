"""The ladder stage. Rows that fail on one rung go to the next, and the rest keep their scores."""

import copy
import logging
from typing import Any, Self, cast, get_args

import numpy as np

from shared_core.api.errors import BundleError
from shared_core.api.rungs import CUDA, RUNGS
from shared_core.api.settings import Settings
from shared_core.bundle.manifest import Manifest
from shared_core.native.arrays import Rows
from shared_core.native.calls import MAX_ROWS, Call, Integer, Scratch
from shared_core.stages.batch import PENDING, Batch
from shared_core.stages.columns import BatchViews
from shared_core.stages.ladder.base import Cause, Model, NativeScorer, RungDownError
from shared_core.stages.ladder.circuit_breaker import CircuitBreaker, NullCircuitBreaker
from shared_core.stages.ladder.kernels import accept
from shared_core.stages.ladder.loader import load_rungs
from shared_core.stages.ladder.rung import NOT_FINITE, Fault, Rung
from shared_core.stages.ladder.self_test import SelfTest
from shared_core.system import gpus

log = logging.getLogger("laya_plugins")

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
        requested, loaded = (
            settings.rungs or RUNGS,
            load_rungs(model, examples, self_test, settings),
        )
        rungs = [rung for rung in loaded.values() if isinstance(rung, Rung)]
        self._status_at_load = {
            name: "up" if isinstance(rung, Rung) else f"down: {rung}"
            for name, rung in loaded.items()
        }
        self._cuda_at_load = loaded.get(CUDA) if gpus.has_gpu(settings) else None
        self.gpu = next((rung for rung in rungs if rung.name == CUDA), None)
        cpu_rungs = [rung for rung in rungs if rung is not self.gpu]
        self.top_cpu = next(iter(cpu_rungs), None)
        top = self.top_cpu and self.top_cpu.score
        self.native = top if isinstance(top, NativeScorer) else None
        """The scorer of `top_cpu`, if it can share a native call with the other stages."""
        for rung in cpu_rungs:
            rung.max_rows = settings.batch_rows or (MAX_ROWS if self.native else rung.max_rows)
        self._may_hang = {rung for rung in rungs if model.may_hang(rung.name)}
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

    @property
    def needs_restart(self) -> bool:
        """Whether a rung has met a fatal CUDA error, at load or since."""
        is_fatal = isinstance(cuda := self._cuda_at_load, RungDownError) and cuda.cause == "fatal"
        return is_fatal or any(rung.needs_restart for rung in self.breaker.rungs)

    def why_gpu_is_unused(self) -> dict[str, bool]:
        """Return each possible cause, and whether it holds. It is empty if no GPU is to be used."""
        if not (cuda := self._cuda_at_load):
            return {}
        if isinstance(cuda, RungDownError):
            actual: str | None = cuda.cause
        else:
            actual = "fatal" if cuda.needs_restart else "fault" if cuda.fault else None
        return {cause: cause == actual for cause in (*get_args(Cause), "fault")}

    def may_hang(self, rows: int) -> bool:
        """Return whether scoring this many rows might hang."""
        return bool(self._may_hang) and not self._may_hang.isdisjoint(self._rungs_for(rows))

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
        """Score each of `rows` on the highest rung that can answer it. A few rows skip the GPU."""
        for rung in self._rungs_for(len(rows)):
            count, max_rows = len(rows), rung.max_rows
            if 0 < count <= max_rows:
                answered = self._score_on_rung(rung, batch, rows)
            else:
                answered = self._score_parts(
                    rung, batch, np.split(rows, range(max_rows, len(rows), max_rows))
                )
            if answered == count:
                return
            rows = rows[batch.outcome["state"][rows] == PENDING]

    def calls(self, scratch: Scratch, batch: BatchViews) -> list[Call]:
        """Describe `score` on `top_cpu`, which is `native`. The caller handles any failure."""
        assert self.native and self.top_cpu  # noqa: PT018
        rows, code = batch.rows_to_score, self.top_cpu.code
        scores = scratch.array(np.float32, *rows.shape, batch.scores.shape[1])
        answered = Call(accept, scores, rows, code, batch.scores, batch.outcome)
        batch.unscored = cast(Integer, rows.shape[0]) - answered
        return [*self.native.calls(scratch, batch.values, rows, scores), answered]

    def _rungs_for(self, rows: int) -> tuple[Rung, ...]:
        """Return the rungs to try. A small batch skips the GPU, if the CPU has a healthy rung."""
        active, gpu = self.breaker.active, self.gpu
        is_small = gpu and rows < gpu.min_rows
        if is_small and any(rung.takes_small_batches and not rung.fault for rung in active):
            return tuple(rung for rung in active if rung is not gpu)
        return active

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
        if rung is self.gpu and fault.kind == "memory":  # smaller calls would only be slower
            self.observer.demote(rung, fault)
            return False
        if probe_fault := rung.check_sample(rung.probe):
            # A fatal CUDA error is one that every later call reports too.
            is_fatal = "fatal" in (fault.kind, probe_fault.kind)
            self.observer.demote(rung, probe_fault if is_fatal else fault)
            return False
        if (now := self.breaker.clock()) - rung.warned_at >= SECONDS_BETWEEN_WARNINGS:
            rung.warned_at = now
            log.warning(
                "rung %s failed on a record, which was passed to the next rung: %s",
                rung.name,
                fault.detail,
            )
        return True
