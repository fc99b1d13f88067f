"""Turning texts into points, by MinHash of their characters or by a small sentence encoder."""

import copy
import hashlib
import re
import zlib
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from shared_core.api.extras import require
from shared_core.native.arrays import Bits, Matrix32, Rows, Words
from shared_core.stages.batch import Batch
from shared_core.stages.cache.inputs import TextReader
from shared_core.stages.cache.polarity import polarity
from shared_core.stages.cache.similar.index_kernels import TABLES
from shared_core.stages.cache.similar.text_kernels import SIGNS, embed_minhash

PERMUTATIONS = 256
ROWS_PER_BAND = np.array([2] * 10 + [3] * 4 + [5] * 2, np.int64)
SHINGLES_AT_ONCE = 4096

_PUNCTUATION = re.compile("[.,;:!?'\"’。、]")
_WIDE = re.compile(r"([\u2e80-\U0003ffff])")


class Embedding(Protocol):
    dimensions: int

    def __call__(self, texts: Sequence[str]) -> tuple[Matrix32, Bits | None]:
        """Return a point for each text, and LSH keys if this embedding makes its own.

        A point's norm is 1, or 0 if the text cannot be compared.
        """


class MinHashes:
    """An `Embedding` by MinHash of character trigrams.

    A Chinese character carries as much meaning as a few letters, so it counts twice.
    """

    dimensions = PERMUTATIONS * SIGNS

    def __init__(self, random: np.random.Generator) -> None:
        require("text", "datasketch")
        from datasketch import MinHash

        seed = int(random.integers(2**32))
        self._blank = MinHash(PERMUTATIONS, seed, hashfunc=zlib.crc32, scheme="affine32")

    def __call__(self, texts: Sequence[str]) -> tuple[Matrix32, Bits]:
        points = np.empty((len(texts), self.dimensions), np.float32)
        keys = np.empty((len(texts), TABLES), np.uint64)
        for i, text in enumerate(texts):
            embed_minhash(ROWS_PER_BAND, self._signature(text), points[i], keys[i])
        return points, keys

    def _signature(self, text: str) -> NDArray[np.uint32]:
        words = " ".join(_PUNCTUATION.sub(" ", text).split()) or text
        doubled = words if words.isascii() else _WIDE.sub(r"\1\1", words)
        raw = f" {doubled} ".encode("utf-32-le", "surrogatepass")
        shingles = [raw[i : i + 12] for i in range(0, len(raw) - 8, 4)]
        minhash = copy.copy(self._blank)  # `MinHash.copy` would check the permutations again
        minhash.clear()
        for i in range(0, len(shingles), SHINGLES_AT_ONCE):
            minhash.update_batch(shingles[i : i + SHINGLES_AT_ONCE])
        return np.ascontiguousarray(minhash.hashvalues, np.uint32)


class TextColumn:
    """A text feature in the similarity space."""

    def __init__(self, reader: TextReader, embedding: Embedding) -> None:
        self.dimensions = embedding.dimensions
        self._reader, self._embedding = reader, embedding

    def locate(self, batch: Batch, rows: Rows) -> tuple[Matrix32, Bits | None, Words, Words]:
        """Return the points, any LSH keys, and each text's polarity: a hash and antonym bits."""
        texts = list(map(self._reader.normalise, self._reader.read(batch, rows)))
        points, keys = self._embedding(texts)
        if "" in texts:
            points[[not text for text in texts]] = 0
        polarities = [polarity(text) if text else ("\0", 0) for text in texts]
        antonym_bits = np.array([antonym_bits for _, antonym_bits in polarities], np.uint64)
        return points, keys, hash_strings(required for required, _ in polarities), antonym_bits


def hash_strings(strings: Iterable[str]) -> Words:
    """Return a 64-bit hash of each string."""
    raw = (string.encode(errors="surrogatepass") for string in strings)
    digests = b"".join([hashlib.blake2b(encoded, digest_size=8).digest() for encoded in raw])
    return np.frombuffer(digests, np.uint64)
