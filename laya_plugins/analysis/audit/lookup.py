"""Finding a decision in a trace, by its id or by the value of an `id` feature, and erasing it."""

import json
from collections.abc import Iterator

from laya_plugins.analysis.audit.chains import Line, TraceLocation, decode, lines_of
from laya_plugins.analysis.audit.records import TraceReader
from laya_plugins.errors import UsageError
from shared_core.toolkit.records import trim
from shared_core.toolkit.traces import Entry, ListChange, chain, encryption, redacted_value


def find(
    reader: TraceReader, search_id: str, by_request: bool = True
) -> Iterator[tuple[TraceLocation, Entry]]:
    """Yield each stored entry with this id, or of this request. Sensitive ids need the keys."""
    values = _stored_forms(reader, search_id)
    for place, entry in _lines_with(reader, values, b'"encrypted":'):
        if isinstance(entry, Entry):
            has_secret_id = not entry.ids.keys().isdisjoint(entry.redacted)
            ids = (reader.decrypted(entry) if has_secret_id else entry).ids
            if values & {entry.id, entry.shadow_of, by_request and entry.request_id, *ids.values()}:
                yield place, entry


def find_list_changes(
    reader: TraceReader, entry: str
) -> Iterator[tuple[TraceLocation, ListChange]]:
    """Yield each time that this entry was added to a live list, or left it."""
    values = _stored_forms(reader, entry)
    for place, line in _lines_with(reader, values):
        if isinstance(line, ListChange) and line.entry in values:
            yield place, line


def _stored_forms(reader: TraceReader, value: str) -> set[str | None]:
    return {trim(value), redacted_value(trim(value), reader.hash_key)} - {None}


def _lines_with(
    reader: TraceReader, values: set[str | None], *markers: bytes
) -> Iterator[tuple[TraceLocation, Line | None]]:
    """Decode only the lines that contain one of the values or markers."""
    spellings = [*markers] + [
        json.dumps(value, ensure_ascii=is_escaped).encode(errors="replace")
        for value in values
        for is_escaped in (False, True)
    ]
    for file in reader.files:
        for place, line in lines_of(file):
            if line.endswith(b"\n") and any(spelling in line for spelling in spellings):
                yield place, decode(chain.split(line)[0])


def erase(reader: TraceReader, search_id: str) -> dict[str, int]:
    """Make the encrypted values of each decision with this id unreadable, and count them."""
    counts = dict.fromkeys(("decisions", "erased", "not_encrypted"), 0)
    for place, entry in find(reader, search_id, by_request=False):  # callers choose those ids
        counts["decisions"] += 1
        if not entry.encrypted:
            counts["not_encrypted"] += 1
        else:
            try:
                encryption.erase(reader.folder, entry.encrypted)
            except (OSError, encryption.UnreadableError) as error:
                raise UsageError(f"{place}: its values cannot be erased: {error}") from None
            counts["erased"] += 1
    return counts
