"""What a window store is asked, and its interface. Both stores give the same answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple, Protocol

import numpy as np

from shared_core.native.arrays import Matrix, Records

AGGREGATES: Final = ("count", "sum", "mean", "min", "max", "distinct", "since_last")

# What a store does with an event:
ADD: Final = 0  # return its values, and keep it
READ: Final = 1  # return the values that `ADD` would
WHAT_IF: Final = 2  # as `READ`, but it takes the place of any event with the same id
FILL: Final = 3  # only keep it

SUM_SCALE: Final = 2.0**-32
"""Amounts are added at this scale, so that no partial sum overflows."""
SCHEMA_BITS: Final = 16

EVENT: Final = np.dtype(
    [
        ("key", np.uint64),
        ("id", np.uint64),
        # A hash of the whole record. The lowest `SCHEMA_BITS` identify the fields that it had.
        ("content", np.uint64),
        ("more_content", np.uint64),
        ("time", np.float64),
        ("arrived", np.float64),  # by the server's clock
    ],
    align=True,
)


class Measure(NamedTuple):
    """A number that each record may contribute, such as its amount if it was a refund."""

    name: str
    is_distinct: bool
    """Whether the number is the hash of a value, which is only compared with others."""


class View(NamedTuple):
    """One aggregate of a measure, over the records of the same key in `(time - seconds, time]`."""

    name: str
    measure: int
    aggregate: str
    seconds: float
    has_current: bool


@dataclass(frozen=True, eq=False)
class Group:
    """The windows that share their key, id and time. A record is one event for all of them.

    Each name is a digest of a definition, so two bundle versions share what they define alike.
    """

    name: str
    has_server_time: bool
    """If so, an event is never placed before an earlier one, because replicas' clocks differ."""
    retention: float
    """How many seconds of events to keep. A store uses the largest value that it has seen."""
    measures: tuple[Measure, ...]
    views: tuple[View, ...]


class ReleasedSeries(NamedTuple):
    """Where format 1 in Redis has some events' history, which was a series for each feature."""

    measures: tuple[int, ...]
    ids: Sequence[str]
    names: Sequence[tuple[str, ...]]
    """For each event, the series of each of `measures`."""


class Events(NamedTuple):
    """Some records' events in one group, in order of arrival."""

    group: Group
    mode: int
    records: Records
    amounts: Matrix
    """`[events, measures]`, with NaN where a record does not count."""
    released_series: Callable[[], ReleasedSeries] | None = None


class Store(Protocol):
    """Keeps events, and computes their windows."""

    is_remote: bool
    """Whether `count` can wait on the network."""

    @property
    def lost_at(self) -> float:
        """The time up to which some events are absent, in seconds since 1970, or -inf."""

    def prepare(self, group: Group) -> None:
        """Do now whatever would slow down the first `count` of this group."""

    def count(self, parts: Sequence[Events]) -> list[Matrix] | None:
        """Return `[events, views + 1]` for each part, or None if the store cannot be reached.

        An event sees those that arrived before it and are not later in time. The last column is 1
        if the event reuses an id, 0 if not, and NaN if its key could not be read.

        An event with the id, key and content of an earlier one is a retry. It is not added again,
        and gets the values that it got then. Contents cannot be compared if the records had
        different fields, so the same time is then enough.

        Raises:
            Overloaded: Too many events are waiting for the store. None of these was counted.
            Unavailable: The store is closed.
        """
