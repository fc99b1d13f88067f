"""Writing decisions as JSON Lines, CSV or Parquet, with chosen columns of their records."""

import codecs
import contextlib
import csv
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

import msgspec
import numpy as np

from laya_plugins.io.cells import as_text, as_text_cell
from laya_plugins.io.options import Row, column_renamer
from shared_core.api.decision import Decision, Decisions
from shared_core.api.errors import suggest
from shared_core.toolkit.bundles import ModelSection
from shared_core.toolkit.pipelines import to_arrow
from shared_core.toolkit.records import documents

log = logging.getLogger("laya_plugins")

Chunk = Sequence[tuple[Row, Decision]]
Write = Callable[[Chunk], None]
Kept = Mapping[str, str]
"""For each kept column's name in the output, its key in a record."""

ROW_GROUP_ROWS = 65_536
_CSV_FIELDS = ["action", "labels", "confidence", "source", "rung", "gated", "rules", "flags"]
_CSV_FIELDS += ["version", "id", "error"]

_encode = msgspec.json.Encoder(enc_hook=str).encode


def kept_columns(names: Iterable[str], features: Iterable[str]) -> Kept:
    """Find the record's key for each name. "Amount" is the feature `amount`, as in a header."""
    kept, known = {}, dict.fromkeys(features, "")
    for name in names:
        kept[name] = key = column_renamer(known)(name)
        known[key] = ""
    return kept


def kept_values(record: Any, names: Kept) -> dict[str, Any]:
    """Return a record's kept values. Dots in a key may stand for nested objects."""
    return {name: next(documents.find_values(record, key), None) for name, key in names.items()}


def warn_of_absent_columns(first_record: Any, names: Kept) -> None:
    """JSON has no header, so a misspelt name would give only nulls."""
    for name, key in names.items() if isinstance(first_record, dict) else ():
        if not list(documents.find_values(first_record, key)):
            log.warning("--keep: the first record has no %r; %s", name, suggest(name, first_record))


def record_member(record: Any, names: Kept) -> bytes:
    """Return `"record":{...},` with the kept values, or nothing if there are no names."""
    if not names:
        return b""
    values = kept_values(record, names)
    try:
        return b'"record":%b,' % _encode(values)
    except UnicodeError:  # a lone surrogate, which JSON can hold only as an escape
        return b'"record":%b,' % json.dumps(values, default=str).encode()


@contextlib.contextmanager
def json_writer(file: IO[bytes], keep: Kept) -> Iterator[Write]:
    def write(chunk: Chunk) -> None:
        for row, decision in chunk:
            file.write(b"{%b%b\n" % (record_member(row.record, keep), _encode(decision)[1:]))
        file.flush()

    yield write


@contextlib.contextmanager
def csv_writer(file: IO[bytes], keep: Kept, model: ModelSection) -> Iterator[Write]:
    text = codecs.getwriter("utf-8-sig")(file, "replace")  # the BOM tells Excel that it is UTF-8
    writer, prefix = csv.writer(text), "score" if model.kind == "scores" else "p"
    names = [*_CSV_FIELDS, *(f"{prefix}.{name}" for name in model.classes)]
    writer.writerow(["line", *map(as_text_cell, _kept_names(keep, ["line", *names])), *names])

    def write(chunk: Chunk) -> None:
        for row, decision in chunk:
            kept = kept_values(row.record, keep).values()
            cells = [as_text(v) if isinstance(v, dict | list) else v for v in kept]
            fields = (getattr(decision, name) for name in _CSV_FIELDS)
            cells += [" ".join(value) if isinstance(value, tuple) else value for value in fields]
            scores = decision.probabilities or decision.scores or dict.fromkeys(model.classes)
            writer.writerow([row.line, *map(as_text_cell, cells), *scores.values()])
        file.flush()

    yield write


@contextlib.contextmanager
def parquet_writer(
    file: IO[bytes], keep: Kept, kept_types: Mapping[str, Any], model: ModelSection
) -> Iterator[Write]:
    """`kept_types` has the Arrow type of each kept key, or None to write it as text."""
    import pyarrow.parquet

    def table_of(chunk: Chunk) -> Any:
        decisions, blank = [decision for _, decision in chunk], dict.fromkeys(model.classes)
        scores = [[*(d.probabilities or d.scores or blank).values()] for d in decisions]
        results = to_arrow(Decisions(decisions, np.array(scores, np.float32)), model)
        records = [kept_values(row.record, keep) for row, _ in chunk]
        columns = {"line": pyarrow.array([row.line for row, _ in chunk], pyarrow.int64())}
        names = _kept_names(keep, [*columns, *results])
        for output_name, (name, key) in zip(names, keep.items(), strict=True):
            kind = kept_types[key]
            values = [record[name] if kind else as_text(record[name]) for record in records]
            columns[output_name] = pyarrow.array(values, kind or pyarrow.string())
        return pyarrow.table(columns | results)

    def write(chunk: Chunk) -> None:
        pending.append(table_of(chunk))
        if sum(map(len, pending)) >= ROW_GROUP_ROWS:
            write_pending()

    def write_pending() -> None:
        writer.write_table(pyarrow.concat_tables(pending))
        del pending[1:]

    pending = [table_of([])]
    with pyarrow.parquet.ParquetWriter(file, pending[0].schema) as writer:
        try:
            yield write
        finally:
            write_pending()


def _kept_names(keep: Iterable[str], taken: Sequence[str]) -> list[str]:
    return [f"record.{name}" if name in taken else name for name in keep]
