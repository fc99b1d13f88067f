"""The few records that are kept aside as they are served: to measure drift, and to decide again."""

import math
import random
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from shared_core.monitor import kernels
from shared_core.monitor.catalogue import Readings
from shared_core.monitor.drift import FEWEST_RECORDS, Baseline
from shared_core.native.arrays import Flags, Matrix
from shared_core.stages.batch import FALLBACK, MODEL, Batch
from shared_core.system import forks

RECORDS_A_SECOND = 100
"""The most that enter the window, on average. A whole window may come at once."""
MOST_WAITING = 8
LATEST_CHECKS = 1000


class DriftWindow:
    """A sample of the latest records, as the observations that a `Baseline` compares."""

    def __init__(self, baseline: Baseline, size: int) -> None:
        self.due = -math.inf
        """The moment from which it wants another."""
        self._baseline = baseline
        self._ring = np.zeros((size, baseline.width))
        self._kept = np.zeros(1, np.int64)
        slots = np.array(baseline.slots, np.int64)
        self._keep = partial(kernels.keep_rows, self._ring, slots, self._kept)
        self._lock = forks.data_lock()

    def offer(self, batch: Batch, now: float) -> None:
        with self._lock:
            start = max(self.due, now - (len(self._ring) - 1) / RECORDS_A_SECOND)
            step = math.ceil(len(batch) / max(1 + (now - start) * RECORDS_A_SECOND, 1))
            first = int(random.random() * step)
            self.due = start + self.keep(batch, first, max(step, 1)) / RECORDS_A_SECOND

    def keep(self, batch: Batch, first: int = 0, step: int = 1) -> int:
        count = self._keep(batch.values, batch.outcome, first, step)
        if texts := self._baseline.texts:
            rows = first + step * np.flatnonzero(_is_answered(batch)[first::step])
            places = (self._kept[0] - count + np.arange(count)) % len(self._ring)
            for column, field in enumerate(texts, self._baseline.width - len(texts)):
                self._ring[places, column] = list(map(len, field.strings_in(batch, rows)))
        return count

    def observations(self) -> Matrix:
        with self._lock:
            return self._ring[: self._kept[0]].copy()

    def read(self) -> Readings:
        seen = self.observations()
        if len(seen) < min(FEWEST_RECORDS, len(self._ring)):
            return {}
        features, actions = self._baseline.features(seen), self._baseline.actions(seen)
        found: Readings = {("laya_feature_drift_psi", n): own.psi for n, own in features.items()}
        return found | ({("laya_action_drift_psi",): actions.psi} if actions else {})


class Rechecks:
    """Answers that wait to be decided again, and how the latest came out."""

    def __init__(self, share: float) -> None:
        self._share = share
        self.rows_to_pass = 0.0 if share else math.inf
        self._waiting: deque[Batch] = deque()
        self._agreed: deque[bool] = deque(maxlen=LATEST_CHECKS)

    def offer(self, batch: Batch) -> None:
        self.rows_to_pass = random.uniform(0, 2 / self._share - 2)
        if len(self._waiting) >= MOST_WAITING or not len(batch):
            return
        row = int(random.random() * len(batch))
        if MODEL <= batch.outcome["state"][row] < FALLBACK:
            self._waiting.append(batch.copy(np.array([row])))

    def run(self, agrees: Callable[[Batch], bool]) -> None:
        """Decide the waiting answers again, with `agrees`. This may call the model."""
        for _ in range(len(self._waiting)):
            self._agreed.append(agrees(self._waiting.popleft()))

    def read(self) -> Readings:
        """Return the share of the latest rechecks that gave the same answer."""
        agreed = self._agreed.copy()
        return {("laya_decision_consistency_ratio",): sum(agreed) / len(agreed)} if agreed else {}


def _is_answered(batch: Batch) -> Flags:
    state = batch.outcome["state"]
    return (state >= MODEL) & (state <= FALLBACK)
