"""Windows on Redis, where every replica's records are counted in one order."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec

from shared_core.stages.windows.store import MOST_A_SERIES, Event
from shared_core.system.redis_connection import RedisConnection

FORMAT = 1
STEP_EVENTS = 128
"""So that a long batch neither holds Redis nor runs into the timeout."""


class RedisStore:
    def __init__(self, link: RedisConnection) -> None:
        self._link = link
        self._script = link.client.register_script(
            Path(__file__).with_name("count.lua").read_text()
        )

    def count(self, events: Sequence[Event], adds: bool) -> list[list[float]] | None:
        totals = []
        for start in range(0, len(events), STEP_EVENTS):
            some = events[start : start + STEP_EVENTS]
            keys = [
                f"laya:window:{FORMAT}:{own.series}{end}" for own in some for end in ("", ":ids")
            ]
            arguments = msgspec.json.encode(some), int(adds), MOST_A_SERIES
            if (found := self._link.call(partial(self._script, keys, arguments))) is None:
                return None
            totals += [list(map(float, own)) for own in found]
        return totals
