"""The windows that a bundle reads, and where a batch holds their values."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shared_core.bundle.features import DURATION, Windowed, seconds_in
from shared_core.stages.parse.fields import Field

_SPAN = re.compile(rf"(.+)\[({DURATION})\]")
"""It repeats the grammar's limits on a window, which a name in backticks has not been through."""


class Span(NamedTuple):
    """A windowed feature, read over one length of time."""

    name: str
    """The feature's name if it has a `window`, or else as written in rules: `logins[60m]`."""
    feature: Windowed
    seconds: float
    slot: int


class WindowSlots(NamedTuple):
    """The slots of `Batch.values` that follow those of the record, if a bundle has windows."""

    counts: slice
    """One for each span."""
    since_loss: int
    """The seconds from the last event that the store lost until this record."""
    reused_id: int
    """1 if an earlier record had the same id and key, and other content."""
    action: int
    """The record's final action, for the windows that count it."""

    @classmethod
    def after(cls, spans: Sequence[Span]) -> "WindowSlots":
        end = spans[-1].slot + 1
        return cls(slice(spans[0].slot, end), end, end + 1, end + 2)


def spans_in(
    names: Iterable[str], features: Sequence[Windowed], fields: Sequence[Field]
) -> list[Span]:
    """Return the windows that are `fields`, and then the spans among `names`, in order of slot."""
    spans = [
        Span(field.name, field.feature, seconds_in(field.feature.window), field.slot)
        for field in fields
        if field.is_window
    ]
    matches = [parts for name in sorted(names) if (parts := _SPAN.fullmatch(name))]
    in_rules = [
        (parts, feature) for feature in features for parts in matches if parts[1] == feature.name
    ]
    return spans + [
        Span(parts[0], feature, seconds_in(parts[2]), slot)
        for slot, (parts, feature) in enumerate(in_rules, sum(field.width for field in fields))
    ]
