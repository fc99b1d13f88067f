"""Reading a trace's entries, and turning them back into the records that were decided."""

import math
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from laya_plugins.analysis.audit.chains import TraceLocation, decode, files_of, lines_of
from laya_plugins.errors import UsageError
from shared_core.api.settings import Settings
from shared_core.toolkit.pipelines import Pipeline
from shared_core.toolkit.traces import Entry, chain, encryption

ERASED = "erased"
"""Replaces the `encrypted` of an entry whose values have been erased."""


def is_trace(path: Path) -> bool:
    """Return whether a path names a trace's folder, or one of its files."""
    return path.is_dir() or path.match(chain.PATTERN)


class TraceReader:
    """Reads a trace without checking its hash chain, and decrypts what the settings' key opens."""

    def __init__(self, trace: Path, settings: Settings) -> None:
        self.files, self.folder = files_of(trace), trace if trace.is_dir() else trace.parent
        self.hash_key, self._key = settings.trace_key, settings.trace_encryption_key
        self.problems: dict[str, None] = {}
        """Why some lines or values could not be read, in order of discovery."""

    def entries(self) -> Iterator[tuple[TraceLocation, Entry]]:
        """Yield each decision as it is stored."""
        seen: dict[tuple[str, int], Path] = {}
        for file in self.files:
            for place, line in lines_of(file):
                if isinstance(decoded := decode(chain.split(line)[0]), Entry):
                    yield place, decoded
                elif isinstance(decoded, chain.Header):
                    if (first := seen.setdefault((decoded.writer, decoded.sequence), file)) != file:
                        raise UsageError(f"{file} is a copy of {first.name}; move one of them away")
                elif decoded is None and line.endswith(b"\n"):  # the last may be half written
                    self.problems[f"{file.name} has damaged lines; run audit verify"] = None
                elif isinstance(decoded, chain.Dropped):
                    self.problems[f"{file.name} lacks decisions that were dropped"] = None

    def decrypted(self, entry: Entry) -> Entry:
        """Return an entry with its sensitive values, if they can be had."""
        if not entry.encrypted:
            return entry
        try:
            values = encryption.decrypt(self.folder, self._key, entry.encrypted, entry.id)
        except encryption.ErasedError:
            return msgspec.structs.replace(entry, encrypted=ERASED)
        except encryption.UnreadableError as error:
            self.problems[str(error)] = None
            return entry
        ids, inputs = (
            {name: values.pop(name, value) for name, value in part.items()}
            for part in (entry.ids, entry.inputs)
        )
        counts = None if entry.counts is None else entry.counts | values
        return msgspec.structs.replace(
            entry, ids=ids, inputs=inputs, counts=counts, redacted=(), encrypted=None
        )


def lacking_value(pipeline: Pipeline, entry: Entry, also_read: Collection[str] = ()) -> str | None:
    """Name a window or a redacted feature that the bundle reads and the entry does not hold."""
    policy, fields = pipeline.policy, pipeline.parser.fields
    for span in policy.spans:
        if span.name not in (entry.counts or {}):
            return span.name
    for name in filter(fields.__contains__, entry.redacted):
        if fields[name].in_model or name in also_read or policy.names & {name, f"unlisted:{name}"}:
            return name
    return None


def record_of(pipeline: Pipeline, entry: Entry) -> dict[str, Any] | None:
    """Rebuild an entry's record. Returns `None` if the decision may depend on a value it lacks."""
    if lacking_value(pipeline, entry):
        return None
    record, fields = entry.inputs | entry.ids, pipeline.parser.fields
    for name in filter(fields.__contains__, entry.redacted):
        record[name] = fields[name].example(np.random.default_rng(0))
    return record


def as_recorded(pipeline: Pipeline, entries: Sequence[Entry]) -> Pipeline:
    """Return a pipeline whose windows and live lists give what `entries` recorded."""
    if live := pipeline.live:
        unread = {f"incomplete:@{name}" for name in live.slots.lists}
        matches = [
            [*(label in entry.live for label in live.labels), not unread.isdisjoint(entry.flags)]
            for entry in entries
        ]
        pipeline = pipeline.replace(live=live.with_matches(np.array(matches, np.float64)))
    if not (spans := pipeline.policy.spans):
        return pipeline

    def slots(entry: Entry) -> list[float | None]:
        incomplete = [span.seconds for span in spans if f"incomplete:{span.name}" in entry.flags]
        since_loss = math.nextafter(min(incomplete, default=math.inf), 0)
        counts = [(entry.counts or {}).get(span.name) for span in spans]
        return [*counts, since_loss, "reused_id" in entry.flags]

    return pipeline.with_counts(np.array(list(map(slots, entries)), np.float64))
