"""The history that `backfill` reads, twice and a chunk at a time: a frame, or a file."""

import dataclasses
import os
import pickle
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
import pyarrow.parquet

from laya_plugins.build.pack.columns import infer
from laya_plugins.build.pack.sample import DataSample
from laya_plugins.errors import UsageError
from laya_plugins.io import chunks
from laya_plugins.io.options import ReadOptions, Row, column_renamer
from laya_plugins.io.reader import read_rows
from laya_plugins.io.samples import MAX_SAMPLE_ROWS
from shared_core.toolkit.records import Field

CHUNK_ROWS = 1 << 17


class Chunk(NamedTuple):
    records: Any
    """An Arrow table, or a list of dicts."""
    places: Any
    """Each record's row number or line number, for errors."""


class TableSource:
    """A pandas, Polars or Arrow table, or a Parquet file."""

    place_name = "row"

    def __init__(self, history: Any, expected: Mapping[str, Any]) -> None:
        try:
            if isinstance(history, Path):
                file = pyarrow.parquet.ParquetFile(history, buffer_size=1 << 20, pre_buffer=False)
                schema = file.schema_arrow
                self._batches = partial(file.iter_batches, CHUNK_ROWS)
            else:
                table = _as_arrow(history)
                schema, self._batches = table.schema, partial(table.to_batches, CHUNK_ROWS)
            self.names = list(map(column_renamer(expected), schema.names))
            self.empty = schema.empty_table().rename_columns(self.names)
        except (pyarrow.ArrowException, TypeError, ValueError) as error:
            cause = "; ".join(map(str, error.args))
            raise UsageError(f"the history cannot be read as a table: {cause}") from None

    def types(self, names: list[str]) -> dict[str, str]:
        """Return every column's name, with its feature type if it is one of `names`."""
        head = next((chunk.records for chunk in self.chunks()), self.empty)[:MAX_SAMPLE_ROWS]
        return {n: infer(n, head[n].to_pandas()).type if n in names else "" for n in self.names}

    def use(self, fields: list[Field]) -> None:
        """A table's columns have their types already."""

    def chunks(self) -> Iterator[Chunk]:
        first = 1
        for batch in filter(len, self._batches()):
            table = pyarrow.table(batch).rename_columns(self.names)
            yield Chunk(table, range(first, first := first + len(batch)))


class TextSource:
    """A CSV or JSON file. It is parsed once, and kept in `scratch` for the second reading."""

    place_name = "line"

    def __init__(
        self, path: Path, expected: Mapping[str, Any], options: ReadOptions, scratch: Path
    ) -> None:
        sample, rename = DataSample.open(path, None, options), column_renamer(expected)
        self._sample = sample.frame.rename(columns=rename)
        self._cells = self._sample if sample.raw_cells is None else sample.raw_cells
        self._path, self._options, self._spool = path, options, scratch / "records"
        self.names: list[str] = []
        """The columns of the records that have been read."""
        self._numbers: list[str] = []
        self._chunk_count: int | None = None

    def types(self, names: list[str]) -> dict[str, str]:
        return {n: infer(n, cells).type if n in names else "" for n, cells in self._sample.items()}

    def use(self, fields: list[Field]) -> None:
        """Read these fields by their types, and every other column as a number or as it is."""
        options = chunks.with_schema(fields, self._options)
        kinds = ["number" if dtype.kind in "fiu" else "text" for dtype in self._cells.dtypes]
        types = dict(zip(self._sample, kinds, strict=True)) | dict(options.types)
        self._options = dataclasses.replace(options, types=types)
        self._numbers = [name for name, kind in types.items() if kind == "number"]

    def chunks(self) -> Iterator[Chunk]:
        if self._chunk_count is not None:
            with self._spool.open("rb") as spool:
                yield from (pickle.load(spool) for _ in range(self._chunk_count))
            return
        count = 0
        with self._spool.open("wb") as spool:
            for rows in chunks.chunks(read_rows(self._path, self._options)):
                pickle.dump(chunk := self._chunk(rows), spool)
                count += 1
                yield chunk
        self._chunk_count = count

    def _chunk(self, rows: list[Row]) -> Chunk:
        names = dict.fromkeys(self.names)
        for row in rows:
            if not isinstance(row.record, dict):
                problem = row.problem or "expected an object"
                raise UsageError(f"{self._path}: line {row.line}: {problem}")
            names |= row.record
            for name in self._numbers:  # a label such as 0 is not to be written as 0.0
                if (
                    type(value := row.record.get(name)) is float
                    and value.is_integer()
                    and abs(value) < 2**53
                ):
                    row.record[name] = int(value)
        self.names = list(names)
        return Chunk([row.record for row in rows], [row.line for row in rows])


Source = TableSource | TextSource


def open_source(
    history: Any, expected: Mapping[str, Any], options: ReadOptions, scratch: Path
) -> Source:
    """Open a frame or a file. A column whose name nearly matches one in `expected` is renamed."""
    if not isinstance(history, str | os.PathLike):
        return TableSource(history, expected)
    if not (path := Path(history)).is_file():
        raise UsageError(f"{path} is not a file; give a file of past records")
    with path.open("rb") as file:
        is_parquet = file.read(4) == b"PAR1"
    return (
        TableSource(path, expected) if is_parquet else TextSource(path, expected, options, scratch)
    )


def _as_arrow(frame: Any) -> Any:
    if hasattr(frame, "iloc"):
        return pyarrow.Table.from_pandas(frame, preserve_index=False)
    if not hasattr(frame, "columns"):
        raise TypeError("give a pandas, Polars or Arrow table")
    return frame.to_arrow() if hasattr(frame, "to_arrow") else pyarrow.table(frame)
