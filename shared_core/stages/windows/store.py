"""Where windows keep their events: the seam, and the store in this process's memory."""

import bisect
import logging
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from shared_core.system import forks

log = logging.getLogger("laya_plugins")

MOST_A_SERIES = 10_000
"""Past this a series forgets its oldest, which bounds what one hot key can cost."""


class Event(NamedTuple):
    """One record, for one windowed feature."""

    series: str
    """A hash of the feature and of the record's key."""
    id: str
    time: float
    is_stamped: bool
    """If so it is never put before another, since replicas' clocks and calls race."""
    value: float | None
    """`None` if the record only looks."""
    is_summed: bool
    spans: Sequence[float]
    keep: float
    """How many seconds the series must reach back. It keeps the most that was ever asked."""


class Store(Protocol):
    def count(self, events: Sequence[Event], adds: bool) -> list[list[float]] | None:
        """For each event in turn, over each span: the total of those up to it, itself included.

        One whose id is in its series is that one, at its place. Unless it `adds`, each is counted
        as if it alone were added. `None` means that the store cannot be reached.
        """


@dataclass(slots=True)
class _Series:
    """By time, and then by arrival."""

    times: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    ids: list[str] = field(default_factory=list)
    keep: float = 0.0
    expires: float = 0.0


class MemoryStore:
    """Past `most_events`, it forgets the series that was added to longest ago."""

    def __init__(self, most_events: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._most, self._clock = most_events, clock
        self._series: dict[str, _Series] = {}
        self._queues: dict[float, OrderedDict[str, _Series]] = defaultdict(OrderedDict)
        """By how long they are kept, so that each queue is in the order of expiry."""
        self._lock = forks.data_lock()
        self.events = self.evictions = 0

    def count(self, events: Sequence[Event], adds: bool) -> list[list[float]]:
        with self._lock:
            totals = [self._count(event, adds) for event in events]
            self._evict()
        return totals

    def _count(self, event: Event, adds: bool) -> list[float]:
        own, at, more = self._series.get(event.series) or _Series(), event.time, 0.0
        if event.id in own.ids:
            end = own.ids.index(event.id) + 1
            at = own.times[end - 1]
        else:
            at = max(at, own.times[-1]) if event.is_stamped and own.times else at
            end, more = bisect.bisect_right(own.times, at), event.value or 0.0
        starts = [bisect.bisect_right(own.times, at - span, hi=end) for span in event.spans]
        totals = [(sum(own.values[s:end]) if event.is_summed else end - s) + more for s in starts]
        if adds and more:
            self._add(own, event, end, at)
        return totals

    def _add(self, own: _Series, event: Event, place: int, at: float) -> None:
        own.times.insert(place, at)
        own.values.insert(place, event.value or 0.0)
        own.ids.insert(place, event.id)
        self._queues[own.keep].pop(event.series, None)
        own.keep = max(own.keep, event.keep)
        own.expires = self._clock() + own.keep
        old = max(bisect.bisect_right(own.times, at - own.keep), len(own.ids) - MOST_A_SERIES)
        del own.times[:old], own.values[:old], own.ids[:old]
        self.events += 1 - old
        self._series[event.series] = self._queues[own.keep][event.series] = own

    def _evict(self) -> None:
        now = self._clock()
        for queue in self._queues.values():
            while queue and _first(queue).expires <= now:
                self._forget_first(queue)
        while self.events > self._most:
            if not self.evictions:
                log.error("windows are full (max_window_events), so some counts are too low")
            self.evictions += 1
            queues = filter(None, self._queues.values())
            self._forget_first(min(queues, key=lambda own: _first(own).expires - _first(own).keep))

    def _forget_first(self, queue: OrderedDict[str, _Series]) -> None:
        self.events -= len(self._series.pop(queue.popitem(last=False)[0]).ids)


def _first(queue: OrderedDict[str, _Series]) -> _Series:
    return next(iter(queue.values()))
