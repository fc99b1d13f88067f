"""Writing a trace as a table, with a row for each served decision."""

import contextlib
import csv
import itertools
import json
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from laya_plugins.analysis.audit.records import ERASED, TraceReader
from laya_plugins.errors import UsageError
from laya_plugins.io.cells import as_text, as_text_cell
from laya_plugins.io.outcomes import Outcomes
from shared_core.api.errors import suggest
from shared_core.api.extras import require
from shared_core.toolkit.traces import Entry

CHUNK_ROWS = 8192
_ERASED = "have empty cells where their sensitive values were erased"
_DECRYPTED = "have sensitive values in clear text, which `audit erase` cannot reach in this file"

Columns = dict[str, type]
"""The Python type of each column's values: a number, `bool`, `list` for a vector, or `str`."""
Chunks = Iterator[list[dict[str, Any]]]


class LabelColumn:
    """The column that is joined from outcomes. It has numbers or bools if every label is one."""

    def __init__(self, name: str, outcomes: Outcomes, default: str | None) -> None:
        self.name, self.outcomes, self._default = name, outcomes, default
        labels = itertools.chain(outcomes.labels(), [default] if default else [])
        types = {type(self._parse(label)) for label in labels}
        self.type: type = (
            float if types == {int, float} else types.pop() if len(types) == 1 else str
        )

    @staticmethod
    def _parse(label: Any) -> Any:
        with contextlib.suppress(ValueError):
            if isinstance(value := json.loads(str(label).lower()), int | float):
                return value
        return str(label)

    def values(self, entries: Sequence[Entry]) -> list[Any]:
        found = self.outcomes.look_up(list(map(self.outcomes.id_of, entries)))
        labels = [outcome[0] if outcome else self._default for outcome in found]
        return [cell if cell is None or self.type is str else self._parse(cell) for cell in labels]


def export(
    reader: TraceReader, out: Path, model: str | None, label: LabelColumn | None
) -> tuple[int, list[str]]:
    """Write the decisions of one bundle name to Parquet or CSV. Return their number, and notes.

    The trace is read twice: first for its columns and its shadow decisions, then for its rows.
    """
    writers = {".parquet": _write_parquet, ".csv": _write_csv}
    if not (write := writers.get(out.suffix.lower())):
        raise UsageError(f"{out}: end the name with .parquet or .csv")
    counts: Counter[str] = Counter()
    with contextlib.closing(sqlite3.connect("")) as shadows:  # a temporary file
        shadows.execute("CREATE TABLE shadows (id PRIMARY KEY, cells)")
        model, columns, ends = _survey(reader, model, shadows)
        if label and label.name in columns:
            raise UsageError(f"--label: the trace already has a column {label.name!r}")
        columns |= {label.name: label.type} if label else {}

        def entries() -> Iterator[Entry]:
            for place, stored in reader.entries():
                if (
                    place.line <= ends.get(place.file, 0)
                    and stored.model == model
                    and _is_row(stored)
                ):
                    yield (entry := reader.decrypted(stored))
                    counts[_ERASED] += entry.encrypted == ERASED
                    counts[_DECRYPTED] += bool(stored.encrypted and not entry.encrypted)

        def rows(remaining: Iterator[Entry]) -> Chunks:
            while chunk := list(itertools.islice(remaining, CHUNK_ROWS)):
                table = [_cells(entry) | _shadow_of(entry, shadows) for entry in chunk]
                if label:
                    for row, value in zip(table, label.values(chunk), strict=True):
                        row[label.name] = value
                yield table

        draft = out.with_name(f".{out.name}.part")
        try:
            count = write(draft, columns, rows(entries()))
            notes = [*reader.problems, *(label.outcomes.close() if label else ())]
            draft.replace(out)
        finally:
            draft.unlink(missing_ok=True)
    return count, notes + [f"{n:,} row(s) {text}" for text, n in counts.items() if n]


