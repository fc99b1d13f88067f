"""Stepping aside while a cache costs more than it saves."""

import logging
import time
from collections.abc import Callable
from typing import Any

from shared_core.arrays import Rows
from shared_core.batch import Batch
from shared_core.cache.seam import Cache, Score

log = logging.getLogger("laya_plugins")

STINT_ROWS = 2048
"""The cache is judged after each stint of so many rows, or of `FEWEST_CALLS`, if that is longer."""
FEWEST_CALLS = 8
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
        self._begin(aside=False, rows=warm_up_rows)

    def fill(self, batch: Batch, rows: Rows, on_miss: Score) -> None:
        count, start = len(rows), self._clock()
        if self._aside:
            on_miss(batch, rows)
        else:

            def timed(batch: Batch, rows: Rows) -> None:
                start = self._clock()
                on_miss(batch, rows)
                self._model_seconds += self._clock() - start
                self._model_calls += 1

            self._cache.fill(batch, rows, timed)
        if count:
            self._seconds += self._clock() - start
            self._calls += 1
            self._rows += count
            if self._rows >= self._length and self._calls >= FEWEST_CALLS:
                self._end_stint()

    def stats(self) -> dict[str, Any]:
        bypassed = self._bypassed + (self._rows if self._aside else 0)
        return self._cache.stats() | {"bypassed": bypassed, "bypassing": self._aside}

    def _begin(self, aside: bool, rows: float, is_trial: bool = False) -> None:
        self._aside, self._length, self._is_trial = aside, rows, is_trial
        self._rows = self._calls = self._model_calls = 0
        self._seconds = self._model_seconds = 0.0

    def _end_stint(self) -> None:
        rows = max(self._rows, 1)
        cost = max(self._seconds, 1e-9) / rows
        if not self._aside:
            self._trusted_rows -= rows
            in_doubt = self._trusted_rows <= 0 and not self._surely_pays()
            self._cached_cost = cost
            self._losses *= in_doubt
            self._begin(in_doubt, STINT_ROWS // 8 if in_doubt else STINT_ROWS, in_doubt)
            return
        self._bypassed += rows
        ratio = self._cached_cost / cost
        if self._is_trial and ratio > 1:
            # One loss may be a slow moment of the machine's, so the first absences are short.
            self._losses = min(self._losses + 1, 8)
            stints = min(4**self._losses, max((ratio - 1) / SPARE, 8))
            log.debug("the cache takes %.2f times the model's time, and steps aside", ratio)
            self._begin(aside=True, rows=stints * STINT_ROWS)
            return
        if self._is_trial:
            self._losses, self._trusted_rows = 0, rows / ratio / SPARE
        self._begin(aside=False, rows=STINT_ROWS)

    def _surely_pays(self) -> bool:
        """Whether it costs next to nothing, or the calls that it avoided whole cover its cost."""
        if not self._model_calls:
            return True
        overhead = self._seconds - self._model_seconds
        avoided = max(self._calls - self._model_calls, 0) * self._model_seconds / self._model_calls
        return overhead <= avoided + SPARE * self._model_seconds
