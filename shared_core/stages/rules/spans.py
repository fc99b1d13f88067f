"""Finds the windows, such as `logins[60m]`, that a bundle's rules read."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shared_core.bundle.features import Windowed

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_SPAN = re.compile(r"(.+)\[([1-9][0-9]{0,8})([smhd])\]")
"""It repeats the grammar's limits on a window, which a name in backticks has not been through."""


class Span(NamedTuple):
    """A windowed feature, read over one length of time."""

    name: str
    """The name as written in rules, such as `logins[60m]`."""
    feature: Windowed
    seconds: float


def spans_in(names: Iterable[str], features: Sequence[Windowed]) -> list[Span]:
    """Return the spans among `names`, in the order of the columns of `Batch.counts`."""
    matches = [parts for name in sorted(names) if (parts := _SPAN.fullmatch(name))]
    return [
        Span(parts[0], feature, float(parts[2]) * _SECONDS_PER_UNIT[parts[3]])
        for feature in features
        for parts in matches
        if parts[1] == feature.name
    ]
