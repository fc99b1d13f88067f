"""The circuit breaker, which demotes failing or slow rungs and probes them until they recover."""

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

SLOW_SHARE_OF_BUDGET = 0.76
"""A call is slow if it takes more than this share of `budget_ms`."""
SLOW_WINDOWS = 3
"""How many slow one-second windows in a row make a rung a candidate for demotion."""
HYSTERESIS_RATIO = 0.8
"""A time counts as faster only below this share of the other time, so that rungs do not flap."""

FIRST_PROBE_DELAY = 0.25
MAX_PROBE_DELAY = 30.0
PROBES_TO_RECOVER = 3
"""How many probes in a row, `FIRST_PROBE_DELAY` apart, a demoted rung must pass to return."""
STABLE_AFTER_SECONDS = 60.0
"""If a restored rung fails again within this many seconds, its probe delay is doubled."""

POLL_SECONDS = 0.05


class CircuitBreaker:
    """Tracks the health of a ladder's rungs, and decides which of them receive traffic."""

    def __init__(
        self, name: str, rungs: Sequence[Rung], settings: Settings, has_fallback: bool
    ) -> None:
        self.rungs = self.active = tuple(rungs)
        """`rungs` holds every loaded rung, and `active` holds those to try now, in order."""
        self.moves: Counter[tuple[str, str]] = Counter()
        """Demotions and recoveries, counted by rung and reason (a fault kind or "recovered")."""
        self.clock: Callable[[], float] = time.perf_counter
        self.slow_threshold = SLOW_SHARE_OF_BUDGET * settings.budget_ms / 1000
        self._name = name
        self._has_fallback = has_fallback
        self._slow_to_rules = settings.slow_to_rules and has_fallback
        self._lock = forks.data_lock()
        self._task = PeriodicTask("laya-probes", self.poll)

    def demote(self, rung: Rung, fault: Fault) -> None:
        """Record a fault on a rung, update the active rungs, and start probing it."""
        with self._lock:
            if rung.fault and _severity(fault) <= _severity(rung.fault):
                return
            was_stable = (now := self.clock()) - rung.restored_at > STABLE_AFTER_SECONDS
            rung.probe_delay = (
                FIRST_PROBE_DELAY if was_stable else min(2 * rung.probe_delay, MAX_PROBE_DELAY)
            )
            rung.fault, rung.next_probe_at, rung.passed_probes = fault, now + rung.probe_delay, 0
            self._record_move(rung, fault.kind)
        log.warning("%s: rung %s is demoted (%s): %s", self._name, rung.name, *fault)
        self._task.start()

    def record_latency(
        self, rung: Rung, batch: Batch, rows: Rows | int, start: float, now: float
    ) -> None:
        """Record the latency of a call that has just ended.

        If `rows` is a number, the call scored those of the first `rows` that no rule decided.
        This takes no lock, because a lost count has little effect.
        """
        if now >= rung.window_ends:
            is_slow = rung.slow_calls > 0.05 * rung.calls and start < rung.window_ends + 1
            rung.slow_windows = rung.slow_windows + 1 if is_slow else 0
            rung.window_ends, rung.calls, rung.slow_calls = now + 1, 0, 0
            if rung.slow_windows >= SLOW_WINDOWS:
                self._task.start()
        rung.calls += 1
        if now - start > self.slow_threshold:
            rung.slow_calls += 1
            if rung.slow_calls == 1 and not rung.fault:
                if isinstance(rows, int):
                    rows = np.flatnonzero(batch.outcome["rung"][:rows] == rung.code)
                sample = ProbeSample(batch.copy(rows), np.arange(len(rows)))
                rung.slow_sample = sample if len(rows) else None
                rung.slow_seconds = now - start

    def poll(self) -> float | None:
        """Probe the demoted rungs that are due, and check the rungs that have been slow.

        Returns the seconds until the next poll, or None if no rung needs one.
        """
        for rung in self.rungs:
            if rung.fault and not rung.needs_restart and self.clock() >= rung.next_probe_at:
                self._probe(rung, rung.fault)
            elif not rung.fault and rung.slow_windows >= SLOW_WINDOWS:
                rung.slow_windows = 0
                self._demote_if_slow(rung)
        needs_polling = any(
            (rung.fault or rung.slow_windows >= SLOW_WINDOWS) and not rung.needs_restart
            for rung in self.rungs
        )
        return POLL_SECONDS if needs_polling else None

    def _demote_if_slow(self, rung: Rung) -> None:
        """Demote a slow rung if the next rung is faster on a batch that this one was slow on.

        With `slow_to_rules`, a slow rung is also demoted if there is no next rung.
        """
        sample, next_rung = rung.slow_sample, self._next_rung(rung)
        slow_reason = f"its p95 is over {1e3 * self.slow_threshold:.3g} ms"
        if (
            sample
            and next_rung
            and (seconds := self._measure(next_rung, sample)) < HYSTERESIS_RATIO * rung.slow_seconds
        ):
            comparison = (
                f"{next_rung.name} takes {1e3 * seconds:.3g} ms, not {1e3 * rung.slow_seconds:.3g}"
            )
            self.demote(rung, Fault("slow", f"{slow_reason}, and {comparison}"))
        elif self._slow_to_rules and not next_rung:
            self.demote(rung, Fault("slow", f"{slow_reason}, and slow_to_rules is set"))

    def _probe(self, rung: Rung, fault: Fault) -> None:
        if (new_fault := rung.check_sample(rung.probe)) and new_fault.kind == "fatal":
            self.demote(rung, new_fault)
        is_healthy = not new_fault
        if is_healthy and fault.kind == "slow" and (sample := rung.slow_sample):
            seconds, next_rung = self._measure(rung, sample), self._next_rung(rung)
            is_healthy = seconds < HYSTERESIS_RATIO * self.slow_threshold or bool(
                next_rung and seconds < self._measure(next_rung, sample)
            )
        with self._lock:
            rung.passed_probes = rung.passed_probes + 1 if is_healthy else 0
            rung.probe_delay = (
                rung.probe_delay if is_healthy else min(2 * rung.probe_delay, MAX_PROBE_DELAY)
            )
            rung.next_probe_at = self.clock() + (
                FIRST_PROBE_DELAY if is_healthy else rung.probe_delay
            )
            if rung.passed_probes < PROBES_TO_RECOVER:
                return
            rung.fault, rung.restored_at, rung.slow_sample = None, self.clock(), None
            rung.slow_windows = rung.slow_calls = 0
            self._record_move(rung, "recovered")
        log.warning(
            "%s: rung %s is back, after %d good probes", self._name, rung.name, PROBES_TO_RECOVER
        )

    def _next_rung(self, rung: Rung) -> Rung | None:
        """Return the rung that would take over. `reference` is used only after faults."""
        below = (r for r in self.rungs[self.rungs.index(rung) + 1 :] if r.name != "reference")
        return next((r for r in below if not r.fault), None)

    def _measure(self, rung: Rung, sample: ProbeSample) -> float:
        start = self.clock()
        try:
            rung.score(*sample)
        except Exception:
            return np.inf
        return self.clock() - start

    def _record_move(self, rung: Rung, reason: str) -> None:
        """Count a demotion or a recovery, and recompute the active rungs."""
        self.moves[rung.name, reason] += 1
        healthy = [r for r in self.rungs if not r.fault]
        slow = [r for r in self.rungs if r.fault and r.fault.kind == "slow"]
        if self._slow_to_rules:  # a slow rung's traffic must not go to `reference` either
            self.active = tuple(r for r in healthy if not slow or r.name != "reference")
            return
        # A slow rung is still better than `reference` or `rules`. If there is no fallback, trying
        # a failing rung is better than returning an error.
        ranked = sorted([*healthy, *slow], key=lambda r: (r.name == "reference", bool(r.fault)))
        self.active = tuple(ranked) or (() if self._has_fallback else self.rungs)


def _severity(fault: Fault) -> int:
    return {"slow": 0, "fatal": 2}.get(fault.kind, 1)


class NullCircuitBreaker:
    """A stand-in for `CircuitBreaker` that ignores faults and latencies."""

    def demote(self, rung: Rung, fault: Fault) -> None:
        pass

    def record_latency(
        self, rung: Rung, batch: Batch, rows: Rows | int, start: float, now: float
    ) -> None:
        pass
