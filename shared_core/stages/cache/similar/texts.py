"""Texts as points: by MinHash of their characters, or by a small sentence encoder."""

import copy
import hashlib
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from shared_core.api.extras import require
from shared_core.native.arrays import Bits, Matrix32, Rows, Words
from shared_core.stages.batch import Batch
from shared_core.stages.cache.similar.index_kernels import TABLES
from shared_core.stages.cache.similar.polarity import polarity
from shared_core.stages.cache.similar.text_kernels import SIGNS, spread
from shared_core.stages.parse.vocabulary import normal

PERMUTATIONS = 256
ROWS_A_BAND = np.array([2] * 10 + [3] * 4 + [5] * 2, np.int64)
SHINGLES_AT_ONCE = 4096

_MASKED = "\ufffc"
_PUNCTUATION = re.compile("[.,;:!?'\"’。、]")
_WIDE = re.compile(r"([\u2e80-\U0003ffff])")

Strings = Callable[[Batch, Rows], list[str]]


class Embedding(Protocol):
    dimensions: int

    def __call__(self, texts: Sequence[str]) -> tuple[Matrix32, Bits | None]:
        """Points whose norm is 1, or 0 if they cannot be compared; and LSH keys, if it has any."""


class MinHashes:
    """Of trigrams. A Chinese character says as much as a few letters, and so counts twice."""

    dimensions = PERMUTATIONS * SIGNS

    def __init__(self, random: np.random.Generator) -> None:
        require("text", "datasketch")
        from datasketch import MinHash

        seed = int(random.integers(2**32))
        self._blank = MinHash(PERMUTATIONS, seed, hashfunc=zlib.crc32, scheme="affine32")

    def __call__(self, texts: Sequence[str]) -> tuple[Matrix32, Bits]:
        points = np.empty((len(texts), self.dimensions), np.float32)
        keys = np.empty((len(texts), TABLES), np.uint64)
        for at, text in enumerate(texts):
            spread(ROWS_A_BAND, self._signature(text), points[at], keys[at])
        return points, keys

    def _signature(self, text: str) -> NDArray[np.uint32]:
        words = " ".join(_PUNCTUATION.sub(" ", text).split()) or text
        doubled = words if words.isascii() else _WIDE.sub(r"\1\1", words)
        raw = f" {doubled} ".encode("utf-32-le", "surrogatepass")
        shingles = [raw[at : at + 12] for at in range(0, len(raw) - 8, 4)]
        minhash = copy.copy(self._blank)  # its own `copy` checks the permutations again
        minhash.clear()
        for at in range(0, len(shingles), SHINGLES_AT_ONCE):
            minhash.update_batch(shingles[at : at + SHINGLES_AT_ONCE])
        return np.ascontiguousarray(minhash.hashvalues, np.uint32)


class TextColumn:
    """One text of each record. What its `masks` match counts for nothing."""

    def __init__(self, read: Strings, masks: Sequence[str], embedding: Embedding) -> None:
        self.dimensions = embedding.dimensions
        self._read = read
        self._masks = [re.compile(mask) for mask in masks]
        self._embedding = embedding

    def locate(self, batch: Batch, rows: Rows) -> tuple[Matrix32, Bits | None, Words, Words]:
        """Points, perhaps keys, and each text's `polarity` as two words."""
        texts = list(map(self._plain, self._read(batch, rows)))
        points, keys = self._embedding(texts)
        if "" in texts:
            points[[not text for text in texts]] = 0
        polarities = [polarity(text) if text else ("\0", 0) for text in texts]
        sides = np.array([sides for _, sides in polarities], np.uint64)
        return points, keys, words_for(shared for shared, _ in polarities), sides

    def _plain(self, text: str) -> str:
        text = normal(text)
        for mask in self._masks:
            text = mask.sub(_MASKED, text)
        return " ".join(text.casefold().split())


def words_for(strings: Iterable[str]) -> Words:
    """64 bits of each one's hash."""
    raw = (string.encode(errors="surrogatepass") for string in strings)
    digests = b"".join([hashlib.blake2b(own, digest_size=8).digest() for own in raw])
    return np.frombuffer(digests, np.uint64)
