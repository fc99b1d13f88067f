"""Finding a decision in a trace, by its id or by the value of an `id` feature, and erasing it."""

import json
from collections.abc import Iterator

from laya_plugins.analysis.audit.chains import TraceLocation, decode, lines_of
from laya_plugins.analysis.audit.records import TraceReader
from laya_plugins.errors import UsageError
from shared_core.toolkit.records import trim
from shared_core.toolkit.traces import Entry, chain, encryption, redacted_value


def find(
    reader: TraceReader, search_id: str, by_request: bool = True
) -> Iterator[tuple[TraceLocation, Entry]]:
    """Yield each stored entry with this id, or of this request. Sensitive ids need the keys."""
    values = {trim(search_id), redacted_value(trim(search_id), reader.hash_key)} - {None}
    spellings = [b'"encrypted":'] + [
        json.dumps(value, ensure_ascii=is_escaped).encode(errors="replace")
        for value in values
        for is_escaped in (False, True)
    ]
    for file in reader.files:
        for place, line in lines_of(file):
            if not (line.endswith(b"\n") and any(spelling in line for spelling in spellings)):
                continue
            if isinstance(entry := decode(chain.split(line)[0]), Entry):
                has_secret_id = not entry.ids.keys().isdisjoint(entry.redacted)
                ids = (reader.decrypted(entry) if has_secret_id else entry).ids
                if values & {
                    entry.id,
                    entry.shadow_of,
                    by_request and entry.request_id,
                    *ids.values(),
                }:
                    yield place, entry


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
