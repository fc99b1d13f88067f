"""The interface of a window store, and the store that keeps events in this process's memory."""

import bisect
import logging
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from shared_core.system import forks

log = logging.getLogger("laya_plugins")

MAX_EVENTS_PER_SERIES = 10_000
"""Beyond this limit a series drops its oldest events, which bounds the cost of one hot key."""


class Event(NamedTuple):
    """One record's contribution to one windowed feature."""

    series: str
    """A hash of the feature and of the record's key."""
    id: str
    time: float
    has_server_time: bool
    """Whether `time` is from the server's clock and not from the record.

    Such an event is never placed before an existing one, because replicas' clocks differ and their
    calls race.
    """
    value: float | None
    """`None` if the record reads the totals without adding to them."""
    is_summed: bool
    spans: Sequence[float]
    retention: float
    """How many seconds of history the series must keep. A series uses the largest value seen."""


class Store(Protocol):
    """Keeps the events of windowed features, and computes their totals."""

    is_remote: bool
    """Whether `count` can wait on the network."""

    @property
    def lost_at(self) -> float:
        """The time before which some events are absent, in seconds since 1970, or 0."""

    def count(self, events: Sequence[Event], add_events: bool) -> list[list[float]] | None:
        """Return, for each event in order, its total over each span, including the event itself.

        An event whose id is already in its series is a retry: it is not added again, and its totals
        end at the original's position. If `add_events` is false, nothing is stored, and each event
        is counted as if it were the only one added. Returns `None` if the store cannot be reached.

        Raises:
            Overloaded: Too many events are waiting for the store. None of these was counted.
            Unavailable: The store is closed.
        """


@dataclass(slots=True)
class _Series:
    """The events of one feature and key, ordered by time and then by arrival."""

    times: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    ids: list[str] = field(default_factory=list)
    retention: float = 0.0
    expires_at: float = 0.0


class MemoryStore:
    """A `Store` in memory. Beyond `max_events`, it evicts the least recently updated series."""

    is_remote, lost_at = False, 0.0

    def __init__(self, max_events: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._max_events, self._clock = max_events, clock
        self._series: dict[str, _Series] = {}
        self._queues: dict[float, OrderedDict[str, _Series]] = defaultdict(OrderedDict)
        """The series, grouped by retention so that each queue is in order of expiry."""
        self._lock = forks.data_lock()
        self.events = self.evictions = 0

    def count(self, events: Sequence[Event], add_events: bool) -> list[list[float]]:
        with self._lock:
            totals = [self._count(event, add_events) for event in events]
            self._evict()
        return totals

    def _count(self, event: Event, add_events: bool) -> list[float]:
        series, event_time, increment = self._series.get(event.series) or _Series(), event.time, 0.0
        if event.id in series.ids:
            end = series.ids.index(event.id) + 1
            event_time = series.times[end - 1]
        else:
            event_time = (
                max(event_time, series.times[-1])
                if event.has_server_time and series.times
                else event_time
            )
            end, increment = bisect.bisect_right(series.times, event_time), event.value or 0.0
        starts = [
            bisect.bisect_right(series.times, event_time - span, hi=end) for span in event.spans
        ]
        totals = [
            (sum(series.values[start:end]) if event.is_summed else end - start) + increment
            for start in starts
        ]
        if add_events and increment:
            self._add(series, event, end, event_time)
        return totals

    def _add(self, series: _Series, event: Event, position: int, event_time: float) -> None:
        series.times.insert(position, event_time)
        series.values.insert(position, event.value or 0.0)
        series.ids.insert(position, event.id)
        self._queues[series.retention].pop(event.series, None)
        series.retention = max(series.retention, event.retention)
        series.expires_at = self._clock() + series.retention
        dropped = max(
            bisect.bisect_right(series.times, event_time - series.retention),
            len(series.ids) - MAX_EVENTS_PER_SERIES,
        )
        del series.times[:dropped], series.values[:dropped], series.ids[:dropped]
        self.events += 1 - dropped
        self._series[event.series] = self._queues[series.retention][event.series] = series

    def _evict(self) -> None:
        now = self._clock()
        for queue in self._queues.values():
            while queue and _oldest(queue).expires_at <= now:
                self._drop_oldest(queue)
        while self.events > self._max_events:
            if not self.evictions:
                log.error(
                    "the window store is full, so some counts are too low; raise max_window_events"
                )
            self.evictions += 1
            queues = filter(None, self._queues.values())
            self._drop_oldest(
                min(queues, key=lambda q: _oldest(q).expires_at - _oldest(q).retention)
            )

    def _drop_oldest(self, queue: OrderedDict[str, _Series]) -> None:
        self.events -= len(self._series.pop(queue.popitem(last=False)[0]).ids)


def _oldest(queue: OrderedDict[str, _Series]) -> _Series:
    return next(iter(queue.values()))
