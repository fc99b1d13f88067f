"""Converting the inputs of `predict` to the numbers that the cache hashes and compares.

The model never sees these numbers: it gets the caller's original rows.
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
from shared_core.toolkit.similarity import NUMBER, OPEN_VOCABULARY, ScaledColumn

MAX_PLAIN_WIDTH = 1024
FOLDED_WIDTH = 256
HASH_SLOTS = 3
EXACT_INTEGERS = 2**53


class PredictInputs(NamedTuple):
    """The inputs of one call, as a matrix of numbers."""

    form: str
    """What each row of `values` holds.

    - "numbers": the input's own numbers.
    - "cells": a number and a hash code for each cell, for a table of mixed types.
    - "folded": a hash of the row, and then a count sketch of it, for wide or sparse input.
    - "texts": a hash of the text.
    """
    layout: Hashable
    """Rows can share cache entries only if their layouts are equal."""
    values: NDArray[Any]
    texts: list[str] = []  # noqa: RUF012

    @property
    def columns(self) -> list[ScaledColumn]:
        slots = range(self.values.shape[1])
        if self.form == "cells":
            return [
                ScaledColumn(OPEN_VOCABULARY, slot, 8) if slot % 2 else ScaledColumn(NUMBER, slot)
                for slot in slots
            ]
        return [
            ScaledColumn(NUMBER, slot) for slot in slots[HASH_SLOTS * (self.form != "numbers") :]
        ]


def read(data: Any) -> PredictInputs | None:
    """Convert a caller's input, or return `None` if it cannot be cached.

    Such an input goes straight to the model, which accepts or rejects it.
    """
    if hasattr(data, "tocsr"):
        return _sparse(data.tocsr())
    if isinstance(data, list | tuple) and data and isinstance(data[0], str):
        return _texts(list(data))
    names = tuple(data.columns) if hasattr(data, "columns") else ()
    try:
        array = np.asarray(data.detach().cpu() if hasattr(data, "detach") else data)
    except (TypeError, ValueError):
        return None
    if (
        hasattr(data, "iloc")
        and array.dtype.kind == "f"
        and (np.abs(array) >= EXACT_INTEGERS).any()
    ):
        array = data.astype(object).to_numpy()  # its integers may have been rounded
    if array.ndim == 1 and array.dtype.kind in "OUT":
        return _texts(array.tolist())
    if array.ndim < 2 or not array.size or isinstance(data, np.ma.MaskedArray):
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
    buckets, signs = _count_sketch(flat.shape[1])
    folded = np.array([np.bincount(buckets, row * signs, FOLDED_WIDTH) for row in flat])
    return PredictInputs("folded", (layout, flat.dtype), np.hstack([_hashes(flat), folded]))


def take(data: Any, rows: Rows) -> Any:
    """Return some rows of an input, in the input's own form."""
    if hasattr(data, "iloc"):
        return data.iloc[rows]
    if isinstance(data, list | tuple):
        return [data[row] for row in rows.tolist()]
    return (data.tocsr() if hasattr(data, "tocsr") else data)[rows]


def _hashes(buffers: Iterable[Any]) -> Matrix:
    """Return a 144-bit hash of each buffer, as `HASH_SLOTS` floats."""
    digests = b"".join([hashlib.blake2b(buffer, digest_size=24).digest() for buffer in buffers])
    words = np.frombuffer(digests, "<u8") >> np.uint64(16)
    return np.array(words.reshape(-1, HASH_SLOTS), np.float64)


def _texts(texts: list[Any]) -> PredictInputs | None:
    if not texts or not all(isinstance(text, str) for text in texts):
        return None
    return PredictInputs(
        "texts", (), _hashes(t.encode(errors="surrogatepass") for t in texts), texts
    )


@lru_cache(4)
def _count_sketch(width: int) -> tuple[NDArray[np.int64], NDArray[np.int8]]:
    """Return each column's bucket and sign for a count sketch, which roughly keeps distances."""
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), width)
    return np.arange(width) % FOLDED_WIDTH, signs


def _sparse(matrix: Any) -> PredictInputs | None:
    if matrix.ndim != 2 or not all(matrix.shape):
        return None
    (count, width), starts = matrix.shape, matrix.indptr
    indices, nonzeros = matrix.indices.astype(np.int64), matrix.data.astype(np.float64)
    size, rows = min(width, FOLDED_WIDTH), np.repeat(np.arange(count), np.diff(starts))
    signs = 1 - 2 * (indices * 2654435761 >> 20 & 1)
    folded = np.bincount(rows * size + indices % size, nonzeros * signs, count * size)
    parts = (slice(*ends) for ends in itertools.pairwise(starts))
    hashes = _hashes(indices[part].tobytes() + nonzeros[part].tobytes() for part in parts)
    return PredictInputs(
        "folded", ("sparse", width), np.hstack([hashes, folded.reshape(count, size)])
    )


def _cells(table: NDArray[Any], layout: Hashable) -> PredictInputs | None:
    try:
        values = np.array([_cell(cell) for cell in table.astype(object).flat], np.float64)
    except TypeError:  # an unhashable cell, such as a list, whose repr may not identify it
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
