"""Exact hits shared between replicas: a Redis tier between the local cache and the model."""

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
from shared_core.system.redis_locator import RedisServer

FORMAT = 1

_IS_RUNG_CODE = np.isin(np.arange(256), list(RUNG_CODES.values()))


class SharedTier:
    """The Redis tier. It marks a hit as a model answer, so that the local cache stores it too."""

    def __init__(self, redis: RedisConnection, spec: CacheSpec, ttl_seconds: float) -> None:
        self._redis, self._spec = redis, spec
        self._prefix = f"laya:scores:{FORMAT}:{spec.key[:32]}:".encode()
        self._ttl_ms = math.ceil(1000 * min(ttl_seconds, 1e9))
        scores = ("scores", "<f4", (len(spec.model.classes),))
        self._value_dtype = np.dtype([("rung", "u1"), ("truncated", "?"), scores])
        self._hits = 0

    def fill(self, batch: Batch, rows: Rows, on_miss: Score) -> None:
        keys = [self._prefix + key.tobytes() for key in keys_of(self._spec, batch.values[rows])]
        values = self._redis.look_up(keys) if keys else None
        if values is None:
            on_miss(batch, rows)
            return
        is_hit = self._answer_hits(batch, rows, values)
        if len(missed := np.flatnonzero(~is_hit)):
            on_miss(batch, rows[missed])
            scored = missed[batch.outcome["state"][rows[missed]] == MODEL]
            entries = np.empty(len(scored), self._value_dtype)
            entries["scores"] = batch.scores[rows[scored]]
            for name in ("rung", "truncated"):
                entries[name] = batch.outcome[name][rows[scored]]
            self._redis.call_later(partial(self._write, [keys[i] for i in scored], entries))

    def stats(self) -> dict[str, Any]:
        return {"hits": self._hits}

    def _answer_hits(self, batch: Batch, rows: Rows, values: list[bytes | None]) -> Any:
        """Answer the rows that hit, and return their mask. A malformed value counts as a miss."""
        size = self._value_dtype.itemsize
        well_sized = [value if value and len(value) == size else b"\xff" * size for value in values]
        entries = np.frombuffer(b"".join(well_sized), self._value_dtype)
        is_hit = _IS_RUNG_CODE[entries["rung"]] & np.isfinite(entries["scores"]).all(axis=1)
        if len(hits := rows[is_hit]):
            batch.scores[hits], batch.outcome["state"][hits] = entries["scores"][is_hit], MODEL
            for name in ("rung", "truncated"):
                batch.outcome[name][hits] = entries[name][is_hit]
            batch.shared_rows += hits.tolist()
            self._hits += len(hits)
        return is_hit

    def _write(self, keys: list[bytes], values: Records, server: RedisServer) -> None:
        if not self._redis.has_room(server):
            return
        with server.client.pipeline(transaction=False) as pipeline:
            for key, value in zip(keys, values, strict=True):
                pipeline.set(key, value.tobytes(), px=self._ttl_ms)
            pipeline.execute()


class TieredCache:
    """A replica's local cache, whose misses go to the shared tier before the model."""

    def __init__(self, local: Cache, shared: Cache) -> None:
        self._local, self._shared = local, shared

    def fill(self, batch: Batch, rows: Rows, on_miss: Score) -> None:
        batch.shared_rows = []
        self._local.fill(batch, rows, lambda batch, rows: self._shared.fill(batch, rows, on_miss))
        if batch.shared_rows:
            batch.outcome["state"][batch.shared_rows] = EXACT

    def stats(self) -> dict[str, Any]:
        return self._local.stats() | {f"shared_{k}": n for k, n in self._shared.stats().items()}
