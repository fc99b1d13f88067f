"""The trace's entry for each decision, and the `Tracer` that writes the entries."""

import contextlib
import json
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate, compress, repeat
from itertools import chain as chained
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import force_setattr
from numpy.typing import NDArray

from shared_core.api.decision import Decision
from shared_core.api.errors import InvalidInput, LayaError
from shared_core.audit.kernels import join_batches
from shared_core.audit.sensitive import redacted_value, sensitive_names
from shared_core.audit.writer import QueuedBatch, TraceWriter
from shared_core.bundle.manifest import Manifest
from shared_core.native.arrays import Flags, Ints
from shared_core.stages.arbiter.report import Reporter, next_batch_id
from shared_core.stages.batch import EXACT, INVALID, MODEL, REFUSED, SIMILAR, Batch
from shared_core.stages.cache.base import CacheSpec
from shared_core.stages.cache.exact import keys_of
from shared_core.stages.columns import Shape
from shared_core.stages.parse import plain
from shared_core.stages.parse.fields import Field


class Entry(Decision, frozen=True, omit_defaults=True, tag_field="type", tag="decision"):
    """One decision as a line of the trace. `docs/audit.md` describes the fields."""

    time: str
    model: str
    model_digest: str
    ids: dict[str, Any]
    inputs: dict[str, Any]
    redacted: tuple[str, ...] = ()
    entry: str | None = None
    """With a similarity cache, the key under which the record's scores are stored."""
    similar_to: str | None = None
    """For a similar hit, the `entry` whose scores were reused."""
    counts: dict[str, float | None] | None = None
    counted_at: float | None = None
    shadow_of: str | None = None
    """For a candidate's decision, which no caller received: the id of the served decision."""
    request_id: str | None = None
    """The id that the caller gave its request."""
    model_scores: dict[str, float] | None = None
    """For a sample of the records that a rule forced, what the model would have given."""
    encrypted: str | None = None
    """The sensitive values of `ids`, `inputs` and `counts`."""
    live: tuple[str, ...] = ()
    """The tests, such as `card in @stolen`, that an entry of a live list made true."""


_encode = msgspec.json.Encoder().encode


