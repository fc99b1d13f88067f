"""The trace's entry for each decision, and the `Tracer` that writes the entries."""

import copy
import datetime
import json
import time
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from shared_core.api.decision import Decision
from shared_core.api.errors import InvalidInput
from shared_core.audit import chain
from shared_core.audit.writer import QueuedBatch, TraceWriter
from shared_core.bundle.features import Sum
from shared_core.bundle.manifest import Manifest
from shared_core.stages.arbiter.report import Reporter
from shared_core.stages.batch import EXACT, MODEL, REFUSED, SIMILAR, Batch
from shared_core.stages.cache.base import CacheSpec
from shared_core.stages.cache.exact import keys_of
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
        reporter: Reporter,
        cache_spec: CacheSpec,
        model_digest: str,
    ) -> None:
        self._writer, self._key, self._reporter = writer, writer.key, reporter
        self._model_name_and_digest = manifest.name, model_digest
        self._id_fields = [field for field in fields if field.type == "id"]
        self._input_fields = [field for field in fields if field.type != "id"]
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
        snapshot = copy.copy(batch)
        snapshot.scores = batch.scores.copy()  # the caller gets these too, and may change them
        if not self._writer.put(QueuedBatch(self._encode_lines, snapshot, batch_id, time.time())):
            self.dropped += len(batch)

    def _encode_lines(self, items: Sequence[QueuedBatch]) -> list[bytes]:
        """Encode queued batches as trace lines, one for each decision.

        The batches are joined first, because reading a column costs about the same at any length,
        and many batches have only one row.
        """
        joined = copy.copy(items[0].batch)
        joined.values = np.concatenate([item.batch.values for item in items])
        joined.cells = [cells for item in items for cells in item.batch.cells]
        ids, inputs = (
            self._records(joined, fields) for fields in (self._id_fields, self._input_fields)
        )
        keys = keys_of(self._cache_spec, joined.values)[:, 1] if self._cache_spec else None
        lines, joined_row = [], -1
        for _, batch, batch_id, seconds in items:
            timestamp = datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat()
            for row, state in enumerate(batch.outcome["state"].tolist()):
                joined_row += 1
                if state == REFUSED:
                    continue
                *fields, has_error = msgspec.structs.astuple(
                    self._reporter.decision(batch, row, batch_id, row)
                )
                is_stored = keys is not None and state in (MODEL, EXACT)
                entry = Entry(  # type: ignore[call-arg]
                    *fields,
                    has_error and self._error_text(batch, row),
                    timestamp,
                    *self._model_name_and_digest,
                    ids[joined_row],
                    inputs[joined_row],
                    self._redacted,
                    self._format_cache_key(keys[joined_row])
                    if keys is not None and is_stored
                    else None,
                    self._format_cache_key(batch.origins[row]) if state == SIMILAR else None,
                    self._counts(batch, row) if batch.counted_at else None,
                    batch.counted_at or None,
                )
                lines.append(_encode_entry(entry))
        return lines

    def _records(self, batch: Batch, fields: Sequence[Field]) -> list[dict[str, Any]]:
        records = plain.records(batch, fields)
        for name in (field.name for field in fields if field.feature.sensitive):
            for record in records:
                record[name] = redacted_value(record[name], self._key)
        return records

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


def _encode_entry(entry: Entry) -> bytes:
    try:
        return _encode(entry)
    except UnicodeError:  # a lone surrogate, which JSON can hold only as an escape
        return json.dumps(msgspec.to_builtins(entry), separators=(",", ":")).encode()
