"""Turning a batch's records into the events of each group."""

import hashlib
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from shared_core.bundle.digest import digest_of
from shared_core.native.arrays import Floats, Rows, Words
from shared_core.stages.batch import Batch
from shared_core.stages.parse import plain
from shared_core.stages.parse.fields import Field
from shared_core.stages.parse.strings import StringField
from shared_core.stages.parse.table_reader import distinct_cells
from shared_core.stages.parse.vocabulary import fold
from shared_core.stages.windows.store import SCHEMA_BITS

_MULTIPLIER, _HALF = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)
_FLOAT_BITS = np.uint64(64 - 53)


def key_function(field: Field) -> Callable[[str], str]:
    """Return what makes two of a field's strings equal exactly if rules treat them as equal."""
    if field.type == "category" and len({fold(str(v)) for v in field.listed}) == len(field.listed):
        return fold  # so that a value keeps its key when it is later added to `values`
    return field.key


class Hashes:
    """The 64-bit hashes of one batch's values. Each field is hashed once, when first asked for."""

    def __init__(self, batch: Batch, key_functions: dict[Field, Callable[[str], str]]) -> None:
        self._batch, self._key_functions = batch, key_functions
        self._by_field: dict[Field, Words] = {}

    def of(self, field: Field) -> Words:
        """Return each row's hash, which is undefined for a missing value."""
        if field not in self._by_field:
            self._by_field[field] = self._compute(field)
        return self._by_field[field]

    def key(self, fields: Sequence[Field]) -> Words:
        """Return a hash of several fields together."""
        return reduce(lambda key, hashes: _mixed(key) ^ hashes, map(self.of, fields))

    def as_amounts(self, field: Field) -> Floats:
        """Return each row's hash as a whole number that a float holds, or NaN if it is missing."""
        return (self.of(field) >> _FLOAT_BITS) + 0 * self._batch.values[:, field.slot]

    def _compute(self, field: Field) -> Words:
        from clickhouse_cityhash.cityhash import CityHash64

        if field.numeric:
            return _mixed(_mixed((self._batch.values[:, field.slot] + 0.0).view(np.uint64)))
        cells, indices = distinct_cells(self._batch, field)
        keys = field.strings(cells)
        if field.type != "id":  # whose strings are keys already
            keys = list(map(self._key_functions[field], keys))
        try:
            hashes = np.fromiter(map(CityHash64, keys), np.uint64, len(keys))
        except UnicodeError:  # a lone surrogate
            encoded = (key.encode(errors="surrogatepass") for key in keys)
            hashes = np.fromiter(map(CityHash64, encoded), np.uint64, len(keys))
        return hashes if indices is None else hashes[indices]


def _mixed(words: Words) -> Words:
    product: Words = words * _MULTIPLIER
    return product ^ (product >> _HALF)


class ContentHasher:
    """Hashes whole records, so that a retry can be told from another record with the same id."""

    def __init__(self, fields: Sequence[Field]) -> None:
        # A request must not be the first to import it, because another thread may be forking.
        import clickhouse_cityhash.cityhash  # noqa: F401

        self._slots = sum(field.width for field in fields)
        self._strings = [field for field in fields if isinstance(field, StringField)]
        schema = digest_of([(field.feature, field.digest) for field in fields])
        self._schema = np.uint64(int(schema, 16) % 2**SCHEMA_BITS)

    def __call__(self, batch: Batch, hashes: Hashes) -> tuple[Words, Words]:
        """Return the fields `content` and `more_content` of each row's events."""
        numbers = np.fmax(batch.values[:, : self._slots], -np.inf) + 0.0  # NaN has several forms
        words = np.column_stack([numbers.view(np.uint64), *map(hashes.of, self._strings)])
        rows = np.ascontiguousarray(words).view(f"V{8 * words.shape[1]}").ravel().tolist()
        digests = b"".join([hashlib.blake2s(row, digest_size=16).digest() for row in rows])
        first, second = np.frombuffer(digests, "<u8").reshape(-1, 2).T
        return first << np.uint64(SCHEMA_BITS) | self._schema, second


def released_hash(*parts: object) -> str:
    """Hash an id, or a feature and a key, as format 1 in Redis did."""
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()


def released_keys(batch: Batch, field: Field, key: Callable[[str], str], rows: Rows) -> list[Any]:
    """Return a field's values as the keys that format 1 in Redis hashed."""
    values = plain.column(batch, field)
    return [values[row] + 0.0 if field.numeric else key(str(values[row])) for row in rows.tolist()]