class Tracer:
    """Queues one bundle's decided batches for the trace, and encodes them as lines."""

    def __init__(
        self,
        writer: TraceWriter,
        manifest: Manifest,
        fields: Sequence[Field],
        shape: Shape,
        reporter: Reporter,
        cache_spec: CacheSpec,
        model_digest: str,
        add_details: Callable[[Batch, Sequence[Entry]], None],
    ) -> None:
        self._writer, self._key, self._reporter = writer, writer.key, reporter
        self._model_name_and_digest = manifest.name, model_digest
        self._shape, self._has_strings = shape, not all(field.numeric for field in fields)
        self._field_count = len(fields)
        self._offsets = np.array(
            [*(offset for offset, _, _ in shape.columns.values()), shape.row_bytes]
        )
        ids, inputs = ([f for f in fields if (f.type == "id") == is_id] for is_id in (True, False))
        self._parts = [(part, _object_maker(part)) for part in (ids, inputs)]
        self._redacted_fields = [field for field in fields if field.feature.sensitive]
        self._redacted = tuple(field.name for field in self._redacted_fields)
        self._cache_spec = cache_spec if manifest.cache.mode == "similar" else None
        self._sensitive = sensitive_names(manifest)
        self._encrypts = bool(self._sensitive and writer.encryptor)
        if self._encrypts:  # a keyed hash could not be erased
            self._key = None
        self._add_details = add_details
        self._redacts_cache_keys = any(f.name in self._sensitive for f in manifest.model_features)
        self.dropped = 0

    def put(
        self,
        batch: Batch,
        batch_id: str,
        shadow_of: Sequence[str] = (),
        request_ids: Sequence[str | None] = (),
    ) -> None:
        """Queue a batch for the trace, or count it as dropped. Raises as `TraceWriter.put`."""
        item = QueuedBatch(
            self,
            batch_id,
            time.time(),
            batch.rows,
            batch.memory.tobytes(),
            tuple(chained.from_iterable(batch.cells)) if self._has_strings else (),
            batch.problems if batch.failures else None,
            batch.counted_at,
            shadow_of,
            request_ids,
        )
        if not self._writer.put(item):
            self.dropped += batch.rows

    def put_shadow(self, batch: Batch, served_ids: Sequence[str]) -> None:
        """Queue a candidate's decisions for the records of served ones, if the trace has room."""
        if self._writer.has_spare_room:
            with contextlib.suppress(LayaError):
                self.put(batch, next_batch_id(), served_ids)

    def encode_lines(self, items: Sequence[QueuedBatch]) -> list[bytes]:
        """Encode queued batches as trace lines, one for each decision.

        The batches are joined and read by column, because reading a column costs about the same at
        any length, and many batches have only one row.
        """
        row_counts = np.array([item.rows for item in items])
        if not (batch := self._joined(items, row_counts)).rows:
            return []
        states = batch.outcome["state"]
        counted_at = np.repeat([item.counted_at for item in items], row_counts)
        decision_ids = [f"{item.batch_id}-{row}" for item in items for row in range(item.rows)]
        has_failed = (states >= INVALID) & (states != REFUSED)
        built = self._reporter.decisions(
            Entry,
            batch,
            slice(0, batch.rows),
            decision_ids,
            _where(has_failed, partial(self._error_text, batch)),
            np.repeat(_iso_times([item.time for item in items]), row_counts).tolist(),
            *map(repeat, self._model_name_and_digest),
            *(self._objects(batch, *part) for part in self._parts),
            repeat(self._redacted),
            *self._cache_keys(batch),
            _where(counted_at > 0, partial(self._counts, batch)),
            _where(counted_at > 0, counted_at.item),
            chained.from_iterable(item.shadow_of or repeat(None, item.rows) for item in items),
            chained.from_iterable(item.request_ids or repeat(None, item.rows) for item in items),
        )
        self._add_details(batch, entries := list(built))
        if self._encrypts:
            self._encrypt(batch, entries)
        kept = list(compress(entries, (states != REFUSED).tolist()))
        try:
            return list(map(_encode, kept))
        except UnicodeError:
            return list(map(_encode_with_escapes, kept))

    def _joined(self, items: Sequence[QueuedBatch], row_counts: Ints) -> Batch:
        batch = Batch(int(row_counts.sum()), self._shape)
        queued = np.frombuffer(bytearray().join([item.memory for item in items]), np.uint8)
        join_batches(self._offsets, row_counts, queued, batch.memory)
        cells = chained.from_iterable([item.cells for item in items])
        batch.cells = list(zip(*[cells] * self._field_count, strict=True))
        for first_row, item in zip(accumulate([0, *row_counts.tolist()]), items, strict=False):
            if item.problems:
                batch.problems |= {first_row + row: p for row, p in item.problems.items()}
        return batch

    def _objects(
        self, batch: Batch, fields: Sequence[Field], make: Callable[..., Any]
    ) -> Iterable[Any]:
        """Return for each row a JSON object of some fields."""
        columns = [plain.column(batch, field) for field in fields]
        for index, field in enumerate(fields):
            if field.feature.sensitive:
                columns[index] = [redacted_value(value, self._key) for value in columns[index]]
        return map(make, *columns) if fields else repeat({})

    def _encrypt(self, batch: Batch, entries: Sequence[Entry]) -> None:
        assert self._writer.encryptor
        values = plain.records(batch, self._redacted_fields)
        for row, (entry, record) in enumerate(zip(entries, values, strict=True)):
            if entry.counts is not None:
                counts = self._reporter.counts(batch, row).items()
                record |= {name: total for name, total in counts if name not in entry.counts}
        tokens = self._writer.encryptor.encrypt(values, [entry.id for entry in entries])
        for entry, token in zip(entries, tokens, strict=True):
            force_setattr(entry, "encrypted", token)

    def _cache_keys(self, batch: Batch) -> tuple[Iterable[str | None], Iterable[str | None]]:
        """Return the columns `entry` and `similar_to`."""
        if not self._cache_spec:
            return repeat(None), repeat(None)
        keys, states = keys_of(self._cache_spec, batch.values)[:, 1], batch.outcome["state"]
        return (
            _where(
                (states == MODEL) | (states == EXACT), lambda row: self._format_cache_key(keys[row])
            ),
            _where(states == SIMILAR, lambda row: self._format_cache_key(batch.origins[row])),
        )

    def _counts(self, batch: Batch, row: int) -> dict[str, float | None]:
        counts = self._reporter.counts(batch, row)
        return {
            name: total
            for name, total in counts.items()
            if self._sensitive.isdisjoint((name, name.rpartition("[")[0]))
        }

    def _format_cache_key(self, key: np.uint64) -> str | None:
        """Format a cache key. It is redacted if the model reads a sensitive feature.

        The cache's hash function is not secret, so the key could reveal the sensitive input.
        """
        return redacted_value(int(key), self._key) if self._redacts_cache_keys else f"{key:016x}"

    def _error_text(self, batch: Batch, row: int) -> str:
        """Return a row's error without its row number.

        Only the error's name is given if the message could quote a sensitive value.
        """
        error = self._reporter.error(batch, row)
        is_sensitive = self._redacted and isinstance(error, InvalidInput)
        return f"[{type(error).__name__}]" if is_sensitive else str(error)


def _object_maker(fields: Sequence[Field]) -> Callable[..., Any]:
    """Return a function from the fields' values to what encodes as a JSON object of them."""
    names = {f"a{index}": field.name for index, field in enumerate(fields)}
    try:  # a struct is made and encoded much faster than a dict
        return msgspec.defstruct("Fields", list(names), rename=names, gc=False)
    except ValueError:  # a name has a character that JSON must escape
        return lambda *values: dict(zip(names.values(), values, strict=True))


def _where(condition: Flags, value_of: Callable[[int], Any]) -> list[Any]:
    """Return `value_of(row)` for the rows where `condition` holds, and None for the others."""
    column = [None] * len(condition)
    for row in np.flatnonzero(condition).tolist():
        column[row] = value_of(row)
    return column


def _iso_times(seconds: Sequence[float]) -> NDArray[Any]:
    microseconds = np.rint(np.array(seconds) * 1e6).astype(np.int64).view("datetime64[us]")
    return np.datetime_as_string(microseconds).astype(object) + "+00:00"  # type: ignore[no-any-return]


def _encode_with_escapes(entry: Entry) -> bytes:
    try:
        return _encode(entry)
    except UnicodeError:  # a lone surrogate, which JSON can hold only as an escape
        return json.dumps(msgspec.to_builtins(entry), separators=(",", ":")).encode()
