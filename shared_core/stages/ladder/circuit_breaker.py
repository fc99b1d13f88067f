"""Which rungs are in use: demoting them, and probing them in the background to bring them back."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from shared_core.api.settings import Settings
from shared_core.native.arrays import Rows
from shared_core.stages.batch import Batch
from shared_core.stages.ladder.rung import Fault, ProbeSample, Rung
from shared_core.system import forks
from shared_core.system.tasks import PeriodicTask

log = logging.getLogger("laya_plugins")

SHARE_OF_BUDGET = 0.76
SLOW_WINDOWS = 3
CLEARLY = 0.8
"""A time counts as lower only if it is below this share of the other, so that no move is undone."""

FIRST_DELAY = 0.25
LONGEST_DELAY = 30.0
PASSES = 3
"""Probes in a row, `FIRST_DELAY` apart, that bring a rung back."""
SETTLED_AFTER = 60.0
"""A rung that fails sooner than this after its return waits twice as long as it last did."""

POLL_SECONDS = 0.05


class CircuitBreaker:
    def __init__(
        self, name: str, rungs: Sequence[Rung], settings: Settings, has_fallback: bool
    ) -> None:
        self.rungs = self.active = tuple(rungs)
        """All that have loaded, and those to ask now."""
        self.moves: Counter[tuple[str, str]] = Counter()
        """By rung and reason: a kind of fault, or "recovered"."""
        self.clock: Callable[[], float] = time.monotonic
        self.slow = SHARE_OF_BUDGET * settings.budget_ms / 1000
        self._name = name
        self._has_fallback = has_fallback
        self._slow_to_rules = settings.slow_to_rules and has_fallback
        self._lock = forks.data_lock()
        self._task = PeriodicTask("laya-probes", self.poll)

    def demote(self, rung: Rung, fault: Fault) -> None:
        with self._lock:
            if rung.fault and (rung.fault.kind != "slow" or fault.kind == "slow"):
                return
            is_settled = (now := self.clock()) - rung.returned_at > SETTLED_AFTER
            rung.delay = FIRST_DELAY if is_settled else min(2 * rung.delay, LONGEST_DELAY)
            rung.fault, rung.probe_at, rung.passes = fault, now + rung.delay, 0
            self._move(rung, fault.kind)
        log.warning("%s: rung %s is demoted (%s): %s", self._name, rung.name, *fault)
        self._task.start()

    def took(self, rung: Rung, batch: Batch, rows: Rows, start: float, now: float) -> None:
        """Note a call that has just ended. With no lock, since a lost count changes little."""
        if now >= rung.window_ends:
            is_slow = rung.slow_calls > 0.05 * rung.calls and start < rung.window_ends + 1
            rung.slow_windows = rung.slow_windows + 1 if is_slow else 0
            rung.window_ends, rung.calls, rung.slow_calls = now + 1, 0, 0
            if rung.slow_windows >= SLOW_WINDOWS:
                self._task.start()
        rung.calls += 1
        if now - start > self.slow:
            rung.slow_calls += 1
            if rung.slow_calls == 1 and not rung.fault:
                rung.slow_sample = ProbeSample(batch.copy(rows), np.arange(len(rows)))
                rung.slow_seconds = now - start

    def poll(self) -> float | None:
        """Measure and probe the rungs that are due. Returns the pause, or None if all are well."""
        for rung in self.rungs:
            if rung.fault and self.clock() >= rung.probe_at:
                self._probe(rung, rung.fault)
            elif not rung.fault and rung.slow_windows >= SLOW_WINDOWS:
                rung.slow_windows = 0
                self._weigh(rung)
        is_unwell = any(rung.fault or rung.slow_windows >= SLOW_WINDOWS for rung in self.rungs)
        return POLL_SECONDS if is_unwell else None

    def _weigh(self, rung: Rung) -> None:
        """Demote a rung that is slow, if the next is faster on a batch that it was slow on."""
        sample, below = rung.slow_sample, self._next(rung)
        taken = f"its p95 is over {1e3 * self.slow:.3g} ms"
        if (
            sample
            and below
            and (seconds := self._time(below, sample)) < CLEARLY * rung.slow_seconds
        ):
            faster = f"{below.name} takes {1e3 * seconds:.3g} ms, not {1e3 * rung.slow_seconds:.3g}"
            self.demote(rung, Fault("slow", f"{taken}, and {faster}"))
        elif self._slow_to_rules and not below:
            self.demote(rung, Fault("slow", f"{taken}, and slow_to_rules is set"))

    def _probe(self, rung: Rung, fault: Fault) -> None:
        is_well = not rung.fails(rung.probe)
        if is_well and fault.kind == "slow" and (sample := rung.slow_sample):
            seconds, below = self._time(rung, sample), self._next(rung)
            is_well = seconds < CLEARLY * self.slow or bool(
                below and seconds < self._time(below, sample)
            )
        with self._lock:
            rung.passes = rung.passes + 1 if is_well else 0
            rung.delay = rung.delay if is_well else min(2 * rung.delay, LONGEST_DELAY)
            rung.probe_at = self.clock() + (FIRST_DELAY if is_well else rung.delay)
            if rung.passes < PASSES:
                return
            rung.fault, rung.returned_at, rung.slow_sample = None, self.clock(), None
            rung.slow_windows = rung.slow_calls = 0
            self._move(rung, "recovered")
        log.warning("%s: rung %s is back, after %d good probes", self._name, rung.name, PASSES)

    def _next(self, rung: Rung) -> Rung | None:
        """The one that would take its traffic. `reference` is for faults only."""
        below = (r for r in self.rungs[self.rungs.index(rung) + 1 :] if r.name != "reference")
        return next((r for r in below if not r.fault), None)

    def _time(self, rung: Rung, sample: ProbeSample) -> float:
        start = self.clock()
        try:
            rung.score(*sample)
        except Exception:
            return np.inf
        return self.clock() - start

    def _move(self, rung: Rung, reason: str) -> None:
        self.moves[rung.name, reason] += 1
        well = [r for r in self.rungs if not r.fault]
        slow = [r for r in self.rungs if r.fault and r.fault.kind == "slow"]
        if self._slow_to_rules:  # and so not to `reference` either
            self.active = tuple(r for r in well if not slow or r.name != "reference")
            return
        # A slow rung is still better than `reference` or `rules`, and a failing one than an error.
        ranked = sorted([*well, *slow], key=lambda r: (r.name == "reference", bool(r.fault)))
        self.active = tuple(ranked) or (() if self._has_fallback else self.rungs)


class NullCircuitBreaker:
    """In the place of a `CircuitBreaker`, it takes no notice."""

    def demote(self, rung: Rung, fault: Fault) -> None:
        pass

    def took(self, rung: Rung, batch: Batch, rows: Rows, start: float, now: float) -> None:
        pass
