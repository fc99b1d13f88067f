"""Exact hits that replicas share, on Redis: a tier between a replica's own cache and the model."""

import math
from functools import partial
from typing import Any

import numpy as np

from shared_core.api.rungs import RUNG_CODES
from shared_core.native.arrays import Records, Rows
from shared_core.stages.batch import EXACT, MODEL, Batch
from shared_core.stages.cache.base import Cache, CacheSpec, Score
from shared_core.stages.cache.exact import keys_of
from shared_core.system.redis_connection import RedisConnection

FORMAT = 1

_IS_RUNG_CODE = np.isin(np.arange(256), list(RUNG_CODES.values()))


class SharedTier:
    """A hit is given as the model gave it, so that the cache above keeps it like any answer."""

    def __init__(self, link: RedisConnection, subject: CacheSpec, ttl_seconds: float) -> None:
        self._link, self._subject = link, subject
        self._prefix = f"laya:scores:{FORMAT}:{subject.key[:32]}:".encode()
        self._ttl_ms = math.ceil(1000 * min(ttl_seconds, 1e9))
        scores = ("scores", "<f4", (len(subject.model.classes),))
        self._value = np.dtype([("rung", "u1"), ("truncated", "?"), scores])
        self._hits = 0

    def fill(self, batch: Batch, rows: Rows, on_miss: Score) -> None:
        keys = [self._prefix + key.tobytes() for key in keys_of(self._subject, batch.values[rows])]
        values = self._link.call(partial(self._link.client.mget, keys)) if keys else None
        if values is None:
            on_miss(batch, rows)
            return
        is_hit = self._take(batch, rows, values)
        if len(missed := np.flatnonzero(~is_hit)):
            on_miss(batch, rows[missed])
            scored = missed[batch.outcome["state"][rows[missed]] == MODEL]
            found = np.empty(len(scored), self._value)
            found["scores"] = batch.scores[rows[scored]]
            for name in ("rung", "truncated"):
                found[name] = batch.outcome[name][rows[scored]]
            self._link.call_later(partial(self._write, [keys[at] for at in scored], found))

    def stats(self) -> dict[str, Any]:
        return {"hits": self._hits}

    def _take(self, batch: Batch, rows: Rows, values: list[bytes | None]) -> Any:
        """Returns which rows were answered. What is not a whole answer is a miss."""
        size = self._value.itemsize
        whole = [own if own and len(own) == size else b"\xff" * size for own in values]
        found = np.frombuffer(b"".join(whole), self._value)
        is_hit = _IS_RUNG_CODE[found["rung"]] & np.isfinite(found["scores"]).all(axis=1)
        if len(hits := rows[is_hit]):
            batch.scores[hits], batch.outcome["state"][hits] = found["scores"][is_hit], MODEL
            for name in ("rung", "truncated"):
                batch.outcome[name][hits] = found[name][is_hit]
            batch.shared_rows += hits.tolist()
            self._hits += len(hits)
        return is_hit

    def _write(self, keys: list[bytes], values: Records) -> None:
        if not self._link.has_room():
            return
        with self._link.client.pipeline(transaction=False) as calls:
            for key, value in zip(keys, values, strict=True):
                calls.set(key, value.tobytes(), px=self._ttl_ms)
            calls.execute()


class Tiers:
    """A replica's own cache, whose misses go to the shared tier before the model."""

    def __init__(self, own: Cache, shared: Cache) -> None:
        self._own, self._shared = own, shared

    def fill(self, batch: Batch, rows: Rows, on_miss: Score) -> None:
        batch.shared_rows = []
        self._own.fill(batch, rows, lambda batch, rows: self._shared.fill(batch, rows, on_miss))
        if batch.shared_rows:
            batch.outcome["state"][batch.shared_rows] = EXACT

    def stats(self) -> dict[str, Any]:
        return self._own.stats() | {f"shared_{k}": own for k, own in self._shared.stats().items()}
