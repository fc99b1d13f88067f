"""What callers give to `predict`, as the numbers that the cache keys on and compares.

The model never sees these numbers: it gets the caller's own rows.
"""

import hashlib
import itertools
import numbers
from collections.abc import Hashable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shared_core.toolkit.batches import Matrix, Rows
from shared_core.toolkit.similarity import NUMBER, OPEN, ScaledColumn

MAX_PLAIN_WIDTH = 1024
FOLDED_WIDTH = 256
HASH_SLOTS = 3
EXACT_INTEGERS = 2**53


class PredictInputs(NamedTuple):
    form: str
    """One of "numbers", "cells" (a number and a code each), "folded" (a hash first), "texts"."""
    layout: Hashable
    """Rows can stand for each other only if this is equal."""
    values: NDArray[Any]
    texts: list[str] = []  # noqa: RUF012

    @property
    def columns(self) -> list[ScaledColumn]:
        slots = range(self.values.shape[1])
        if self.form == "cells":
            return [
                ScaledColumn(OPEN, slot, 8) if slot % 2 else ScaledColumn(NUMBER, slot)
                for slot in slots
            ]
        return [
            ScaledColumn(NUMBER, slot) for slot in slots[HASH_SLOTS * (self.form != "numbers") :]
        ]


def read(given: Any) -> PredictInputs | None:
    """`None` for what cannot be cached, which is then the model's to take or to refuse."""
    if hasattr(given, "tocsr"):
        return _sparse(given.tocsr())
    if isinstance(given, list | tuple) and given and isinstance(given[0], str):
        return _texts(list(given))
    names = tuple(given.columns) if hasattr(given, "columns") else ()
    try:
        array = np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
    except (TypeError, ValueError):
        return None
    if (
        hasattr(given, "iloc")
        and array.dtype.kind == "f"
        and (np.abs(array) >= EXACT_INTEGERS).any()
    ):
        array = given.astype(object).to_numpy()  # its integers may have been rounded
    if array.ndim == 1 and array.dtype.kind in "OUT":
        return _texts(array.tolist())
    if array.ndim < 2 or not array.size or isinstance(given, np.ma.MaskedArray):
        return None
    layout, flat = (names, array.shape[1:]), array.reshape(len(array), -1)
    if array.dtype.kind not in "fiub":
        return _cells(flat, layout) if flat.shape[1] <= MAX_PLAIN_WIDTH else None
    if (
        array.dtype.kind in "iu"
        and not -EXACT_INTEGERS < array.min() <= array.max() < EXACT_INTEGERS
    ):
        return _cells(flat, layout)
    if flat.shape[1] <= MAX_PLAIN_WIDTH:
        return PredictInputs("numbers", layout, flat)
    flat = np.ascontiguousarray(flat)
    places, signs = _folding(flat.shape[1])
    folded = np.array([np.bincount(places, row * signs, FOLDED_WIDTH) for row in flat])
    return PredictInputs("folded", (layout, flat.dtype), np.hstack([_hashes(flat), folded]))


def take(given: Any, rows: Rows) -> Any:
    """Some rows, in the form that they came in."""
    if hasattr(given, "iloc"):
        return given.iloc[rows]
    if isinstance(given, list | tuple):
        return [given[row] for row in rows.tolist()]
    return (given.tocsr() if hasattr(given, "tocsr") else given)[rows]


def _hashes(buffers: Iterable[Any]) -> Matrix:
    """144 bits of each one's hash, as numbers."""
    digests = b"".join([hashlib.blake2b(own, digest_size=24).digest() for own in buffers])
    words = np.frombuffer(digests, "<u8") >> np.uint64(16)
    return np.array(words.reshape(-1, HASH_SLOTS), np.float64)


def _texts(texts: list[Any]) -> PredictInputs | None:
    if not texts or not all(isinstance(text, str) for text in texts):
        return None
    return PredictInputs(
        "texts", (), _hashes(t.encode(errors="surrogatepass") for t in texts), texts
    )


@lru_cache(4)
def _folding(width: int) -> tuple[NDArray[np.int64], NDArray[np.int8]]:
    """A count sketch, which roughly keeps distances: each column's place, and its sign."""
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), width)
    return np.arange(width) % FOLDED_WIDTH, signs


def _sparse(matrix: Any) -> PredictInputs | None:
    if matrix.ndim != 2 or not all(matrix.shape):
        return None
    (count, width), starts = matrix.shape, matrix.indptr
    indices, data = matrix.indices.astype(np.int64), matrix.data.astype(np.float64)
    size, rows = min(width, FOLDED_WIDTH), np.repeat(np.arange(count), np.diff(starts))
    signs = 1 - 2 * (indices * 2654435761 >> 20 & 1)
    folded = np.bincount(rows * size + indices % size, data * signs, count * size)
    parts = (slice(*ends) for ends in itertools.pairwise(starts))
    hashes = _hashes(indices[part].tobytes() + data[part].tobytes() for part in parts)
    return PredictInputs(
        "folded", ("sparse", width), np.hstack([hashes, folded.reshape(count, size)])
    )


def _cells(table: NDArray[Any], layout: Hashable) -> PredictInputs | None:
    try:
        values = np.array([_cell(cell) for cell in table.astype(object).flat], np.float64)
    except TypeError:  # a list, say, which cannot be told from another by its looks
        return None
    return PredictInputs("cells", layout, values.reshape(len(table), -1))


def _cell(cell: Any) -> tuple[float, float]:
    if isinstance(cell, float) or (
        isinstance(cell, numbers.Real) and abs(float(cell)) < EXACT_INTEGERS
    ):
        return float(cell), 0.0
    return np.nan, _code(cell)


@lru_cache(4096, typed=True)
def _code(cell: Hashable) -> float:
    digest = hashlib.blake2b(ascii(cell).encode(), digest_size=8).digest()
    return float(1 + (int.from_bytes(digest) >> 12))