def _is_row(entry: Entry) -> bool:
    return not entry.shadow_of and not (entry.error or "").startswith("[InvalidInput]")


def _survey(
    reader: TraceReader, model: str | None, shadows: sqlite3.Connection
) -> tuple[str, Columns, dict[Path, int]]:
    """Store the shadow decisions. Return the bundle's name, its columns, and each file's end."""
    seen: dict[str, dict[str, set[type]]] = defaultdict(lambda: defaultdict(set))
    ends = {}
    for place, entry in reader.entries():
        ends[place.file], cells = place.line, {}
        if entry.shadow_of:
            cells = _answer(entry, "shadow")
            stored = entry.shadow_of, json.dumps(cells)
            shadows.execute("INSERT OR REPLACE INTO shadows VALUES (?, ?)", stored)
        elif _is_row(entry):
            cells = _cells(reader.decrypted(entry))
        for name, value in cells.items():
            seen[entry.model][name].add(type(value))
    if not seen:
        raise UsageError("the trace has no decisions")
    if (model := model or (next(iter(seen)) if len(seen) == 1 else "")) not in seen:
        raise UsageError(f"--model: name a bundle of this trace; {suggest(model, seen)}")
    types = {name: found - {type(None)} for name, found in seen[model].items()}
    columns = {name: found.pop() if len(found) == 1 else str for name, found in types.items()}
    in_order = sorted(columns, key=lambda name: name.startswith(("decision_", "shadow_")))
    return model, {name: columns[name] for name in in_order}, ends


def _cells(entry: Entry) -> dict[str, Any]:
    inputs = {
        name: json.dumps(value) if type(value) is list and {*map(type, value)} != {float} else value
        for name, value in entry.inputs.items()
    }
    about = {"decision_id": entry.id, "decision_time": entry.time}
    return entry.ids | inputs | (entry.counts or {}) | about | _answer(entry, "decision")


def _answer(entry: Entry, prefix: str) -> dict[str, Any]:
    cells: dict[str, Any] = {"version": entry.version, "action": entry.action}
    cells |= {"source": entry.source, "error": entry.error}
    lists = {"rules": entry.rules, "flags": entry.flags, "labels": entry.labels}
    cells |= {name: "|".join(items) for name, items in lists.items() if items is not None}
    scores = entry.probabilities or entry.scores or entry.model_scores or {}
    cells |= {f"score_{name}": score for name, score in scores.items()}
    cells |= {f"reason_{rank}": name for rank, (name, _) in enumerate(entry.reasons, start=1)}
    return {f"{prefix}_{name}": value for name, value in cells.items()}


def _shadow_of(entry: Entry, shadows: sqlite3.Connection) -> dict[str, Any]:
    found = shadows.execute("SELECT cells FROM shadows WHERE id = ?", [entry.id]).fetchone()
    return json.loads(found[0]) if found else {}


def _write_parquet(path: Path, columns: Columns, chunks: Chunks) -> int:
    require("parquet", "pyarrow")
    import pyarrow.parquet

    number = pyarrow.float64()
    types = {
        float: number,
        int: pyarrow.int64(),
        bool: pyarrow.bool_(),
        list: pyarrow.list_(number),
    }
    schema = pyarrow.schema({n: types.get(kind, pyarrow.string()) for n, kind in columns.items()})
    count = 0
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for rows in chunks:
            table = {name: [row.get(name) for row in rows] for name in columns}
            table |= {n: list(map(as_text, table[n])) for n in columns if columns[n] not in types}
            writer.write_table(pyarrow.table(table, schema))
            count += len(rows)
    return count


def _write_csv(path: Path, columns: Columns, chunks: Chunks) -> int:
    count = 0
    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(as_text_cell, columns))
        for rows in chunks:
            writer.writerows(map(as_text_cell, map(row.get, columns)) for row in rows)
            count += len(rows)
    return count
