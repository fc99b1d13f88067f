"""Skipping a cache while it costs more time than it saves."""

import logging
import time
from collections.abc import Callable
from typing import Any

from shared_core.native.arrays import Rows
from shared_core.stages.batch import Batch
from shared_core.stages.cache.base import Cache, Score

log = logging.getLogger("laya_plugins")

PERIOD_ROWS = 2048
"""The cache is evaluated after each period of this many rows and at least `MIN_CALLS` calls."""
MIN_CALLS = 8
TRIAL_ROWS = 256
"""The length of a trial, a period in which the model is timed without the cache."""
MAX_OVERHEAD = 0.02
"""The share of time that may be spent on measuring whether the other path is faster."""


class Bypass:
    """Times a cache, and occasionally the model alone, and sends most rows to the faster one.

    It takes no lock: if threads lose a counter update, that only moves the end of a period.
    """

    def __init__(
        self, cache: Cache, warm_up_rows: int, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._cache = cache
        self._clock = clock
        self._bypassed = self._losses_in_a_row = 0
        self._cached_cost = 0.0
        """Seconds per row in the last period that used the cache."""
        self._rows_until_trial = 0.0
        """How many more rows use the cache before the next trial, because it won the last one."""
        self.rows_to_bypass = 0
        """How many more rows go straight to the model, without being timed."""
        self._start_period(warm_up_rows)

    def fill(self, batch: Batch, rows: Rows, on_miss: Score) -> None:
        if self.rows_to_bypass > 0:
            self.rows_to_bypass -= len(rows)
            on_miss(batch, rows)
            return
        count, start = len(rows), self._clock()
        if self._is_trial:
            on_miss(batch, rows)
        else:

            def timed_on_miss(batch: Batch, rows: Rows) -> None:
                start = self._clock()
                on_miss(batch, rows)
                self._model_seconds += self._clock() - start
                self._model_calls += 1
                self._model_rows += len(rows)

            self._cache.fill(batch, rows, timed_on_miss)
        if count:
            self._seconds += self._clock() - start
            self._calls += 1
            self._rows += count
            if self._rows >= self._period_rows and self._calls >= MIN_CALLS:
                self._end_period()

    def stats(self) -> dict[str, Any]:
        bypassed = self._bypassed - self.rows_to_bypass
        return self._cache.stats() | {"bypassed": bypassed, "bypassing": self.rows_to_bypass > 0}

    def _start_period(self, rows: int, is_trial: bool = False) -> None:
        """Start timing the cache or, if `is_trial`, the model without the cache."""
        self._period_rows, self._is_trial = rows, is_trial
        self._rows = self._calls = self._model_calls = self._model_rows = 0
        self._seconds = self._model_seconds = 0.0

    def _end_period(self) -> None:
        rows = max(self._rows, 1)
        cost, needs_trial = max(self._seconds, 1e-9) / rows, False
        self._rows_until_trial -= rows
        if self._is_trial:
            self._bypassed += rows
            self._choose_path(self._cached_cost / cost)
        elif self._is_clearly_worthwhile():
            self._losses_in_a_row = 0
        elif self._model_rows > (1 - MAX_OVERHEAD) * rows:  # few hits: no trial needed
            self._choose_path(self._seconds / max(self._model_seconds, 1e-9))
        else:
            self._cached_cost, needs_trial = cost, self._rows_until_trial <= 0
        self._start_period(TRIAL_ROWS if needs_trial else PERIOD_ROWS, needs_trial)

    def _choose_path(self, ratio: float) -> None:
        """Choose the path for the next rows. `ratio` is time with the cache / time without it."""
        if ratio <= 1:
            self._losses_in_a_row, self._rows_until_trial = (
                0,
                TRIAL_ROWS / max(ratio, MAX_OVERHEAD) / MAX_OVERHEAD,
            )
            return
        # One loss may only mean that the machine was busy, so the first bypasses are short.
        self._losses_in_a_row = min(self._losses_in_a_row + 1, 8)
        rows = int(PERIOD_ROWS * min(16**self._losses_in_a_row, max((ratio - 1) / MAX_OVERHEAD, 8)))
        self.rows_to_bypass += rows
        self._bypassed += rows
        log.debug("bypassing the cache: it takes %.2f times as long as the model alone", ratio)

    def _is_clearly_worthwhile(self) -> bool:
        """Whether the cache's overhead is negligible, or is covered by the model calls it saved."""
        if not self._model_calls:
            return True
        overhead = self._seconds - self._model_seconds
        seconds_saved = (
            max(self._calls - self._model_calls, 0) * self._model_seconds / self._model_calls
        )
        return overhead <= seconds_saved + MAX_OVERHEAD * self._model_seconds
