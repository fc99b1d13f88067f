"""Looking a decision up, by its own id or by the value of an `id` feature."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from laya_plugins.analysis.audit.chains import Place, decode, lines_of
from shared_core.toolkit.records import trim
from shared_core.toolkit.traces import Entry, chain, hidden


def find(files: Sequence[Path], wanted: str, key: str | None) -> Iterator[tuple[Place, Entry]]:
    values = {trim(wanted), hidden(trim(wanted), key)} - {None}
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
