"""Computing the windows of a history of any size and order.

The serving parser makes the events, DuckDB sorts them on disk by key and time, and the serving
kernels count them. DuckDB then sorts the values back into the history's order.
"""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow
from numpy.typing import NDArray

from laya_plugins.build.backfill.sources import Chunk, Source
from laya_plugins.build.windows.definitions import Definitions
from laya_plugins.errors import UsageError
from shared_core.toolkit.batches import Batch, Matrix
from shared_core.toolkit.windows import ACTION, ADD, EVENT, GroupReader, SortedCounter

log = logging.getLogger("laya_plugins")

MEMORY_LIMIT = "512MiB"
"""DuckDB's. What does not fit goes to disk."""
THREADS = 4
"""Each thread needs a share of `MEMORY_LIMIT`."""
COUNTED_AT_ONCE = 4096
"""So few events stay in the processor's cache."""
STORED_AT_ONCE = 1 << 17
ID_MASK = np.uint64(2**32 - 1)

Columns = Mapping[str, NDArray[Any]]


class Engine:
    """`scratch` is an empty folder. Raises `UsageError` if the windows do not fit the history."""

    def __init__(self, definitions: Definitions, source: Source, scratch: Path) -> None:
        self._source, self._scratch = source, scratch
        types = source.types(definitions.columns)
        if repeated := [name for name in definitions.tables if name in types]:
            raise UsageError(f"the history has a column {repeated[0]!r} already; remove it")
        names = dict.fromkeys([*definitions.declared, *definitions.columns])
        self._parser, self._windows = definitions.open([definitions.field(n, types) for n in names])
        source.use(list(self._parser.fields.values()))
        # As in serving, a retry is a record whose fields all equal those of an earlier one.
        content = definitions.declared if definitions.is_bundle else types
        outcome = {ACTION} if definitions.counts_actions else set()
        self._content = sorted({*content, *(name.split(".")[0] for name in content)} - outcome)
        self._ids = definitions.only_ids
        """Their values matter only as a part of the content."""
        ids = {window.id for window in definitions.windows}
        self._id_names = sorted({*ids, *(name.split(".")[0] for name in ids)})
        """A nested id is hashed with the rest of its column."""
        self.names = list(definitions.tables)

    def chunks(self) -> Iterator[tuple[Chunk, Matrix]]:
        """Yield the history's chunks, each with its windows as `[rows, names]`."""
        readers = self._windows.readers
        files = [self._scratch / f"values{number}" for number in range(len(readers))]
        config = {"memory_limit": MEMORY_LIMIT, "temp_directory": str(self._scratch / "sort")}
        config |= {"threads": str(THREADS), "autoinstall_known_extensions": "false"}
        try:
            with duckdb.connect(config=config) as database:  # type: ignore[arg-type, unused-ignore]
                rows = self._store_events(database)
                reused_ids = 0
                for number, (reader, file) in enumerate(zip(readers, files, strict=True)):
                    file.touch()
                    found = rows and _count(database, f"events{number}", reader, file)
                    reused_ids = max(reused_ids, found)
        except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
            raise UsageError(
                f"the history could not be sorted in {self._scratch}: {error}"
            ) from None
        if reused_ids:
            log.warning(
                "%s record(s) have the id, key and time of the one before them but differ in "
                "another column, so they count as new records; if they are retries, remove the "
                "columns that callers do not send",
                f"{reused_ids:,}",
            )
        with contextlib.ExitStack() as stack:
            opened = [stack.enter_context(file.open("rb")) for file in files]
            for chunk in self._source.chunks():
                values = np.empty((len(chunk.places), len(self.names)))
                for reader, stream in zip(readers, opened, strict=True):
                    part = np.fromfile(stream, count=len(values) * len(reader.slots))
                    columns = reader.slots - self._windows.slots.counts.start
                    values[:, columns] = part.reshape(len(values), -1)
                yield chunk, values

    def _store_events(self, database: Any) -> int:
        """Make a table for each group, with a row for each record. Returns their number."""
        count = 0
        for chunk in self._source.chunks():
            batch, everything = self._parse(chunk), np.ones(len(chunk.places), bool)
            content = _hash_records(database, chunk.records, self._content, self._id_names)
            parts = self._windows.events(
                batch, self._windows.readers, everything, ADD, (content, content)
            )
            for number, (rows, events) in enumerate(parts):
                columns = {name: events.records[name] for name in ("key", "time", "content")}
                columns |= {f"amount{n}": column for n, column in enumerate(events.amounts.T)}
                _append(database, f"events{number}", {"position": count + rows, **columns})
                keyless = np.flatnonzero(np.bincount(rows, minlength=len(batch)) == 0)
                missing = np.full((len(keyless), len(self._windows.readers[number].slots)), np.nan)
                _append(database, f"events{number}_values", _by_position(count + keyless, missing))
            count += len(batch)
        return count

    def _parse(self, chunk: Chunk) -> Batch:
        records = chunk.records
        if isinstance(records, pyarrow.Table):
            names = [name for name in records.column_names if name in self._parser.columns]
            records = pyarrow.table({name: self._simplified(name, records[name]) for name in names})
        batch = self._parser.many(records)
        for row, problem in sorted(batch.problems.items())[:1]:
            place = f"{self._source.place_name} {chunk.places[row]}"
            raise UsageError(f"the history, {place}: {problem.text}; correct or remove that record")
        return batch

    def _simplified(self, name: str, column: Any) -> Any:
        """Return a column with the same meaning, which the parser reads faster."""
        field = self._parser.fields.get(name)
        if field and field.type == "id" and pyarrow.types.is_integer(column.type):
            is_read = name not in self._ids or column.null_count
            return column.cast("string") if is_read else pyarrow.repeat("valid", len(column))
        is_seconds = field and field.type == "time" and field.per_second == 1
        if is_seconds and pyarrow.types.is_timestamp(column.type):
            microseconds = column.cast(pyarrow.timestamp("us", column.type.tz), safe=False)
            return pyarrow.array(microseconds.cast("int64").to_numpy() / 1e6, from_pandas=True)
        return column


