"""Texts as points: by MinHash of their characters, or by a small sentence encoder."""

import hashlib
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np

from shared_core.arrays import Bits, Matrix32, Rows, Words
from shared_core.batch import Batch
from shared_core.cache.similar.index_kernels import TABLES
from shared_core.cache.similar.polarity import polarity
from shared_core.extras import require
from shared_core.parse.vocabulary import normal

PERMUTATIONS = 256
SIGNS = 2
"""Coordinates for each MinHash value. Equal values agree in all, and others at random, so the
cosine of two points estimates their texts' Jaccard similarity."""

ROWS_A_BAND = (2,) * 10 + (3,) * 4 + (5,) * 2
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

        self._blank = MinHash(PERMUTATIONS, int(random.integers(2**32)), hashfunc=zlib.crc32)
        # A band's key is a weighted sum of its rows.
        self._bands = np.zeros((PERMUTATIONS, TABLES), np.uint64)
        tables = np.repeat(np.arange(TABLES), ROWS_A_BAND)
        self._bands[np.arange(len(tables)), tables] = random.integers(2**63, size=len(tables))
        bits = np.arange(256)[:, None] >> np.arange(SIGNS) & 1
        self._signs = ((2 * bits - 1) / np.sqrt(self.dimensions)).astype(np.float32)

    def __call__(self, texts: Sequence[str]) -> tuple[Matrix32, Bits]:
        values = np.array([self._signature(text) for text in texts], np.uint64)
        points = self._signs[values % np.uint64(251)].reshape(len(texts), -1)
        return points, values @ self._bands

    def _signature(self, text: str) -> Words:
        words = " ".join(_PUNCTUATION.sub(" ", text).split()) or text
        spread = words if words.isascii() else _WIDE.sub(r"\1\1", words)
        raw = f" {spread} ".encode("utf-32-le", "surrogatepass")
        shingles = list({raw[at : at + 12] for at in range(0, len(raw) - 8, 4)})
        minhash = self._blank.copy()
        for at in range(0, len(shingles), SHINGLES_AT_ONCE):
            minhash.update_batch(shingles[at : at + SHINGLES_AT_ONCE])
        return minhash.hashvalues  # type: ignore[no-any-return]


class Text:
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
