"""Stepping aside while a cache costs more than it saves."""

import logging
import time
from collections.abc import Callable
from typing import Any

from shared_core.native.arrays import Rows
from shared_core.stages.batch import Batch
from shared_core.stages.cache.base import Cache, Score

log = logging.getLogger("laya_plugins")

STINT_ROWS = 2048
"""The cache is judged after each stint of so many rows, or of `FEWEST_CALLS`, if that is longer."""
FEWEST_CALLS = 8
TRIAL_ROWS = 256
SPARE = 0.02
"""The share of time that may go on finding out whether the other way is faster."""


class Bypass:
    """Times a cache, and at times the bare model, and gives most rows to the faster.

    It takes no lock: a count that threads lose only moves the end of a stint.
    """

    def __init__(
        self, cache: Cache, warm_up_rows: int, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._cache = cache
        self._clock = clock
        self._bypassed = self._losses = 0
        self._cached_cost = 0.0
        """Seconds a row, in the cache's last stint."""
        self._trusted_rows = 0.0
        """How many more rows the cache gets for having won."""
        self._aside_rows = 0
        """How many more go straight to the model, untimed."""
        self._begin(warm_up_rows)

    def fill(self, batch: Batch, rows: Rows, on_miss: Score) -> None:
        if self._aside_rows > 0:
            self._aside_rows -= len(rows)
            on_miss(batch, rows)
            return
        count, start = len(rows), self._clock()
        if self._is_trial:
            on_miss(batch, rows)
        else:

            def timed(batch: Batch, rows: Rows) -> None:
                start = self._clock()
                on_miss(batch, rows)
                self._model_seconds += self._clock() - start
                self._model_calls += 1
                self._model_rows += len(rows)

            self._cache.fill(batch, rows, timed)
        if count:
            self._seconds += self._clock() - start
            self._calls += 1
            self._rows += count
            if self._rows >= self._length and self._calls >= FEWEST_CALLS:
                self._end_stint()

    def stats(self) -> dict[str, Any]:
        bypassed = self._bypassed - self._aside_rows
        return self._cache.stats() | {"bypassed": bypassed, "bypassing": self._aside_rows > 0}

    def _begin(self, rows: int, is_trial: bool = False) -> None:
        """A stint of the cache, or a trial of the bare model."""
        self._length, self._is_trial = rows, is_trial
        self._rows = self._calls = self._model_calls = self._model_rows = 0
        self._seconds = self._model_seconds = 0.0

    def _end_stint(self) -> None:
        rows = max(self._rows, 1)
        cost, is_in_doubt = max(self._seconds, 1e-9) / rows, False
        self._trusted_rows -= rows
        if self._is_trial:
            self._bypassed += rows
            self._judge(self._cached_cost / cost)
        elif self._surely_pays():
            self._losses = 0
        elif self._model_rows > (1 - SPARE) * rows:  # it has hardly hit, so no trial is needed
            self._judge(self._seconds / max(self._model_seconds, 1e-9))
        else:
            self._cached_cost, is_in_doubt = cost, self._trusted_rows <= 0
        self._begin(TRIAL_ROWS if is_in_doubt else STINT_ROWS, is_in_doubt)

    def _judge(self, ratio: float) -> None:
        """`ratio` is the time with the cache over the time without."""
        if ratio <= 1:
            self._losses, self._trusted_rows = 0, TRIAL_ROWS / max(ratio, SPARE) / SPARE
            return
        # One loss may be a slow moment of the machine's, so the first absences are short.
        self._losses = min(self._losses + 1, 8)
        rows = int(STINT_ROWS * min(16**self._losses, max((ratio - 1) / SPARE, 8)))
        self._aside_rows += rows
        self._bypassed += rows
        log.debug("the cache takes %.2f times the model's time, and steps aside", ratio)

    def _surely_pays(self) -> bool:
        """Whether it costs next to nothing, or the calls that it avoided whole cover its cost."""
        if not self._model_calls:
            return True
        overhead = self._seconds - self._model_seconds
        avoided = max(self._calls - self._model_calls, 0) * self._model_seconds / self._model_calls
        return overhead <= avoided + SPARE * self._model_seconds
