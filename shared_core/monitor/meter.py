"""The counters and histograms of one loaded bundle."""

from collections import Counter
from functools import partial

import numpy as np

from shared_core.api.errors import LayaError
from shared_core.api.settings import STAGES, Settings
from shared_core.bundle.manifest import Manifest
from shared_core.monitor import kernels
from shared_core.monitor.catalogue import BATCH_SIZE, REQUEST_LATENCY, Readings, bounds
from shared_core.native.arrays import Matrix
from shared_core.native.calls import Call, Integer, Real
from shared_core.native.linker import link
from shared_core.stages import batch as states
from shared_core.stages.arbiter.report import SOURCES
from shared_core.stages.columns import BatchViews, Shape
from shared_core.stages.rules.policy import Policy
from shared_core.system import forks

_ERRORS = {
    states.INVALID: "InvalidInput",
    states.CONFLICT: "RuleConflict",
    states.UNAVAILABLE: "Unavailable",
}


def _counters_with_limits(limits: list[float]) -> Matrix:
    """Make a `[3, n]` array for the kernels: two rows of zeroed counters, then `limits`."""
    return np.vstack([np.zeros((2, len(limits))), limits])


class Meter:
    """Counts the requests, batches and decisions of one bundle.

    It holds no reference to a stage, so its final counts can be read after the pipeline is freed.
    """

    def __init__(
        self, manifest: Manifest, policy: Policy, shape: Shape, settings: Settings
    ) -> None:
        self._version, self._is_cached = manifest.version, manifest.cache.mode != "off"
        self._has_student = manifest.cache.mode == "learned"
        self._actions = [*manifest.all_actions, ""]
        by_bit = [*enumerate(policy.rules), *enumerate(policy.gates, 64 * policy.program.words)]
        self._rules = {bit: rule.name for bit, rule in by_bit if rule.name}
        self._unknown_groups = list(enumerate(policy.unknown_groups, len(policy.rules)))
        self._budgets = budgets = settings.stage_budgets_ms
        self._stages = _counters_with_limits(
            [budgets.get(stage, np.inf) / 1000 for stage in STAGES]
        )
        self._latencies = _counters_with_limits([*bounds(REQUEST_LATENCY, settings), np.inf])
        self._sizes = _counters_with_limits([*bounds(BATCH_SIZE, settings), np.inf])
        self._outcomes = np.zeros((states.REFUSED + 1, len(self._actions)), np.int64)
        self._matches = np.zeros(64 * (policy.program.words + policy.gate_program.words), np.int64)
        self._errors: Counter[str] = Counter()
        self._lock = forks.data_lock()
        times = self._latencies, self._stages
        batch = BatchViews(shape)
        scalars: list[Integer | Real] = [Integer(), *(Real() for _ in range(6))]
        counters = *times, self._sizes, self._outcomes, self._matches
        results = batch.outcome, batch.matched, batch.gates
        count = Call(kernels.count_batch, *counters, *results, *scalars)
        self.count_batch = link([count], [*batch.parameters, *scalars])
        """Takes the parameters of `BatchViews`, and then the kernel's from `is_request` on."""
        self.count_request = partial(kernels.count_request, *times)
        """Counts a request. It takes the latency, and the part of it spent queued, in seconds."""

    def count_refusal(self, error: LayaError, seconds: float, queue_seconds: float = 0.0) -> None:
        """Count a request that failed as a whole, with its latency and its time in the queue."""
        self.count_request(seconds, queue_seconds)
        with self._lock:
            self._errors[type(error).__name__] += 1

    def read(self) -> Readings:
        """Return the current value of each series."""
        outcomes, matches = self._outcomes.copy(), self._matches.copy()
        totals = outcomes.sum(axis=1).tolist()
        readings: Readings = {
            (REQUEST_LATENCY,): self._latencies[:2].copy(),
            (BATCH_SIZE,): self._sizes[:2].copy(),
        }
        for stage, seconds, overruns in zip(STAGES, *self._stages[:2].tolist(), strict=True):
            readings["laya_stage_seconds_total", stage] = seconds
            if stage in self._budgets:
                readings["laya_stage_overruns_total", stage] = int(overruns)
        for state, action in np.argwhere(outcomes).tolist():
            if source := SOURCES[state]:
                labels = self._version, self._actions[action], source
                readings["laya_decisions_total", *labels] = int(outcomes[state, action])
        for state, name in _ERRORS.items():
            readings["laya_failed_records_total", name] = totals[state]
        for rule in filter(self._rules.__contains__, np.flatnonzero(matches).tolist()):
            readings["laya_rule_matches_total", self._rules[rule]] = int(matches[rule])
        for bit, group in self._unknown_groups:
            for rule in group if (count := int(self._matches[bit])) else ():
                readings["laya_rule_unknown_total", self._rules[rule]] = count
        if self._is_cached:
            readings["laya_cache_hit_total", "exact"] = totals[states.EXACT]
            readings["laya_cache_hit_total", "similar"] = totals[states.SIMILAR]
            readings["laya_cache_miss_total",] = totals[states.MODEL]
        if self._has_student:
            readings["laya_cache_hit_total", "learned"] = totals[states.LEARNED]
        with self._lock:
            return readings | {("laya_request_errors_total", e): n for e, n in self._errors.items()}