def _hash_records(database: Any, records: Any, names: list[str], id_names: list[str]) -> Any:
    """Hash each record's values in some columns. The bits of `ID_MASK` depend only on its ids."""
    if isinstance(records, pyarrow.Table):
        names = [name for name in names if name in records.column_names]
        columns = [_hashable(records[name]) for name in names]
    else:
        columns = [[repr(record.get(name)) for record in records] for name in names]
    table = pyarrow.table(columns, [f"c{number}" for number in range(len(columns))])
    everything = ", ".join(table.column_names)
    ids = ", ".join(f"c{n}" for n, name in enumerate(names) if name in id_names)
    query = f"xor(hash({everything}) >> 32 << 32, hash({ids})) AS hashed"
    try:
        return database.from_arrow(table).select(query).fetchnumpy()["hashed"]
    except duckdb.NotImplementedException as error:
        raise UsageError(f"a column's type cannot be read ({error}); cast or drop it") from None


def _hashable(column: Any) -> Any:
    """Cast a column whose type DuckDB refuses, or hashes without some of its digits."""
    kind, types = column.type, pyarrow.types
    if types.is_timestamp(kind) or types.is_duration(kind):
        return column.cast("int64")
    if types.is_decimal(kind):
        return column.cast("string")
    return column.cast("float32") if types.is_float16(kind) else column


def _count(database: Any, table: str, reader: GroupReader, file: Path) -> int:
    """Write a group's values to `file`, in the order of the history.

    Returns how many records look like a retry of the one before them, but have other content.
    """
    counter, reused_ids = SortedCounter(reader.group), 0
    for stored in _sorted(database, table, "key, time, position"):
        changed = stored["content"][1:] ^ stored["content"][:-1]
        is_tied = (np.diff(stored["key"]) == 0) & (np.diff(stored["time"]) == 0)
        reused_ids += int(np.count_nonzero(is_tied & (changed != 0) & (changed & ID_MASK == 0)))
        records = np.zeros(len(stored["key"]), EVENT)
        # The content includes the id, so it is enough to find retries.
        records["key"], records["time"], records["id"] = (
            stored["key"],
            stored["time"],
            stored["content"],
        )
        amounts = np.column_stack([c for name, c in stored.items() if name.startswith("amount")])
        edges = [*range(0, len(records), COUNTED_AT_ONCE), len(records)]
        results = [counter.count(records[a:b], amounts[a:b]) for a, b in itertools.pairwise(edges)]
        values = reader.values_in(np.vstack(results))
        _append(database, f"{table}_values", _by_position(stored["position"], values))
    with file.open("wb") as stream:
        for stored in _sorted(database, f"{table}_values", "position"):
            np.column_stack([stored[f"value{n}"] for n in range(len(reader.slots))]).tofile(stream)
    return reused_ids


def _by_position(positions: NDArray[Any], values: Matrix) -> Columns:
    return {"position": positions} | {f"value{n}": column for n, column in enumerate(values.T)}


def _append(database: Any, table: str, columns: Columns) -> None:
    database.register("part", pyarrow.table(columns))
    database.execute(f"CREATE TABLE IF NOT EXISTS {table} AS FROM part LIMIT 0")
    database.execute(f"INSERT INTO {table} FROM part")


def _sorted(database: Any, table: str, order: str) -> Iterator[Columns]:
    """Yield a table's rows in order, some at a time, and then drop it."""
    with database.cursor() as cursor:
        query = cursor.sql(f"FROM {table} ORDER BY {order}")
        for batch in query.to_arrow_reader(STORED_AT_ONCE):
            yield {name: batch[name].to_numpy() for name in batch.schema.names}
    database.execute(f"DROP TABLE {table}")
