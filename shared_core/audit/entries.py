"""What the trace says of each decision."""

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
    time: str
    model: str
    model_digest: str
    ids: dict[str, Any]
    inputs: dict[str, Any]
    redacted: tuple[str, ...] = ()
    entry: str | None = None
    """In a similarity cache: the key that its scores are stored under."""
    similar_to: str | None = None
    """For a similar hit: the `entry` that it came from."""
    counts: dict[str, float | None] | None = None
    counted_at: float | None = None


_encode = msgspec.json.Encoder().encode


def hidden(value: Any, key: str | None) -> str | None:
    """A sensitive value as the trace has it."""
    if key is None or value is None:
        return None
    return chain.hasher(key, b"values")(json.dumps(value).encode())[:32].decode()


class Tracer:
    """One bundle's way into the trace."""

    def __init__(
        self,
        writer: TraceWriter,
        manifest: Manifest,
        fields: Sequence[Field],
        reporter: Reporter,
        subject: CacheSpec,
        model_digest: str,
    ) -> None:
        self._writer, self._key, self._reporter = writer, writer.key, reporter
        self._bundle = manifest.name, model_digest
        self._ids = [field for field in fields if field.type == "id"]
        self._inputs = [field for field in fields if field.type != "id"]
        self._redacted = tuple(field.name for field in fields if field.feature.sensitive)
        self._subject = subject if manifest.cache.mode == "similar" else None
        self._hides_entries = any(field.in_model and field.feature.sensitive for field in fields)
        sums = (own for own in manifest.features if isinstance(own, Sum))
        self._secret_sums = {own.name for own in sums if own.of in self._redacted}
        """The first of a sum is the value itself."""
        self.dropped = 0

    def put(self, batch: Batch, batch_id: str) -> None:
        own = copy.copy(batch)
        own.scores = batch.scores.copy()  # its caller is handed these, and may change them
        if not self._writer.put(QueuedBatch(self._lines, own, batch_id, time.time())):
            self.dropped += len(batch)

    def _lines(self, items: Sequence[QueuedBatch]) -> list[bytes]:
        """Batches of one are joined, since reading a column costs much the same for any length."""
        joined = copy.copy(items[0].batch)
        joined.values = np.concatenate([item.batch.values for item in items])
        joined.cells = [cells for item in items for cells in item.batch.cells]
        ids, inputs = (self._records(joined, fields) for fields in (self._ids, self._inputs))
        keys = keys_of(self._subject, joined.values)[:, 1] if self._subject else None
        lines, at = [], -1
        for _, batch, batch_id, seconds in items:
            moment = datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat()
            for row, state in enumerate(batch.outcome["state"].tolist()):
                at += 1
                if state == REFUSED:
                    continue
                *fields, has_error = msgspec.structs.astuple(
                    self._reporter.decision(batch, row, batch_id, row)
                )
                is_stored = keys is not None and state in (MODEL, EXACT)
                entry = Entry(  # type: ignore[call-arg]
                    *fields,
                    has_error and self._error_text(batch, row),
                    moment,
                    *self._bundle,
                    ids[at],
                    inputs[at],
                    self._redacted,
                    self._name(keys[at]) if keys is not None and is_stored else None,
                    self._name(batch.origins[row]) if state == SIMILAR else None,
                    self._counts(batch, row) if batch.stamp else None,
                    batch.stamp or None,
                )
                lines.append(_line(entry))
        return lines

    def _records(self, batch: Batch, fields: Sequence[Field]) -> list[dict[str, Any]]:
        records = plain.records(batch, fields)
        for name in (field.name for field in fields if field.feature.sensitive):
            for record in records:
                record[name] = hidden(record[name], self._key)
        return records

    def _counts(self, batch: Batch, row: int) -> dict[str, float | None]:
        counts = self._reporter.counts(batch, row)
        return {
            n: own for n, own in counts.items() if n.rpartition("[")[0] not in self._secret_sums
        }

    def _name(self, key: np.uint64) -> str | None:
        """The cache's hash is no secret, so it would give away a sensitive input."""
        return hidden(int(key), self._key) if self._hides_entries else f"{key:016x}"

    def _error_text(self, batch: Batch, row: int) -> str:
        """The message names no row. It is left out if it could quote a sensitive value."""
        error = self._reporter.error(batch, row)
        is_secret = self._redacted and isinstance(error, InvalidInput)
        return f"[{type(error).__name__}]" if is_secret else str(error)


def _line(entry: Entry) -> bytes:
    try:
        return _encode(entry)
    except UnicodeError:  # half of a surrogate pair, which only an escape can hold
        return json.dumps(msgspec.to_builtins(entry), separators=(",", ":")).encode()
