"""The exact cache: records whose model inputs are equal share one call of the model."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shared_core.native.arrays import Bits, Flags, Floats, Ints, Matrix, Rows, Scores, Words
from shared_core.stages.batch import MODEL, Batch
from shared_core.stages.cache import kernels
from shared_core.stages.cache.base import CacheSpec, Score
from shared_core.stages.columns import OUTCOME
from shared_core.system import forks


def bytes_per_entry(width: int) -> int:
    """Return the memory for one entry with `width` scores, and for its two buckets at most."""
    return kernels.ENTRY.itemsize + 4 * width + 8


def _seed(key: str) -> Words:
    return np.frombuffer(bytes.fromhex(key), np.uint64, 2).copy()


def keys_of(spec: CacheSpec, values: Matrix) -> Bits:
    """Return each row's cache key, as `[rows, 2]`. `Batch.origins` holds the second word."""
    keys = np.empty((len(values), 2), np.uint64)
    kernels.hash_rows(_seed(spec.key), spec.slots, values, keys)
    return keys


class Contents(NamedTuple):
    """A cache's entries, in eviction order. The field names are stored in snapshots."""

    keys: Bits
    scores: Scores
    rungs: Ints
    truncated: Flags
    stored_at: Floats
    """In seconds since 1970, or 0 if entries do not expire."""


class ExactCache:
    """Holds the scores of the one model whose digest is `key`, so it cannot return another's."""

    def __init__(
        self,
        key: str,
        slots: Ints,
        width: int,
        size: int,
        ttl_seconds: float | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.key, self.identity = key, (key, size, ttl_seconds)
        """Equal for two caches if they are interchangeable."""
        self.entries = np.zeros(size, kernels.ENTRY)
        self.buckets = np.zeros(1 << size.bit_length(), np.int32)
        self.scores = np.zeros((size, width), np.float32)
        self.lock = forks.data_lock()
        table = self.entries, self.buckets, self.scores
        self._look_up = partial(kernels.look_up, *table, _seed(key), slots)
        self._holds = partial(kernels.holds, self.entries, self.buckets, _seed(key), slots)
        self._store = partial(kernels.store, *table)
        self._ttl = ttl_seconds
        self._clock = clock
        self._hand = self._looked_up = self._scored = 0

    def fill(self, batch: Batch, rows: Rows, on_miss: Score) -> None:
        if len(misses := self.look_up(batch, rows)):
            self.complete(batch, misses, on_miss)

    def look_up(self, batch: Batch, rows: Rows) -> kernels.Misses:
        """Answer the cached rows and return the misses, which also move to the front of `rows`."""
        misses = np.empty(len(rows), kernels.MISS)
        with self.lock:
            self._looked_up += len(rows)
            miss_count = self._look_up(
                self.oldest(), batch.values, rows, batch.scores, batch.outcome, misses
            )
        return misses[:miss_count]

    def holds(self, values: Matrix) -> bool:
        """Return whether every row of a batch's `values` is cached. This counts as no look-up."""
        with self.lock:
            return self._holds(self.oldest(), values)

    def complete(self, batch: Batch, misses: kernels.Misses, on_miss: Score) -> None:
        """Run the model on the pending misses, once per key, and store the scores."""
        rows = np.empty(len(misses), np.int64)
        seen = np.zeros(2 << len(misses).bit_length(), np.int32)
        if distinct_count := kernels.deduplicate(misses, batch.outcome, seen, rows):
            on_miss(batch, rows[:distinct_count])
            now = self._clock() if self._ttl else 0.0
            with self.lock:
                self._scored += distinct_count
                self._hand = self._store(self._hand, now, misses, batch.scores, batch.outcome)

    def contents(self) -> Contents:
        """Return a copy of the entries, for a snapshot."""
        with self.lock:
            entries, scores, hand = self.entries.copy(), self.scores.copy(), self._hand
        positions = np.roll(np.arange(len(entries)), -hand)
        positions = positions[entries["filled"][positions]]
        positions = positions[np.argsort(entries["used"][positions], kind="stable")]
        ordered = entries[positions]
        stored_at = (ordered["stored_at"] + time.time() - self._clock()) * bool(self._ttl)
        keys = np.stack([ordered["high"], ordered["low"]], axis=1)
        return Contents(keys, scores[positions], ordered["rung"], ordered["truncated"], stored_at)

    def restore(self, contents: Contents) -> None:
        """Load a snapshot into an empty cache: as many of its unexpired entries as fit."""
        stored_at = np.minimum(contents.stored_at - time.time(), 0) + self._clock()
        restorable = np.flatnonzero(stored_at >= (self.oldest() if self._ttl else -np.inf))
        restorable = restorable[-len(self.entries) :]
        misses, outcome = (
            np.zeros(len(restorable), kernels.MISS),
            np.zeros(len(restorable), OUTCOME),
        )
        misses["high"], misses["low"] = contents.keys[restorable].T
        misses["row"] = misses["first_row"] = np.arange(len(restorable))
        outcome["state"], outcome["rung"] = MODEL, contents.rungs[restorable]
        outcome["truncated"] = contents.truncated[restorable]
        scores = np.ascontiguousarray(contents.scores[restorable], np.float32)
        with self.lock:
            self._hand = self._store(self._hand, 0.0, misses, scores, outcome)
            if self._ttl:
                self.entries["stored_at"][misses["position"]] = stored_at[restorable]

    def oldest(self) -> float:
        """Return the expiry cutoff: an entry that was stored before this time has expired."""
        return self._clock() - self._ttl if self._ttl else 0.0

    def stats(self) -> dict[str, Any]:
        with self.lock:
            # Entries fill in order, so until the table is full the CLOCK hand is their count.
            entries = len(self.entries) if self.entries[-1]["filled"] else self._hand
            return {
                "entries": entries,
                "hits": self._looked_up - self._scored,
                "misses": self._scored,
            }
