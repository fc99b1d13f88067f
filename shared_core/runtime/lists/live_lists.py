"""`LiveLists`: a bundle's live entries, which a background task hands to each loaded version."""

import datetime
import math
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from shared_core.api.errors import Unavailable
from shared_core.audit.chain import ListChange
from shared_core.audit.sensitive import redacted_value
from shared_core.audit.writer import TraceWriter
from shared_core.runtime.lists.changes import Change, ChangeStream, Latest
from shared_core.stages.rules.live import LiveMatcher
from shared_core.system import forks
from shared_core.system.redis_connection import RedisConnection
from shared_core.system.tasks import PeriodicTask

POLL_SECONDS = 0.2
COMPACT_SECONDS = 3600.0


class LiveLists:
    """The live entries of one bundle's lists, for all its versions. Requests never wait for it.

    Args:
        bundle_name: Bundles of one name share their entries.
        redis: Where the entries are kept. Without it, they are in this process only.
        trace: Where each change is recorded, if anywhere.
        clock: Gives the seconds since 1970.
    """

    def __init__(
        self,
        bundle_name: str,
        redis: RedisConnection | None,
        trace: TraceWriter | None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.bundle_name, self._redis, self._trace, self.clock = bundle_name, redis, trace, clock
        self._stream, self._latest = ChangeStream(bundle_name), Latest()
        self.entries: dict[str, dict[str, Change]] = defaultdict(dict)
        """The entries that are in effect, by list."""
        self._next_expiry, self._compacted_at = math.inf, clock()
        self._matchers: weakref.WeakSet[LiveMatcher] = weakref.WeakSet()
        self._public_lists: dict[str, bool] = {}
        """For each list that a version reads, whether the trace may show its entries."""
        self._is_refreshing = False
        self._lock = forks.work_lock()
        self._task = PeriodicTask("laya-lists", self.poll, delay=POLL_SECONDS)

    def attach(self, matcher: LiveMatcher, sensitive_names: set[str]) -> None:
        """Give a newly loaded version the entries, now and whenever they change."""
        with self._lock:
            for name in matcher.slots.lists:
                is_public = sensitive_names.isdisjoint(matcher.features_tested(name))
                self._public_lists[name] = is_public and self._public_lists.get(name, True)
            self._refresh()
            self._matchers.add(matcher)
            self._publish_to(matcher)
        self._task.start()

    def write(self, changes: Sequence[Change]) -> None:
        """Store changes, and apply them here. Raises `Unavailable` if Redis is away."""
        with self._lock:
            if not self._redis:
                self._refresh(changes)
            elif self._redis.call(partial(self._stream.append, changes=changes)):
                self._refresh()
            else:
                raise Unavailable(
                    "Redis cannot be reached, so the list may be unchanged; try again"
                )

    def read(self, list_name: str) -> list[Change]:
        """Return the entries that are in effect. Raises `Unavailable` if they were never read."""
        with self._lock:
            self._refresh()
            if self._is_unread:
                raise Unavailable("Redis cannot be reached; check the setting redis_url")
            return list(self.entries[list_name].values())

    def poll(self) -> float:
        """One background step: apply new changes and expiries. Returns the pause."""
        with self._lock:
            self._refresh()
        if (now := self.clock()) - self._compacted_at > COMPACT_SECONDS:
            self._compacted_at = now
            if self._redis:
                self._redis.call(partial(self._stream.compact, now=now))
            with self._lock:
                self._latest = {k: c for k, c in self._latest.items() if not c.is_forgettable(now)}
        return POLL_SECONDS

    def close(self) -> None:
        self._task.stop(timeout=0)
        with self._lock:
            self._trace = None

    @property
    def _is_unread(self) -> bool:
        return self._redis is not None and self._stream.read_at is None

    def _refresh(self, changes: Sequence[Change] = ()) -> None:
        now, was_unread = self.clock(), self._is_unread
        was_interrupted, self._is_refreshing = self._is_refreshing, True
        if was_interrupted:  # by an exception, or by a fork whose child this is
            self._stream.rewind()
        if self._redis:
            read = partial(self._stream.read, known=self._latest, now=now)
            changes = self._redis.call(read) or ()
        newer = [change for change in changes if self._note(change)]
        if was_unread or was_interrupted:  # only the outcome of the past matters
            newer = list(self._latest.values())
        applied = [change for change in newer if self._apply(change, now)]
        expired = self._remove_expired(now) if now >= self._next_expiry else []
        if applied or expired or was_interrupted or was_unread != self._is_unread:
            self._record(applied, expired, now)
            for matcher in self._matchers:
                self._publish_to(matcher)
        self._is_refreshing = False

    def _note(self, change: Change) -> bool:
        """Keep a change if it is its entry's latest, and return whether it is."""
        previous = self._latest.get(key := (change.list, change.entry))
        if self._redis and previous and previous.order >= change.order:
            return False
        self._latest[key] = change
        return True

    def _apply(self, change: Change, now: float) -> bool:
        """Apply a change to `entries`, and return whether that had an effect."""
        if change.ends_at <= now:
            return self.entries[change.list].pop(change.entry, None) is not None
        self.entries[change.list][change.entry] = change
        self._next_expiry = min(self._next_expiry, change.ends_at)
        return True

    def _remove_expired(self, now: float) -> list[Change]:
        changes = [change for entries in self.entries.values() for change in entries.values()]
        self._next_expiry = min((c.ends_at for c in changes if c.ends_at > now), default=math.inf)
        return [self.entries[c.list].pop(c.entry) for c in changes if c.ends_at <= now]

    def _publish_to(self, matcher: LiveMatcher) -> None:
        matcher.use({name: self.entries[name] for name in matcher.slots.lists}, self._is_unread)

    def _record(self, applied: Sequence[Change], expired: Sequence[Change], now: float) -> None:
        if not (trace := self._trace):
            return
        key, time_text = None if trace.encryptor else trace.key, iso_time(now)

        def line(change: Change, kind: Literal["added", "removed", "expired"]) -> ListChange:
            is_public = self._public_lists.get(change.list, False)
            entry = change.entry if is_public else redacted_value(change.entry, key)
            expires = iso_time(change.expires_at) if change.expires_at else None
            return ListChange(
                time_text, self.bundle_name, change.list, entry, kind, change.reason, expires
            )

        lines = [line(change, "removed" if change.is_removal else "added") for change in applied]
        trace.put_changes(lines + [line(change, "expired") for change in expired])


def iso_time(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat(timespec="milliseconds")
