"""Finding a decision in a trace, by its id or by the value of an `id` feature."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from laya_plugins.analysis.audit.chains import TraceLocation, decode, lines_of
from shared_core.toolkit.records import trim
from shared_core.toolkit.traces import Entry, chain, redacted_value


def find(
    files: Sequence[Path], search_id: str, key: str | None
) -> Iterator[tuple[TraceLocation, Entry]]:
    """Yield each entry with this id. With the trace's `key`, sensitive ids are matched by hash."""
    values = {trim(search_id), redacted_value(trim(search_id), key)} - {None}
    spellings = {
        json.dumps(value, ensure_ascii=is_escaped).encode(errors="replace")
        for value in values
        for is_escaped in (False, True)
    }
    for file in files:
        for place, line in lines_of(file):
            if line.endswith(b"\n") and any(spelling in line for spelling in spellings):
                entry = decode(chain.split(line)[0])
                if isinstance(entry, Entry) and values & {entry.id, *entry.ids.values()}:
                    yield place, entry
