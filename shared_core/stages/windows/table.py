"""`EventTable`: one group's events in memory, as the arrays that `kernels` works on."""

import math
import secrets
import weakref
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shared_core.native.arrays import Matrix, Records
from shared_core.stages.windows import kernels
from shared_core.stages.windows.index_kernels import ENTRY, copy_live
from shared_core.stages.windows.kernels import NEXT, OLDEST, UNANSWERED, USED_ENTRIES
from shared_core.stages.windows.store import AGGREGATES, EVENT, Events, Group
from shared_core.stages.windows.tree_kernels import MAX_DEPTH, NODE

FIRST_CAPACITY = 256
MAX_INDEX_LOAD = 0.7
_ARRAYS = ("events", "nodes", "answers", "index", "state")


class EventTable:
    """It has a column for each measure and view that any version of the bundle has asked for.

    Events leave in order of arrival. Use it from one thread at a time.
    """

    def __init__(self) -> None:
        self.events = np.zeros(FIRST_CAPACITY, EVENT)
        self.nodes = np.zeros((0, FIRST_CAPACITY), NODE)
        self.answers = np.zeros((FIRST_CAPACITY, 1))
        self.index = np.zeros(FIRST_CAPACITY, ENTRY)
        self.state = np.array([0, 0, 0, secrets.randbits(63)], np.int64)
        self.retention, self.last_arrival = 0.0, -math.inf
        self._measures: list[str] = []
        self._views: list[str] = []
        self._salts = np.zeros(0, np.uint64)
        self._layouts: weakref.WeakKeyDictionary[Group, tuple[Records, Records]]
        self._layouts = weakref.WeakKeyDictionary()
        self._path = np.empty(MAX_DEPTH, np.int64)

    def __len__(self) -> int:
        return int(self.state[NEXT] - self.state[OLDEST])

    def count(self, part: Events, keeps: bool) -> Matrix:
        """Do `Store.count` for one part. `keeps` says whether its mode adds events."""
        group, records = part.group, part.records
        layout = self._layouts.get(group) or self._add_columns(group)
        if keeps and len(records):
            self._make_room(len(records), entries_each=3 + 2 * len(group.measures))
            self.last_arrival = max(self.last_arrival, records[-1]["arrived"])
        results = np.empty((len(records), len(group.views) + 1))
        kernels.count(
            *layout,
            group.has_server_time,
            part.mode,
            records,
            part.amounts,
            results,
            self.events,
            self.nodes,
            self.answers,
            self.index,
            self.state,
            self._path,
        )
        return results

    def drop_oldest(self, now: float, at_least: int = 0) -> float:
        """Drop the events that are past the retention, and more if need be to drop `at_least`.

        Returns the latest time among those further events, or -inf.
        """
        if self.last_arrival <= (arrived_by := now - self.retention):
            self.state[OLDEST] = self.state[NEXT]
        arrays = self._salts, self.events, self.nodes, self.index, self.state, self._path
        return kernels.drop_oldest(arrived_by, at_least, *arrays)

    def contents(self) -> dict[str, NDArray[Any]]:
        """Return a copy of everything in the table."""
        return {name: getattr(self, name).copy() for name in _ARRAYS} | {
            "measures": np.array(self._measures, str),
            "views": np.array(self._views, str),
            "seconds": np.array([self.retention, self.last_arrival]),
        }

    @classmethod
    def from_contents(cls, contents: dict[str, NDArray[Any]]) -> Self:
        """Rebuild a table. Raises `ValueError` or `KeyError` if the arrays do not fit together."""
        table = cls()
        for name in _ARRAYS:  # a file does not keep the alignment of a dtype
            setattr(
                table, name, np.ascontiguousarray(contents[name]).view(getattr(table, name).dtype)
            )
        table._measures, table._views = contents["measures"].tolist(), contents["views"].tolist()
        table._salts = np.array(list(map(_salt, table._measures)), np.uint64)
        table.retention, table.last_arrival = contents["seconds"].tolist()
        ring = len(table.events)
        shapes = (len(table._measures), ring), (ring, 1 + len(table._views)), (4,)
        if (table.nodes.shape, table.answers.shape, table.state.shape) != shapes:
            raise ValueError("its arrays have inconsistent shapes")
        return table

    def _add_columns(self, group: Group) -> tuple[Records, Records]:
        self.retention, ring = max(self.retention, group.retention), len(self.events)
        if measures := [m.name for m in group.measures if m.name not in self._measures]:
            added = np.zeros((len(measures), ring), NODE)
            added["time"] = self.events["time"]
            self.nodes = np.concatenate([self.nodes, added], dtype=NODE)
            self._measures += measures
            self._salts = np.array(list(map(_salt, self._measures)), np.uint64)
        if views := [view.name for view in group.views if view.name not in self._views]:
            self.answers = np.hstack([self.answers, np.full((ring, len(views)), UNANSWERED)])
            self._views += views
        measure_rows = [
            (self._measures.index(name), _salt(name), is_distinct)
            for name, is_distinct in group.measures
        ]
        view_rows = [
            (1 + self._views.index(name), measure, AGGREGATES.index(aggregate), *rest)
            for name, measure, aggregate, *rest in group.views
        ]
        layout = np.array(measure_rows, kernels.MEASURE), np.array(view_rows, kernels.VIEW)
        self._layouts[group] = layout
        return layout

    def _make_room(self, events: int, entries_each: int) -> None:
        while len(self) + events > len(self.events):
            # An event's place in a ring of twice the length is its old place in one of the halves.
            self.events, self.nodes = np.tile(self.events, 2), np.tile(self.nodes, (1, 2))
            self.answers = np.tile(self.answers, (2, 1))
        new_entries, oldest = events * entries_each, self.state[OLDEST]
        if self.state[USED_ENTRIES] + new_entries > MAX_INDEX_LOAD * len(self.index):
            live = np.count_nonzero((self.index["event"] >= oldest) & (self.index["hash"] != 0))
            index = np.zeros(1 << int(2 * (live + new_entries)).bit_length(), ENTRY)
            copy_live(self.index, index, oldest)
            self.index, self.state[USED_ENTRIES] = index, live


def _salt(measure: str) -> int:
    return int(measure[:16], 16)
