"""Samples of served records, used to measure drift and to recheck answers."""

import math
import random
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from shared_core.monitor import kernels
from shared_core.monitor.catalogue import Readings
from shared_core.monitor.drift import MIN_DRIFT_RECORDS, Baseline
from shared_core.native.arrays import Flags, Matrix
from shared_core.stages.batch import FALLBACK, MODEL, Batch
from shared_core.system import forks

MAX_RECORDS_PER_SECOND = 100
"""The limit on the average sampling rate. A burst may fill the whole window at once."""
MAX_PENDING_RECHECKS = 8
RECHECK_WINDOW = 1000


class DriftWindow:
    """A sample of the latest records, as the observations that a `Baseline` compares."""

    def __init__(self, baseline: Baseline, size: int) -> None:
        self.next_sample_at = -math.inf
        """The clock reading from which the rate limit allows another record."""
        self._baseline = baseline
        self._ring = np.zeros((size, baseline.width))
        self._total_sampled = np.zeros(1, np.int64)
        slots = np.array(baseline.slots, np.int64)
        self._sample_rows = partial(kernels.sample_rows, self._ring, slots, self._total_sampled)
        self._lock = forks.data_lock()

    def offer(self, batch: Batch, now: float) -> None:
        """Sample evenly spaced rows of a batch, as many as the rate limit allows."""
        with self._lock:
            start = max(self.next_sample_at, now - (len(self._ring) - 1) / MAX_RECORDS_PER_SECOND)
            step = math.ceil(len(batch) / max(1 + (now - start) * MAX_RECORDS_PER_SECOND, 1))
            first = int(random.random() * step)
            self.next_sample_at = (
                start + self.add_rows(batch, first, max(step, 1)) / MAX_RECORDS_PER_SECOND
            )

    def add_rows(self, batch: Batch, first: int = 0, step: int = 1) -> int:
        """Add every `step`th row, from `first`, if it was answered. Return how many were added."""
        count = self._sample_rows(batch.values, batch.outcome, first, step)
        if texts := self._baseline.texts:
            rows = first + step * np.flatnonzero(_is_answered(batch)[first::step])
            ring_rows = (self._total_sampled[0] - count + np.arange(count)) % len(self._ring)
            for column, field in enumerate(texts, self._baseline.width - len(texts)):
                self._ring[ring_rows, column] = list(map(len, field.strings_in(batch, rows)))
        return count

    def observations(self) -> Matrix:
        """Return a copy of the sampled rows, in the layout that `Baseline` describes."""
        with self._lock:
            return self._ring[: self._total_sampled[0]].copy()

    def read(self) -> Readings:
        """Return the drift gauges, or nothing while there are too few records."""
        observations = self.observations()
        if len(observations) < min(MIN_DRIFT_RECORDS, len(self._ring)):
            return {}
        features, actions = (
            self._baseline.features(observations),
            self._baseline.actions(observations),
        )
        readings: Readings = {
            ("laya_feature_drift_psi", name): drift.psi for name, drift in features.items()
        }
        return readings | ({("laya_action_drift_psi",): actions.psi} if actions else {})


class Rechecks:
    """A sample of served records that wait to be decided again, and the latest results."""

    def __init__(self, share: float) -> None:
        self._share = share
        self.rows_to_skip = 0.0 if share else math.inf
        self._pending: deque[Batch] = deque()
        self._agreed: deque[bool] = deque(maxlen=RECHECK_WINDOW)

    def offer(self, batch: Batch) -> None:
        """Queue a random row of the batch, and draw how many rows to skip before the next one."""
        self.rows_to_skip = random.uniform(0, 2 / self._share - 2)
        if len(self._pending) >= MAX_PENDING_RECHECKS or not len(batch):
            return
        row = int(random.random() * len(batch))
        if MODEL <= batch.outcome["state"][row] < FALLBACK:
            self._pending.append(batch.copy(np.array([row])))

    def run(self, agrees: Callable[[Batch], bool]) -> None:
        """Decide the queued records again with `agrees`. This may call the model."""
        for _ in range(len(self._pending)):
            self._agreed.append(agrees(self._pending.popleft()))

    def read(self) -> Readings:
        """Return the share of the latest rechecks that gave the same answer."""
        agreed = self._agreed.copy()
        return {("laya_decision_consistency_ratio",): sum(agreed) / len(agreed)} if agreed else {}


def _is_answered(batch: Batch) -> Flags:
    state = batch.outcome["state"]
    return (state >= MODEL) & (state <= FALLBACK)
