"""Which windows a bundle's rules read."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shared_core.bundle.features import Windowed
from shared_core.stages.rules.tree import WINDOW

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


class Span(NamedTuple):
    name: str
    """As rules write it."""
    feature: Windowed
    seconds: float


def spans_in(names: Iterable[str], features: Sequence[Windowed]) -> list[Span]:
    """In the order of the columns of `Batch.counts`."""
    found = [parts for name in sorted(names) if (parts := re.fullmatch(f"(.+){WINDOW}", name))]
    return [
        Span(parts[0], feature, float(parts[2]) * _SECONDS[parts[3]])
        for feature in features
        for parts in found
        if parts[1] == feature.name
    ]
