"""The latest change to each entry of a bundle's live lists, kept in step with a stream in Redis."""

import logging
from collections.abc import Iterator, Sequence

import msgspec

from shared_core.system.redis_locator import RedisServer

log = logging.getLogger("laya_plugins")

FORMAT = 1
PAGE_ITEMS = 2000
KEEP_SECONDS = 86_400.0
"""How long a change is kept once it has no effect, for the replicas that have not seen it yet."""


class Change(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """An entry's addition to a list, or its removal. Times are seconds since 1970."""

    list: str
    entry: str
    time: float
    is_removal: bool = False
    expires_at: float | None = None
    reason: str = ""
    order: tuple[int, int] = (0, 0)
    """The id that the stream first gave it. Of two changes to an entry, the later one counts."""

    @property
    def ends_at(self) -> float:
        """When the entry stops being in the list."""
        return 0.0 if self.is_removal else self.expires_at or float("inf")

    def is_forgettable(self, now: float) -> bool:
        return max(self.ends_at, self.time) < now - KEEP_SECONDS


Latest = dict[tuple[str, str], Change]
"""By list and entry."""

_decode = msgspec.json.Decoder(Change).decode


class ChangeStream:
    """One process's reader and writer of the stream. Its methods may raise Redis's errors."""

    def __init__(self, bundle_name: str) -> None:
        self._key = f"laya:lists:{FORMAT}:{bundle_name}"
        self._last_id: bytes | None = None
        self.read_at: float | None = None

    def append(self, server: RedisServer, changes: Sequence[Change]) -> bool:
        for start in range(0, len(changes), PAGE_ITEMS):
            pipeline = server.client.pipeline(transaction=False)
            for change in changes[start : start + PAGE_ITEMS]:
                pipeline.xadd(self._key, {"change": msgspec.json.encode(change)})
            pipeline.execute()
        return True

    def read(self, server: RedisServer, known: Latest, now: float) -> list[Change]:
        """Return the changes since the last call. If Redis has lost any of `known`, write them."""
        items = list(self._items(server, self._last_id or b"-"))
        if not (items and items[0][0] == self._last_id):
            items = list(self._items(server, b"-")) if self._last_id else items
            stored = _latest(items)
            lost = [
                c for key, c in known.items() if key not in stored or stored[key][1].order < c.order
            ]
            # After a long absence, what is missing is more likely to have been removed since.
            if items and self.read_at is not None and now - self.read_at > KEEP_SECONDS:
                removals = [
                    Change(c.list, c.entry, now, True, order=(c.order[0], c.order[1] + 1))
                    for c in lost
                ]
                items = [(b"", change) for change in removals] + items
            elif lost := [change for change in lost if not change.is_forgettable(now)]:
                log.error(
                    "Redis has lost %d change(s) to live lists; writing them again", len(lost)
                )
                self.append(server, lost)
        self._last_id, self.read_at = items[-1][0] if items else None, now
        return [change for _, change in items]

    def rewind(self) -> None:
        """Make the next `read` return all the changes."""
        self._last_id = None

    def compact(self, server: RedisServer, now: float) -> None:
        """Delete the changes that have had no effect for `KEEP_SECONDS`."""
        items = list(self._items(server, b"-"))
        latest = _latest(items)
        ids = []
        for item_id, change in items:
            if change.entry == items[-1][1].entry:  # readers find their place by the last item
                continue
            latest_id, last = latest[change.list, change.entry]
            is_replaced = item_id != latest_id and last.time < now - KEEP_SECONDS
            if is_replaced or last.is_forgettable(now):
                ids.append(item_id)
        for start in range(0, len(ids), PAGE_ITEMS):
            server.client.xdel(self._key, *ids[start : start + PAGE_ITEMS])

    def _items(self, server: RedisServer, first_id: bytes) -> Iterator[tuple[bytes, Change]]:
        while page := server.client.xrange(self._key, first_id, count=PAGE_ITEMS):
            for item_id, fields in page:
                milliseconds, sequence = map(int, item_id.split(b"-"))
                if not any((change := _decode(fields[b"change"])).order):
                    change = msgspec.structs.replace(change, order=(milliseconds, sequence))
                yield item_id, change
            if len(page) < PAGE_ITEMS:
                return
            first_id = b"%d-%d" % (milliseconds, sequence + 1)


def _latest(items: Sequence[tuple[bytes, Change]]) -> dict[tuple[str, str], tuple[bytes, Change]]:
    in_order = sorted(items, key=lambda item: item[1].order)
    return {(change.list, change.entry): (item_id, change) for item_id, change in in_order}
