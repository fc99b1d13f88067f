"""A connection to Redis or Valkey, which requests skip while the server is failing."""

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
CACHE_MEMORY_SHARE = 0.5
MAX_PENDING_CALLS = 256
"""The most calls that may wait for the background task. Beyond it, the oldest are dropped."""


class RedisConnection:
    """A Redis client with a circuit breaker.

    After a failure, the connection counts as down until a background probe succeeds.
    """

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
            self.client.connection_pool.make_connection()  # checks the options, without connecting
        except (ValueError, TypeError):  # not quoted, because it could contain the password
            raise BundleError("setting redis_url: write it as redis://HOST:PORT/0") from None
        self._errors = redis.RedisError, OSError
        self.is_up, self.failures, self._failed_at = True, 0, -math.inf
        self._pending: deque[Callable[[], object]] = deque(maxlen=MAX_PENDING_CALLS)
        self._task = PeriodicTask("laya-redis", self._poll)
        self._last_memory_check = -math.inf, True
        self.call(self._probe)

    def call(self, function: Callable[[], Result]) -> Result | None:
        """Return `function()`, which uses `client`, or None if Redis is down or the call fails."""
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
        """Queue a call for the background task."""
        self._pending.append(function)
        self._task.start()

    def has_room(self) -> bool:
        """Return whether Redis has memory to spare for optional data, such as cached scores.

        That is so while it uses less than `CACHE_MEMORY_SHARE` of its limit. The rest is kept for
        the windows.
        """
        if (now := time.monotonic()) - self._last_memory_check[0] > PROBE_SECONDS:
            calls = self.client.pipeline(transaction=False).info("memory")
            [memory] = calls.execute(raise_on_error=False)  # a user may be denied INFO
            max_memory = isinstance(memory, dict) and memory.get("maxmemory")
            self._last_memory_check = (
                now,
                not max_memory or memory["used_memory"] < CACHE_MEMORY_SHARE * max_memory,
            )
        return self._last_memory_check[1]

    def close(self) -> None:
        """Run the queued calls, and then close the connection."""
        self._task.stop()
        self._run_pending_calls()
        self.client.close()

    def _probe(self) -> None:
        # A write, because a server that is full or read-only still answers a ping.
        self.client.set("laya:probe", 1, px=1000)

    def _run_pending_calls(self) -> None:
        while self._pending:
            self.call(self._pending.popleft())

    def _poll(self) -> float:
        self._run_pending_calls()
        if not self.is_up and time.monotonic() - self._failed_at >= PROBE_SECONDS:
            try:
                self._probe()
            except self._errors:
                self._failed_at = time.monotonic()
                return POLL_SECONDS
            self.is_up = True
            log.warning("Redis is back")
        return POLL_SECONDS
