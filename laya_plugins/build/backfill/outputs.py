"""Writing records with their windows: to a frame, or to a Parquet, CSV or JSON Lines file."""

import csv
import logging
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow
import pyarrow.parquet

from laya_plugins.build.backfill.sources import Chunk, Source, TableSource
from laya_plugins.errors import UsageError
from laya_plugins.io.cells import as_text_cell
from shared_core.toolkit.batches import Matrix

log = logging.getLogger("laya_plugins")

Chunks = Iterable[tuple[Chunk, Matrix]]


def with_columns(frame: Any, names: list[str], values: Matrix) -> Any:
    """Return a pandas, Polars or Arrow table with a column added for each name."""
    columns = dict(zip(names, values.T, strict=True))
    if hasattr(frame, "iloc"):
        return frame.assign(**columns)
    if hasattr(frame, "with_columns"):
        series = type(frame.to_series())  # Polars is the caller's dependency
        return frame.with_columns(series(*pair, nan_to_null=True) for pair in columns.items())
    for name, column in columns.items():
        frame = frame.append_column(name, pyarrow.array(column, from_pandas=True))
    return frame


def writer_for(out: Path, source: Source) -> Callable[[Path, list[str], Chunks], int]:
    """Return the function that writes the format that `out` is named for, and counts the rows."""
    writers: dict[str, Any] = {".csv": partial(_write_csv, source), ".jsonl": _write_json_lines}
    if isinstance(source, TableSource):
        writers[".parquet"] = partial(_write_parquet, source)
    if out.suffix.lower() not in writers:
        why = "Parquet is written only from Parquet, so " * (out.suffix.lower() == ".parquet")
        raise UsageError(f"{out}: {why}end the name with {' or '.join(writers)}")
    return writers[out.suffix.lower()]  # type: ignore[no-any-return]


def _write_parquet(source: TableSource, path: Path, names: list[str], chunks: Chunks) -> int:
    schema, count = with_columns(source.empty, names, np.empty((0, len(names)))).schema, 0
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for chunk, values in chunks:
            writer.write_table(with_columns(chunk.records, names, values))
            count += len(values)
    return count


def _write_json_lines(path: Path, names: list[str], chunks: Chunks) -> int:
    encoder, count = msgspec.json.Encoder(enc_hook=str, decimal_format="number"), 0
    with path.open("wb") as file:
        for records in _records(names, chunks):
            file.write(encoder.encode_lines(records))
            count += len(records)
    return count


def _write_csv(source: Source, path: Path, names: list[str], chunks: Chunks) -> int:
    count, escaped = 0, 0
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        for records in _records(names, chunks):
            header = [*source.names, *names]  # known once the history has been read
            if not count:
                writer.writerow(map(as_text_cell, header))
            for record in records:
                cells = [_flat(record.get(name)) for name in header]
                writer.writerow(written := list(map(as_text_cell, cells)))
                escaped += written != cells
            count += len(records)
    if escaped:
        log.warning(
            "%s record(s) have text that a spreadsheet would run as a formula, so it got a leading "
            "apostrophe; to keep it unchanged, write a .jsonl file",
            f"{escaped:,}",
        )
    return count


def _flat(cell: Any) -> Any:
    return msgspec.json.encode(cell).decode() if isinstance(cell, list | dict) else cell


def _records(names: list[str], chunks: Chunks) -> Iterator[list[dict[str, Any]]]:
    for (records, _), values in chunks:
        rows = np.where(np.isnan(values), None, values).tolist()  # type: ignore[call-overload]
        records = records if isinstance(records, list) else records.to_pylist()
        yield [
            record | dict(zip(names, row, strict=True))
            for record, row in zip(records, rows, strict=True)
        ]
