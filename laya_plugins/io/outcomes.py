"""A file of outcomes, indexed on disk so that they can be joined to any number of records."""

import dataclasses
import pickle
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from laya_plugins.errors import UsageError
from laya_plugins.io.options import ReadOptions
from laya_plugins.io.reader import read_rows
from shared_core.api.errors import show
from shared_core.toolkit.records import documents, scalars, trim
from shared_core.toolkit.traces import Entry, redacted_value


def value_in(record: Any, column: str) -> Any:
    """Return a record's value for a column, whose name may have dots, or None."""
    return next(documents.find_values(record, column), None)


def _key(value: Any) -> bytes | None:
    try:
        text = "" if scalars.is_missing(value) else trim(scalars.to_name(value))
    except (TypeError, ValueError):
        return None
    return text.encode(errors="surrogatepass") or None


class Outcomes:
    """The labels in a file, by the value of `id_column`. For one id, the last row counts.

    `hash_key` is the `trace_key` with which a trace may have hashed its ids.
    """

    def __init__(
        self,
        path: Path,
        id_column: str,
        label: tuple[str, str],
        options: ReadOptions,
        hash_key: str | None,
    ) -> None:
        """`label` is the name and the type of the column that has the outcome."""
        self.id_column, self._name, self._hash_key = id_column, path.name, hash_key
        self._database = database = sqlite3.connect("")  # a temporary file
        database.execute("CREATE TABLE outcomes (id PRIMARY KEY, hash, label, line, uses)")
        types = {id_column: "id", label[0]: label[1]}
        options = dataclasses.replace(options, types=types, required=frozenset(types))
        self._rows = self._incomplete = 0
        self._first_id: Any = None
        rows = self._read(path, label[0], options)
        database.executemany("INSERT OR REPLACE INTO outcomes VALUES (?, ?, ?, ?, 0)", rows)
        database.execute("CREATE INDEX by_hash ON outcomes (hash) WHERE hash NOT NULL")

    def _read(self, path: Path, label: str, options: ReadOptions) -> Iterator[tuple[Any, ...]]:
        for row in read_rows(path, options):
            if row.problem:
                raise UsageError(f"{path}: line {row.line}: {row.problem}")
            key, truth = _key(value_in(row.record, self.id_column)), value_in(row.record, label)
            if key is None or scalars.is_missing(truth):
                self._incomplete += 1
                continue
            self._rows += 1
            hashed = redacted_value(key.decode(errors="surrogatepass"), self._hash_key)
            yield key, _key(hashed), pickle.dumps(truth), row.line

    def labels(self) -> Iterator[Any]:
        """Yield each different label."""
        rows = self._database.execute("SELECT DISTINCT label FROM outcomes")
        return (pickle.loads(label) for (label,) in rows)

    def id_of(self, entry: Entry) -> Any:
        """Return a traced decision's value for `id_column`, which may also be its own id."""
        for part in (entry.ids, entry.inputs):
            if self.id_column in part:
                return part[self.id_column]
        return entry.id if self.id_column in ("id", "decision_id") else None

    def look_up(self, ids: Sequence[Any]) -> list[tuple[Any, str] | None]:
        """Return for each id its label and the place of that label, or None if it has none."""
        if self._first_id is None:
            self._first_id = next((value for value in ids if value is not None), "")
        query = "UPDATE outcomes SET uses = uses + 1 WHERE id = :id"
        query += " OR hash = :id" * bool(self._hash_key) + " RETURNING label, line"
        rows = (self._database.execute(query, {"id": _key(value)}).fetchone() for value in ids)
        return [row and (pickle.loads(row[0]), f"{self._name}: line {row[1]}") for row in rows]

    def close(self) -> list[str]:
        """Delete the index, and return notes on the rows that did not join one to one.

        Raises `UsageError` if none joined at all.
        """
        kept, unused, shared = self._database.execute(
            "SELECT count(), total(uses = 0), total(uses > 1) FROM outcomes"
        ).fetchone()
        self._database.close()
        if unused == kept > 0 and self._first_id is not None:
            raise UsageError(
                f"{self._name}: no row's {self.id_column} matches a record's, which look like "
                f"{show(self._first_id)}; check --id, and how the ids are written"
            )
        counts = {
            "lack an id or a label, and are left out": self._incomplete,
            "are replaced by a later row with the same id": self._rows - kept,
            f"match no record's {self.id_column}": unused,
            "match several records, and count for each of them": shared,
        }
        return [f"{self._name}: {n:,.0f} row(s) {text}" for text, n in counts.items() if n]
