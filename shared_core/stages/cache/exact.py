"""The exact cache: records whose model inputs are equal share one call of the model."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shared_core.native.arrays import Bits, Flags, Floats, Ints, Matrix, Rows, Scores, Words
from shared_core.stages.batch import MODEL, OUTCOME, Batch
from shared_core.stages.cache import kernels
from shared_core.stages.cache.base import CacheSpec, Score
from shared_core.system import forks


def bytes_an_entry(width: int) -> int:
    """With `width` scores. There are at most two buckets for each entry."""
    return kernels.ENTRY.itemsize + 4 * width + 8


def _seed(key: str) -> Words:
    return np.frombuffer(bytes.fromhex(key), np.uint64, 2).copy()


def keys_of(subject: CacheSpec, values: Matrix) -> Bits:
    """`[rows, 2]`. The second word is what `Batch.origins` has."""
    keys = np.empty((len(values), 2), np.uint64)
    kernels.name_rows(_seed(subject.key), subject.slots, values, keys)
    return keys


class Contents(NamedTuple):
    """A cache's entries, with those that it would evict first at the front."""

    keys: Bits
    scores: Scores
    rungs: Ints
    truncated: Flags
    stored_at: Floats
    """In seconds since 1970; or 0, where entries do not expire."""


class ExactCache:
    """Holds the scores of one model under one `key`, a digest, and so can give no other's."""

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
        """Equal for two caches if either could take the other's place."""
        self.entries = np.zeros(size, kernels.ENTRY)
        self.buckets = np.zeros(1 << size.bit_length(), np.int32)
        self.scores = np.zeros((size, width), np.float32)
        self.lock = forks.data_lock()
        table = self.entries, self.buckets, self.scores
        self._look_up = partial(kernels.look_up, *table, _seed(key), slots)
        self._store = partial(kernels.store, *table)
        self._ttl = ttl_seconds
        self._clock = clock
        self._hand = self._asked = self._scored = 0

    def fill(self, batch: Batch, rows: Rows, on_miss: Score) -> None:
        if len(misses := self.look_up(batch, rows)):
            self.complete(batch, misses, on_miss)

    def look_up(self, batch: Batch, rows: Rows) -> kernels.Misses:
        """Answer the rows that are stored. The others move to the front of `rows`."""
        misses = np.empty(len(rows), kernels.MISS)
        with self.lock:
            self._asked += len(rows)
            missed = self._look_up(
                self.oldest(), batch.values, rows, batch.scores, batch.outcome, misses
            )
        return misses[:missed]

    def complete(self, batch: Batch, misses: kernels.Misses, on_miss: Score) -> None:
        """Have the model score the misses that are still pending, equal ones once; store them."""
        rows = np.empty(len(misses), np.int64)
        seen = np.zeros(2 << len(misses).bit_length(), np.int32)
        if distinct := kernels.pair(misses, batch.outcome, seen, rows):
            on_miss(batch, rows[:distinct])
            now = self._clock() if self._ttl else 0.0
            with self.lock:
                self._scored += distinct
                self._hand = self._store(self._hand, now, misses, batch.scores, batch.outcome)

    def contents(self) -> Contents:
        with self.lock:
            entries, scores, hand = self.entries.copy(), self.scores.copy(), self._hand
        places = np.roll(np.arange(len(entries)), -hand)
        places = places[entries["filled"][places]]
        places = places[np.argsort(entries["used"][places], kind="stable")]
        own = entries[places]
        stored_at = (own["born"] + time.time() - self._clock()) * bool(self._ttl)
        keys = np.stack([own["high"], own["low"]], axis=1)
        return Contents(keys, scores[places], own["rung"], own["truncated"], stored_at)

    def restore(self, contents: Contents) -> None:
        """Into an empty cache: as many as fit, of those that have not expired."""
        born = np.minimum(contents.stored_at - time.time(), 0) + self._clock()
        kept = np.flatnonzero(born >= (self.oldest() if self._ttl else -np.inf))
        kept = kept[-len(self.entries) :]
        misses, outcome = np.zeros(len(kept), kernels.MISS), np.zeros(len(kept), OUTCOME)
        misses["high"], misses["low"] = contents.keys[kept].T
        misses["row"] = misses["twin"] = np.arange(len(kept))
        outcome["state"], outcome["rung"] = MODEL, contents.rungs[kept]
        outcome["truncated"] = contents.truncated[kept]
        scores = np.ascontiguousarray(contents.scores[kept], np.float32)
        with self.lock:
            self._hand = self._store(self._hand, 0.0, misses, scores, outcome)
            if self._ttl:
                self.entries["born"][misses["place"]] = born[kept]

    def oldest(self) -> float:
        """An entry that was born before this has expired."""
        return self._clock() - self._ttl if self._ttl else 0.0

    def stats(self) -> dict[str, Any]:
        with self.lock:  # places fill in order, so the hand counts them until the last is taken
            entries = len(self.entries) if self.entries[-1]["filled"] else self._hand
            return {"entries": entries, "hits": self._asked - self._scored, "misses": self._scored}
