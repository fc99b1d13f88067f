"""The window store that keeps events in this process's memory."""

import logging
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from shared_core.native.arrays import Matrix
from shared_core.stages.windows.store import ADD, EVENT, FILL, READ, Events, Group
from shared_core.system import forks

if TYPE_CHECKING:
    from shared_core.stages.windows.table import EventTable

log = logging.getLogger("laya_plugins")


class MemoryStore:
    """A `Store` in memory. Beyond `max_events`, it evicts the events that arrived first."""

    is_remote = False

    def __init__(self, max_events: int) -> None:
        self._max_events = max_events
        self.tables: dict[str, EventTable] = {}
        """By the name of their group."""
        self.lock = forks.data_lock()
        self.lost_at, self.evictions = -math.inf, 0

    @property
    def events(self) -> int:
        return sum(map(len, self.tables.values()))

    def prepare(self, group: Group) -> None:
        import shared_core.stages.windows.table  # noqa: F401  (its kernels are slow to load)

        self.count([Events(group, READ, np.zeros(0, EVENT), np.zeros((0, len(group.measures))))])

    def count(self, parts: Sequence[Events]) -> list[Matrix]:
        with self.lock:
            results = [self._table(p.group).count(p, p.mode in (ADD, FILL)) for p in parts]
            added = (p.records for p in parts if p.mode in (ADD, FILL) and len(p.records))
            if (records := next(added, None)) is not None:
                self._drop_oldest(now=float(records[-1]["arrived"]))
        return results

    def _table(self, group: Group) -> "EventTable":
        if group.name not in self.tables:
            from shared_core.stages.windows.table import EventTable

            self.tables[group.name] = EventTable()
        return self.tables[group.name]

    def _drop_oldest(self, now: float) -> None:
        for name, table in list(self.tables.items()):
            table.drop_oldest(now)
            if not len(table) and table.last_arrival > -math.inf:
                del self.tables[name]
        while (excess := self.events - self._max_events) > 0:
            largest = max(self.tables.values(), key=len)
            evicted = min(excess, len(largest))
            self.lost_at = max(self.lost_at, largest.drop_oldest(now, evicted))
            if not self.evictions:
                log.error(
                    "the window store is full and drops its oldest events, so windows that reach "
                    "back to them are flagged `incomplete`; raise max_window_events"
                )
            self.evictions += evicted
