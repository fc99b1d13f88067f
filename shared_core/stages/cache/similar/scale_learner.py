"""Learning a scale from traffic, for a model that has no recorded statistics."""

from collections.abc import Sequence

import numpy as np

from shared_core.native.arrays import Matrix, Scores
from shared_core.stages.cache.similar.scale import Scale, ScaledColumn, sample_from_scores
from shared_core.system import forks

FIRST_SAMPLE_ROWS = 128
FULL_SAMPLE_ROWS = 1024


class ScaleLearner:
    """Fits a rough scale early, a better one soon after, and another if traffic leaves its range.

    Entries that were indexed under one scale are not found under the next, so refits are rare.
    """

    def __init__(self, columns: Sequence[ScaledColumn]) -> None:
        self._columns = columns
        self._scale: Scale | None = None
        self._generation = self._rows = self._rows_to_skip = 0
        self._sample_parts: list[tuple[Matrix, Scores]] = []
        self._lock = forks.data_lock()

    def should_skip(self, rows: int) -> bool:
        """Count `rows` against the pause between samples, and return whether to skip them.

        The pause gets longer after each refit.
        """
        self._rows_to_skip -= rows
        return self._rows_to_skip > 0

    def observe(self, values: Matrix, scores: Scores) -> Scale | None:
        """Add records that the model has scored to the sample, and return the latest scale."""
        with self._lock:
            if len(values):
                self._sample_parts.append((values, scores))
                self._rows += len(values)
            if self._rows >= (FULL_SAMPLE_ROWS if self._scale else FIRST_SAMPLE_ROWS):
                self._refit_if_needed(
                    *(np.concatenate(part) for part in zip(*self._sample_parts, strict=True))
                )
            return self._scale

    def _refit_if_needed(self, values: Matrix, scores: Scores) -> None:
        if not self._scale or self._generation < 2 or not self._scale.covers(values):
            self._generation += 1
            sample = sample_from_scores(self._columns, values, scores)
            self._scale = Scale(self._columns, sample, self._generation)
        if self._rows >= FULL_SAMPLE_ROWS:
            self._sample_parts, self._rows = [], 0
            self._rows_to_skip = FULL_SAMPLE_ROWS << min(self._generation, 10)
