"""The events that Redis has not counted yet, kept until it is back."""

from collections import OrderedDict
from collections.abc import Iterable

from shared_core.stages.windows.redis_events import Event


class Backlog:
    """Events by series, in order of arrival. It holds at most `max_events`."""

    def __init__(self, max_events: int) -> None:
        self._max_events, self._size = max_events, 0
        self._by_series: OrderedDict[str, list[Event]] = OrderedDict()

    def __len__(self) -> int:
        return self._size

    def add(self, events: Iterable[Event]) -> int:
        """Keep the events that were to be added. Returns how many older ones had to be dropped."""
        for event in events:
            if event.is_kept:
                self._by_series.setdefault(event.series, []).append(event.counted_late())
                self._size += 1
        return len(self.take_oldest(self._size - self._max_events))

    def take_series_of(self, events: Iterable[Event]) -> list[Event]:
        """Remove and return the events that the totals of `events` depend on."""
        if not self._size:
            return []
        taken = [late for event in events for late in self._by_series.pop(event.series, ())]
        self._size -= len(taken)
        return taken

    def take_oldest(self, count: int) -> list[Event]:
        """Remove and return up to `count` events, from the series that have waited longest."""
        taken: list[Event] = []
        while self._by_series and (wanted := count - len(taken)) > 0:
            series, events = next(iter(self._by_series.items()))
            taken += events[:wanted]
            del events[:wanted]
            if not events:
                del self._by_series[series]
        self._size -= len(taken)
        return taken
