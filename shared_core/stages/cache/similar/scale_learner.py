"""Learning a scale from traffic, where no statistics give one."""

from collections.abc import Sequence

import numpy as np

from shared_core.native.arrays import Matrix, Scores
from shared_core.stages.cache.similar.scale import Scale, ScaledColumn, observed
from shared_core.system import forks

FIRST_SAMPLE = 128
FULL_SAMPLE = 1024


class ScaleLearner:
    """Fits a rough scale early and a better one soon, and again if traffic leaves its range.

    Entries that were placed on one scale are not found on the next, so it changes seldom.
    """

    def __init__(self, columns: Sequence[ScaledColumn]) -> None:
        self._columns = columns
        self._scale: Scale | None = None
        self._editions = self._rows = self._rest = 0
        self._seen: list[tuple[Matrix, Scores]] = []
        self._lock = forks.data_lock()

    def rests(self, rows: int) -> bool:
        """Whether it would rather not see so many more rows. It rests longer after each change."""
        self._rest -= rows
        return self._rest > 0

    def see(self, values: Matrix, scores: Scores) -> Scale | None:
        """Take in records that the model has scored. Returns the latest scale."""
        with self._lock:
            if len(values):
                self._seen.append((values, scores))
                self._rows += len(values)
            if self._rows >= (FULL_SAMPLE if self._scale else FIRST_SAMPLE):
                self._review(*(np.concatenate(part) for part in zip(*self._seen, strict=True)))
            return self._scale

    def _review(self, values: Matrix, scores: Scores) -> None:
        if not self._scale or self._editions < 2 or not self._scale.covers(values):
            self._editions += 1
            sample = observed(self._columns, values, scores)
            self._scale = Scale(self._columns, sample, self._editions)
        if self._rows >= FULL_SAMPLE:
            self._seen, self._rows = [], 0
            self._rest = FULL_SAMPLE << min(self._editions, 10)
