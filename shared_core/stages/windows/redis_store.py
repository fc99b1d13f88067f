"""The window store on Redis, which counts the records of all replicas in a single order."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import TypeVar

import numpy as np

from shared_core.api.errors import closed
from shared_core.api.settings import Settings
from shared_core.native.arrays import Matrix
from shared_core.stages.windows.backlog import Backlog
from shared_core.stages.windows.redis_events import Event, events_of
from shared_core.stages.windows.redis_writer import EVENTS_PER_PIPELINE, RedisWriter, RolledBack
from shared_core.stages.windows.store import ADD, FILL, Events, Group
from shared_core.system import forks
from shared_core.system.group_commit import GroupCommit
from shared_core.system.redis_connection import RedisConnection
from shared_core.system.redis_locator import RedisServer
from shared_core.system.tasks import PeriodicTask

log = logging.getLogger("laya_plugins")

Result = TypeVar("Result")

ATTEMPTS = 3
"""A call is repeated if Redis was rolled back, or if it failed over during the call."""
POLL_SECONDS = 0.1
CHECK_SECONDS = 2.0
CLOSE_SECONDS = 5.0
"""How long `close` may spend on the backlog."""


class RedisStore:
    """A `Store` that all replicas share.

    Concurrent callers share one pipeline. Events that Redis cannot take wait in a backlog. When it
    is back, a key's backlog is counted before that key's next record, and the rest in the
    background.
    """

    is_remote = True

    def __init__(self, connection: RedisConnection, settings: Settings) -> None:
        self._connection, self._settings = connection, settings
        self._is_closed = self._is_used = False
        self._task = PeriodicTask("laya-windows", self._poll, on_exit=self.close)
        self._reset()
        forks.reset_in_child(self._reset)

    def _reset(self) -> None:
        """Start as a new writer. A forked child leaves the backlog to its parent."""
        self._writer, self.backlog = RedisWriter(), Backlog(self._settings.max_window_events)
        self._commits = GroupCommit[Event, bytes](self._settings.max_queue_rows)
        self._checked_at = time.monotonic()
        self.dropped_events = self.rollbacks = 0

    @property
    def lost_at(self) -> float:
        return (
            time.time() if self._writer.others_have_backlog else self._writer.lost_at or -math.inf
        )

    def prepare(self, group: Group) -> None:
        pass

    def count(self, parts: Sequence[Events]) -> list[Matrix] | None:
        events = [e for part in parts if len(part.records) for e in events_of(part)]
        if not self._is_used:
            self._is_used = True
            self._task.start()
        replies: list[bytes] | None = []
        if any(part.mode in (ADD, FILL) and len(part.records) for part in parts):
            replies = self._commits.submit(events, self._add)
        elif events:
            replies = self._connection.call(partial(self._writer.read, events))
        if replies is None:
            if self._is_closed:  # or a call that races `close` would skip its rules
                raise closed()
            return None
        remaining = iter(replies)
        return [
            np.frombuffer(b"".join(islice(remaining, len(part.records)))).reshape(
                -1, len(part.group.views) + 1
            )
            for part in parts
        ]

    def close(self) -> None:
        """Count what is left of the backlog, if Redis is up."""
        was_closed, self._is_closed = self._is_closed, True
        self._task.stop(timeout=0)  # its step may be waiting for a commit of this very thread
        if was_closed:
            return
        self._checked_at, deadline = -CHECK_SECONDS, time.monotonic() + CLOSE_SECONDS
        while not self._poll() and time.monotonic() < deadline:
            continue
        if self.backlog:
            log.error("%d window events were never counted in Redis", len(self.backlog))

    def _poll(self) -> float:
        """One background step. Returns the pause before the next, which is 0 if there is work."""
        if self._connection.is_up:
            self._commits.submit([], self._catch_up)
        return 0.0 if self.backlog and self._connection.is_up else POLL_SECONDS

    def _catch_up(self, events: list[Event]) -> list[bytes] | None:
        """Do as `_add`, and also check Redis for lost events and count a part of the backlog."""
        if time.monotonic() - self._checked_at >= CHECK_SECONDS:
            self._checked_at = time.monotonic()
            self._call(self._writer.check)
        return self._add(events, EVENTS_PER_PIPELINE)

    def _add(self, events: list[Event], backlog_count: int = 0) -> list[bytes] | None:
        late, totals = self.backlog.take_oldest(backlog_count), None
        try:
            for _ in range(ATTEMPTS):
                if totals is None and self._connection.is_up:
                    late += self.backlog.take_series_of(events)
                    self._writer.has_backlog = bool(self.backlog)
                    totals = self._call(partial(self._writer.add, late + events))
        finally:
            if totals is None:
                self._keep_for_later(late + events)
        return None if totals is None else totals[len(late) :]

    def _call(self, function: Callable[[RedisServer], Result]) -> Result | None:
        try:
            return self._connection.call(function)
        except RolledBack as rollback:
            self.rollbacks += 1
            if rollback.events:
                log.warning("Redis lost its last %d events; resending them", len(rollback.events))
            if not rollback.is_complete:
                self._writer.lost_at = time.time()
                log.error(
                    "Redis has lost window counts, so totals are too low and flagged `incomplete` "
                    "until their windows have passed; give Redis a replica or persistence"
                )
            self._keep_for_later(rollback.events)
            return None

    def _keep_for_later(self, events: list[Event]) -> None:
        if dropped := self.backlog.add(events):
            if not self.dropped_events:
                log.error("the backlog for Redis is full and drops events (max_window_events)")
            self.dropped_events += dropped
            self._writer.lost_at = time.time()
