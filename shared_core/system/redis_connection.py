"""A connection to Redis or Valkey that no request waits for while it is failing."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from shared_core.api.errors import BundleError
from shared_core.api.extras import require
from shared_core.api.settings import Settings
from shared_core.system.tasks import PeriodicTask

log = logging.getLogger("laya_plugins")

Result = TypeVar("Result")

POLL_SECONDS = 0.02
PROBE_SECONDS = 0.25
SPARE_SHARE = 0.5
MOST_WAITING = 256
"""Calls that wait to be made in the background. Past it the oldest are dropped."""


class RedisConnection:
    """After a failure it is down, until a probe in the background succeeds."""

    def __init__(self, settings: Settings) -> None:
        require("redis", "redis")
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        seconds = settings.redis_timeout_ms / 1000
        try:
            self.client: Any = redis.Redis.from_url(
                str(settings.redis_url),
                socket_timeout=seconds,
                socket_connect_timeout=seconds,
                retry=Retry(NoBackoff(), 0),
                protocol=2,
            )
            self.client.connection_pool.make_connection()  # which tries its options, and no socket
        except (ValueError, TypeError):  # its text could show the password
            raise BundleError("setting redis_url: write it as redis://HOST:PORT/0") from None
        self._errors = redis.RedisError, OSError
        self.is_up, self.failures, self._failed_at = True, 0, -math.inf
        self._waiting: deque[Callable[[], object]] = deque(maxlen=MOST_WAITING)
        self._task = PeriodicTask("laya-redis", self._poll)
        self._room = -math.inf, True
        self.call(self._probe)

    def call(self, function: Callable[[], Result]) -> Result | None:
        """`None` if it is down, or fails now."""
        if not self.is_up:
            self._task.start()
            return None
        try:
            return function()
        except self._errors as error:
            self._failed_at = time.monotonic()
            was_up, self.is_up = self.is_up, False
            if was_up:
                log.error("Redis is down, so windows are missing and no cache is shared: %s", error)
            self.failures += 1
            self._task.start()
            return None

    def call_later(self, function: Callable[[], object]) -> None:
        self._waiting.append(function)
        self._task.start()

    def has_room(self) -> bool:
        """For what can be done without. The rest of its memory is left to the windows."""
        if (now := time.monotonic()) - self._room[0] > PROBE_SECONDS:
            calls = self.client.pipeline(transaction=False).info("memory")
            [memory] = calls.execute(raise_on_error=False)  # a user may be denied INFO
            most = isinstance(memory, dict) and memory.get("maxmemory")
            self._room = now, not most or memory["used_memory"] < SPARE_SHARE * most
        return self._room[1]

    def close(self) -> None:
        """After making the calls that wait."""
        self._task.stop()
        self._make_waiting_calls()
        self.client.close()

    def _probe(self) -> None:
        self.client.set("laya:probe", 1, px=1000)  # one that is full or read-only answers a ping

    def _make_waiting_calls(self) -> None:
        while self._waiting:
            self.call(self._waiting.popleft())

    def _poll(self) -> float:
        self._make_waiting_calls()
        if not self.is_up and time.monotonic() - self._failed_at >= PROBE_SECONDS:
            try:
                self._probe()
            except self._errors:
                self._failed_at = time.monotonic()
                return POLL_SECONDS
            self.is_up = True
            log.warning("Redis is back")
        return POLL_SECONDS
