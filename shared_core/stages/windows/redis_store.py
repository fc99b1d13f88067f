"""The window store on Redis, which counts the records of all replicas in a single order."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec

from shared_core.stages.windows.store import MAX_EVENTS_PER_SERIES, Event
from shared_core.system.redis_connection import RedisConnection

KEY_FORMAT_VERSION = 1
EVENTS_PER_CALL = 128
"""Large batches are split, so that one call neither blocks Redis for long nor times out."""


class RedisStore:
    """A `Store` that all replicas share. `count.lua` does the counting inside Redis."""

    def __init__(self, connection: RedisConnection) -> None:
        self._connection = connection
        self._script = connection.client.register_script(
            Path(__file__).with_name("count.lua").read_text()
        )

    def count(self, events: Sequence[Event], add_events: bool) -> list[list[float]] | None:
        totals = []
        for start in range(0, len(events), EVENTS_PER_CALL):
            chunk = events[start : start + EVENTS_PER_CALL]
            keys = [
                f"laya:window:{KEY_FORMAT_VERSION}:{event.series}{suffix}"
                for event in chunk
                for suffix in ("", ":ids")
            ]
            arguments = msgspec.json.encode(chunk), int(add_events), MAX_EVENTS_PER_SERIES
            if (reply := self._connection.call(partial(self._script, keys, arguments))) is None:
                return None
            totals += [list(map(float, row)) for row in reply]
        return totals
