"""The results of comparing a candidate, as counts that can be added up over replicas."""

import math
from collections import Counter, deque
from itertools import accumulate

from shared_core.api.settings import Settings

Tally = Counter[str]
"""Counts since a rollout began.

Of records: "compared", "errors" and "disagreement". Of samples: "timed", "slow", and a histogram of
the candidate's slowdown, whose keys `slowdown_bucket` gives.
"""

WINDOW_RECORDS = 2000
WINDOW_TIMINGS = 100
BUCKETS_PER_DOUBLING = 8
_BUCKET = "slowdown "


def slowdown_bucket(ratio: float) -> str:
    return f"{_BUCKET}{round(BUCKETS_PER_DOUBLING * math.log2(ratio))}"


def measurements(records: Tally, timings: Tally) -> dict[str, float]:
    """Return the candidate's error rate, its disagreement rate and its median slowdown."""
    rates = {key: records[key] / max(records["compared"], 1) for key in ("errors", "disagreement")}
    buckets = sorted(int(key.removeprefix(_BUCKET)) for key in timings if key.startswith(_BUCKET))
    below = accumulate(timings[f"{_BUCKET}{bucket}"] for bucket in buckets)
    upper_half = (b for b, n in zip(buckets, below, strict=True) if 2 * n >= timings["timed"])
    return rates | {"slowdown": 2 ** (next(upper_half, -math.inf) / BUCKETS_PER_DOUBLING)}


class _Window:
    """The counts since the latest reading that is at least `size` counts of `key` ago."""

    def __init__(self, key: str, size: int) -> None:
        self._key, self._size, self._readings = key, size, deque([Tally()])
        self.counts = Tally()

    def add_reading(self, totals: Tally) -> None:
        key, readings = self._key, self._readings
        if not totals >= readings[-1]:  # Redis has lost some
            readings = self._readings = deque([Tally()])
        if totals[key] > readings[-1][key]:
            readings.append(totals)
        while len(readings) > 1 and totals[key] - readings[1][key] >= self._size:
            readings.popleft()
        self.counts = totals - readings[0]


class RecentResults:
    """Judges a candidate on about the last `WINDOW_RECORDS` and `WINDOW_TIMINGS`."""

    def __init__(self) -> None:
        self.totals = Tally()
        self._records = _Window("compared", WINDOW_RECORDS)
        self._timings = _Window("timed", WINDOW_TIMINGS)

    def add_reading(self, totals: Tally) -> None:
        """Take the totals of all replicas, as they are now."""
        self.totals = totals
        self._records.add_reading(totals)
        self._timings.add_reading(totals)

    def measurements(self) -> dict[str, float]:
        return measurements(self._records.counts, self._timings.counts)

    def exceeded_limit(self, settings: Settings, standard_errors: float) -> str | None:
        """Describe a limit that the candidate exceeds by more than `standard_errors`, if any."""
        measured, records, timings = self.measurements(), self._records.counts, self._timings.counts
        limits = {
            "errors": settings.max_candidate_errors,
            "disagreement": settings.max_candidate_disagreement,
        }
        for name, limit in limits.items():
            if _exceeds(limit, records[name], records["compared"], standard_errors):
                return (
                    f"{name} {measured[name]:.1%} of {records['compared']} records, "
                    f"over the limit of {limit:.1%}"
                )
        if _exceeds(0.5, timings["slow"], timings["timed"], standard_errors):
            limit = settings.max_candidate_slowdown
            return f"slowdown {measured['slowdown']:.1f} times, over the limit of {limit:g}"
        return None


def _exceeds(limit: float, occurrences: float, count: int, standard_errors: float) -> bool:
    """Return whether `occurrences / count` is above `limit` by more than `standard_errors`."""
    return occurrences > limit * count + standard_errors * math.sqrt(limit * (1 - limit) * count)
