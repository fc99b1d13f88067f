"""A connection to Redis or Valkey, which requests skip while the server is failing."""

import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from shared_core.api.settings import Settings
from shared_core.system.redis_locator import RedisLocator, RedisServer
from shared_core.system.tasks import PeriodicTask

log = logging.getLogger("laya_plugins")

Result = TypeVar("Result")

TIMEOUT_MS = 1000.0
"""Redis runs one call at a time, so in a burst ours waits behind those of every other replica.
Only a much longer silence than that shows that Redis is down."""
LOOKUP_TIMEOUT_MS = 50.0

POLL_SECONDS = 0.02
PROBE_SECONDS = 0.25
CACHE_MEMORY_SHARE = 0.5
MAX_PENDING_CALLS = 256
"""The most calls that may wait for the background task. Beyond it, the oldest are dropped."""


class RedisConnection:
    """A Redis client with a circuit breaker.

    After a failure, the connection counts as down until a background task has found a server that
    accepts writes. That may be another server, after a failover.
    """

    def __init__(self, settings: Settings) -> None:
        timeouts = (
            (settings.redis_timeout_ms or ms) / 1000 for ms in (TIMEOUT_MS, LOOKUP_TIMEOUT_MS)
        )
        self._locator = RedisLocator(str(settings.redis_url), *timeouts)
        self._server: RedisServer | None = None
        self._is_slow = False
        self.failures, self._probed_at = 0, -math.inf
        self._pending: deque[Callable[[RedisServer], object]] = deque(maxlen=MAX_PENDING_CALLS)
        self._task = PeriodicTask("laya-redis", self._poll)
        self._last_memory_check = -math.inf, True
        try:
            self._server = self._locator.connect()
        except self._locator.errors as error:
            self._report_down(error)
        if self._locator.has_sentinels:
            self._task.start()

    @property
    def is_up(self) -> bool:
        return self._server is not None

    def call(self, function: Callable[[RedisServer], Result]) -> Result | None:
        """Return `function(server)`, or None if Redis is down or the call fails."""
        if (server := self._server) is None:
            return None
        try:
            return function(server)
        except self._locator.errors as error:
            if server is self._server:
                self._server = None
                self._report_down(error)
            return None

    def look_up(self, keys: list[bytes]) -> list[bytes | None] | None:
        """Return the values of keys that the caller can do without, or None if Redis is slow.

        A slow Redis may only be busy. Lookups then pause, and the background task checks on it.
        """
        if (server := self._server) is None or self._is_slow:
            return None
        try:
            return server.get_many(keys)  # type: ignore[no-any-return]
        except self._locator.errors:
            self._is_slow, self._probed_at = True, time.monotonic()
            self._task.start()
            return None

    def call_later(self, function: Callable[[RedisServer], object]) -> None:
        """Queue a call for the background task."""
        self._pending.append(function)
        self._task.start()

    def has_room(self, server: RedisServer) -> bool:
        """Return whether Redis has memory to spare for optional data, such as cached scores.

        That is so while it uses less than `CACHE_MEMORY_SHARE` of its limit. The rest is kept for
        the windows.
        """
        if (now := time.monotonic()) - self._last_memory_check[0] > PROBE_SECONDS:
            has_room = max(server.memory_shares(), default=0) < CACHE_MEMORY_SHARE
            self._last_memory_check = now, has_room
        return self._last_memory_check[1]

    def close(self) -> None:
        """Run the queued calls, and then let go of the server."""
        self._task.stop()
        self._run_pending_calls()
        self._server = None

    def _report_down(self, error: Exception) -> None:
        log.error("Redis is down, so windows are missing and nothing is shared: %s", error)
        self.failures += 1
        self._task.start()

    def _run_pending_calls(self) -> None:
        for _ in range(len(self._pending)):
            self.call(self._pending.popleft())

    def _poll(self) -> float:
        self._run_pending_calls()
        is_watched = not self.is_up or self._is_slow or self._locator.has_sentinels
        if is_watched and time.monotonic() - self._probed_at >= PROBE_SECONDS:
            with contextlib.suppress(*self._locator.errors):
                self._check_server()
            self._probed_at = time.monotonic()
        return POLL_SECONDS

    def _check_server(self) -> None:
        locator, server = self._locator, self._server
        if server is None:
            self._server = server = locator.connect()
            log.warning("Redis is back, at %s", server.address)
        elif self._is_slow:
            self.call(RedisServer.probe)
        elif locator.has_sentinels and locator.ask_sentinels() != server.address:
            # The old primary may accept writes for some seconds more, and will then discard them.
            self._server = server = locator.connect()
            log.warning("Redis has failed over to %s", server.address)
        self._is_slow = False
