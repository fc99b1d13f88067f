"""A small hash of strings with atomic updates and one clock: in Redis, or in this process."""

import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

import msgspec

from shared_core.system.redis_connection import RedisConnection
from shared_core.system.redis_locator import RedisServer

_SCRIPT = """
local update, time = cjson.decode(ARGV[1]), redis.pcall("TIME")
-- An ACL may deny TIME. The caller's clock then serves.
local now, is_expected = time.err and ARGV[2] or string.format("%d.%06d", time[1], time[2]), true
for field, value in pairs(update.expect) do
    is_expected = is_expected and (redis.call("HGET", KEYS[1], field) or "") == value
end
if is_expected then
    for field, value in pairs(update.put) do redis.call("HSET", KEYS[1], field, value) end
    for _, field in ipairs(update.stamp) do redis.call("HSET", KEYS[1], field, now) end
    for _, field in ipairs(update.delete) do redis.call("HDEL", KEYS[1], field) end
end
return {now, redis.call("HGETALL", KEYS[1])}
"""


class Update(msgspec.Struct, frozen=True):
    """Changes that are made together, and only if every field of `expect` has its value."""

    put: dict[str, str] = {}
    stamp: list[str] = []
    """Fields that are set to the hash's time."""
    delete: list[str] = []
    expect: dict[str, str] = {}
    """An absent field has the value ""."""


class Contents(NamedTuple):
    now: float
    """The hash's time, in seconds. Replicas' own clocks may differ."""
    fields: dict[str, str]


class SharedHash(Protocol):
    def update(self, update: Update) -> Contents | None:
        """Apply an update, and return the contents after it, or None if they cannot be reached."""


class MemoryHash:
    """For a runtime without Redis. The caller serialises its updates."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock, self._fields = clock, dict[str, str]()

    def update(self, update: Update) -> Contents:
        now, fields = self.clock(), self._fields
        if all(fields.get(field, "") == value for field, value in update.expect.items()):
            fields |= update.put | dict.fromkeys(update.stamp, str(now))
            for field in update.delete:
                fields.pop(field, None)
        return Contents(now, dict(fields))


class RedisHash:
    def __init__(self, redis: RedisConnection, key: str) -> None:
        self._redis, self._key = redis, key

    def update(self, update: Update) -> Contents | None:
        def call(server: RedisServer) -> Contents:
            arguments = self._key, msgspec.json.encode(update), time.time()
            now, flat = server.client.eval(_SCRIPT, 1, *arguments)
            texts = [item.decode() for item in flat]
            return Contents(float(now), dict(zip(texts[::2], texts[1::2], strict=True)))

        return self._redis.call(call)
