"""The cache stage: records whose model inputs are equal share one call of the model."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np

from shared_core.arrays import Rows
from shared_core.batch import Batch
from shared_core.bundle.digest import digest_of
from shared_core.bundle.manifest import Manifest
from shared_core.cache import kernels
from shared_core.models.seam import Model

Score = Callable[[Batch, Rows], None]


class Cache(Protocol):
    identity: object
    """Equal for two caches if either could take the other's place."""

    def fill(self, batch: Batch, rows: Rows, on_miss: Score) -> None:
        """Give `rows` their scores, calling `on_miss` for those that are not known."""


class NoCache:
    identity: object = None

    def fill(self, batch: Batch, rows: Rows, on_miss: Score) -> None:
        on_miss(batch, rows)


class ExactCache:
    """Holds the scores of one model under one version label, and so can give no other's."""

    def __init__(self, size: int, version: str, model: Model) -> None:
        key = digest_of(version, model.digest)
        self.identity: object = (key, size)
        seed = np.frombuffer(bytes.fromhex(key), np.uint64, 2).copy()
        table = (
            np.zeros(size, kernels.ENTRY),
            np.zeros(1 << size.bit_length(), np.int32),
            np.zeros((size, model.width), np.float32),
        )
        self._look_up = partial(kernels.look_up, *table, seed, model.slots)
        self._store = partial(kernels.store, *table)
        self._hand = 0
        self._lock = threading.Lock()

    def fill(self, batch: Batch, rows: Rows, on_miss: Score) -> None:
        scores, outcome = batch.scores, batch.outcome
        misses = np.empty(len(rows), kernels.MISS)
        seen = np.zeros(2 << len(rows).bit_length(), np.int32)
        with self._lock:
            distinct, missed = self._look_up(batch.values, rows, scores, outcome, misses, seen)
        if missed:
            on_miss(batch, rows[:distinct])
            with self._lock:
                self._hand = self._store(self._hand, misses[:missed], scores, outcome)


def open_cache(manifest: Manifest, model: Model, previous: Cache | None) -> Cache:
    """The cache for a bundle: the one before it, if the scores that it holds still stand."""
    if manifest.cache.mode == "off":
        return NoCache()
    cache = ExactCache(manifest.cache.size, manifest.version, model)
    return (
        previous if model.is_pinned and previous and previous.identity == cache.identity else cache
    )
