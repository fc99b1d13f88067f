"""The trace's entry for each decision, and the `Tracer` that writes the entries."""

import json
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate, compress, repeat
from itertools import chain as chained
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from shared_core.api.decision import Decision
from shared_core.api.errors import InvalidInput
from shared_core.audit import chain
from shared_core.audit.kernels import join_batches
from shared_core.audit.writer import QueuedBatch, TraceWriter
from shared_core.bundle.features import Sum
from shared_core.bundle.manifest import Manifest
from shared_core.native.arrays import Flags
from shared_core.stages.arbiter.report import Reporter
from shared_core.stages.batch import EXACT, INVALID, MODEL, REFUSED, SIMILAR, Batch, Problem
from shared_core.stages.cache.base import CacheSpec
from shared_core.stages.cache.exact import keys_of
from shared_core.stages.columns import Shape
from shared_core.stages.parse import plain
from shared_core.stages.parse.fields import Field
from shared_core.stages.parse.records import Cells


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


_encode = msgspec.json.Encoder().encode


def redacted_value(value: Any, key: str | None) -> str | None:
    """Return what the trace stores for a sensitive value: a keyed hash, or None without a key."""
    if key is None or value is None:
        return None
    return chain.hasher(key, b"values")(json.dumps(value).encode())[:32].decode()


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
    ) -> None:
        self._writer, self._key, self._reporter = writer, writer.key, reporter
        self._model_name_and_digest = manifest.name, model_digest
        self._shape, self._has_strings = shape, not all(field.numeric for field in fields)
        self._offsets = np.array(
            [*(offset for offset, _, _ in shape.columns.values()), shape.row_bytes]
        )
        ids, inputs = ([f for f in fields if (f.type == "id") == is_id] for is_id in (True, False))
        self._parts = [(part, _object_maker(part)) for part in (ids, inputs)]
        self._redacted = tuple(field.name for field in fields if field.feature.sensitive)
        self._cache_spec = cache_spec if manifest.cache.mode == "similar" else None
        self._redacts_cache_keys = any(
            field.in_model and field.feature.sensitive for field in fields
        )
        sums = (feature for feature in manifest.features if isinstance(feature, Sum))
        self._sensitive_sums = {feature.name for feature in sums if feature.of in self._redacted}
        """Sums of sensitive features. They are left out, as a sum of one value reveals it."""
        self.dropped = 0

    def put(self, batch: Batch, batch_id: str) -> None:
        """Queue a batch for the trace, or count it as dropped. Raises as `TraceWriter.put`."""
        problems = batch.problems if batch.failures else None
        contents = batch.memory.tobytes(), batch.cells, problems, batch.counted_at, time.time()
        if not self._writer.put(QueuedBatch(self._encode_lines, batch.rows, batch_id, contents)):
            self.dropped += batch.rows

    def _encode_lines(self, items: Sequence[QueuedBatch]) -> list[bytes]:
        """Encode queued batches as trace lines, one for each decision.

        The batches are joined and read by column, because reading a column costs about the same at
        any length, and many batches have only one row.
        """
        _, row_counts, batch_ids, contents = zip(*map(msgspec.structs.astuple, items), strict=True)
        memories, cells, problems, counted_at, seconds = zip(*contents, strict=True)
        batch = self._joined(row_counts, memories, cells, problems)
        if not batch.rows:
            return []
        states = batch.outcome["state"]
        counted_at = np.repeat(np.array(counted_at, object), row_counts).tolist()
        decision_ids = [
            f"{batch_id}-{row}"
            for batch_id, rows in zip(batch_ids, row_counts, strict=True)
            for row in range(rows)
        ]
        has_failed = (states >= INVALID) & (states != REFUSED)
        entries = map(
            Entry,
            decision_ids,
            *self._reporter.columns(batch, slice(0, batch.rows)),
            _where(has_failed, partial(self._error_text, batch)),
            np.repeat(_iso_times(seconds), row_counts).tolist(),
            *map(repeat, self._model_name_and_digest),
            *(self._objects(batch, *part) for part in self._parts),
            repeat(self._redacted),
            *self._cache_keys(batch),
            _where(np.array(counted_at) > 0, partial(self._counts, batch)),
            [moment or None for moment in counted_at],
        )
        kept = list(compress(entries, (states != REFUSED).tolist()))
        try:
            return list(map(_encode, kept))
        except UnicodeError:
            return list(map(_encode_with_escapes, kept))

    def _joined(
        self,
        row_counts: Sequence[int],
        memories: Sequence[bytes],
        cells: Sequence[Sequence[Cells]],
        problems: Sequence[dict[int, Problem] | None],
    ) -> Batch:
        batch, queued = Batch(sum(row_counts), self._shape), bytearray().join(memories)
        join_batches(
            self._offsets, np.array(row_counts), np.frombuffer(queued, np.uint8), batch.memory
        )
        batch.cells = list(chained.from_iterable(cells)) if self._has_strings else ()
        for first_row, batch_problems in zip(accumulate([0, *row_counts]), problems, strict=False):
            for row, problem in batch_problems.items() if batch_problems else ():
                batch.problems[first_row + row] = problem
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
            if name.rpartition("[")[0] not in self._sensitive_sums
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
