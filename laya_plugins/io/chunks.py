"""Reading a file with a bundle's schema, and deciding its records a chunk at a time."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from laya_plugins.errors import UsageError
from laya_plugins.io.numbers import MISSING_TO_PANDAS
from laya_plugins.io.options import ReadOptions, Row
from laya_plugins.io.ordering import sort_on_disk
from laya_plugins.io.reader import read_rows
from shared_core.api.decision import Decision
from shared_core.api.errors import at_place
from shared_core.toolkit.batches import Batch
from shared_core.toolkit.pipelines import Pipeline, Runtime, run_stages
from shared_core.toolkit.records import Field, fold
from shared_core.toolkit.rules import Policy, leaves

log = logging.getLogger("laya_plugins")

CHUNK_ROWS = 2048


def rows_for(
    pipeline: Pipeline,
    path: Path,
    options: ReadOptions,
    extra_columns: Mapping[str, str] = {},
    by_time: bool = True,
) -> Iterator[Row]:
    """Read a file's rows, with the bundle's features as the schema.

    `extra_columns` maps the names of any other required columns, such as a label, to their types.
    `by_time` applies `in_time_order`.
    """
    rows = read_rows(path, with_schema(pipeline.fields, options, extra_columns, [pipeline.policy]))
    return in_time_order(pipeline, rows) if by_time else rows


def in_time_order(pipeline: Pipeline, rows: Iterator[Row]) -> Iterator[Row]:
    """Sort rows by the `time` of the bundle's windows, if it has any, as they once arrived."""
    if not (pipeline.windows and pipeline.windows.times):
        return rows
    slot, parse = pipeline.windows.times[0].slot, pipeline.parser.records
    numbered = (row._replace(position=position) for position, row in enumerate(rows))
    return sort_on_disk(
        pair
        for chunk in chunks(numbered)
        for pair in zip(parse(records_of(chunk)).values[:, slot].tolist(), chunk, strict=True)
    )


def with_schema(
    fields: Sequence[Field],
    options: ReadOptions,
    extra_columns: Mapping[str, str] = {},
    policies: Sequence[Policy] = (),
) -> ReadOptions:
    """Return `options` with the column types, required columns and missing values of `fields`."""
    required = [f.name for f in fields if not f.feature.optional and f.feature.default is None]
    types = {**extra_columns, **{field.name: field.type for field in fields}}
    optional = (field for field in fields if field.name not in required)
    categories = [f for f in optional if f.type == "category" and (f.listed or f.in_model)]
    missing_values = {field.name: _missing_values(field, policies) for field in categories}
    required_columns = frozenset([*required, *extra_columns])
    return dataclasses.replace(
        options, types=types, required=required_columns, missing_values=missing_values
    )


def _missing_values(field: Field, policies: Sequence[Policy]) -> frozenset[str]:
    """Return the words, such as "NA", that mean a missing value in this category.

    These are the words that pandas read as missing in training, except any that the feature lists
    or that a rule or gate refers to.
    """
    referenced = list(field.listed)
    for policy in policies:
        checks = (c for rule in [*policy.rules, *policy.gates] for c in leaves(rule.when))
        for check in (check for check in checks if field.name in check.names()):
            referenced += map(str, check.constants())
            lists = (policy.lists.values(node.value) for node in check.walk() if node.op == "@")
            referenced += (entry for entries in lists for entry in entries)
    real_values = {fold(str(value)) for value in referenced}
    return frozenset(word for word in MISSING_TO_PANDAS if word and fold(word) not in real_values)


def chunks(rows: Iterator[Row], size: int = CHUNK_ROWS) -> Iterator[list[Row]]:
    """Group rows into chunks. After a read error, yield the rows read so far and then raise it."""
    chunk: list[Row] = []
    try:
        for row in rows:
            chunk.append(row)
            if len(chunk) == size:
                yield chunk
                chunk = []
    except UsageError:
        yield from filter(None, [chunk])
        raise
    yield from filter(None, [chunk])


def records_of(rows: Iterable[Row]) -> list[Any]:
    """Return the rows' records. A non-object becomes a string, which the parser then rejects."""
    return [row.record if isinstance(row.record, dict) else str(row.record) for row in rows]


def decide_batches(pipeline: Pipeline, rows: Iterator[Row]) -> Iterator[Batch]:
    """Decide the rows a chunk at a time, and yield each decided batch."""
    for chunk in chunks(rows):
        run_stages(pipeline, batch := pipeline.parser.records(records_of(chunk)))
        yield batch


def decide_file(
    runtime: Runtime,
    path: Path,
    options: ReadOptions,
    keep: Sequence[str],
    write: Callable[[list[tuple[Row, Decision]]], None],
) -> None:
    """Do `decide_rows` in order of time, and pass chunks to `write` in the order of the file.

    The columns in `keep` are read too. Standard input may never end, so it is decided as it comes,
    and what has come is written whenever the next line must be waited for.
    """
    windows = (pipeline := runtime._current()).windows
    has_times, is_stream = bool(windows and windows.times), str(path) == "-"
    columns = dict.fromkeys(keep, "text")
    if has_times and not is_stream:
        decided = decide_rows(runtime, rows_for(pipeline, path, options, columns))
        in_order = sort_on_disk((row.position, (row, decision)) for row, decision in decided)
        while chunk := list(islice(in_order, CHUNK_ROWS)):
            write(chunk)
        return
    if has_times:
        log.warning("windows count the records of stdin as they come; send them oldest first")
    pending: list[Row] = []

    def write_pending() -> None:
        rows, pending[:] = pending[:], []
        write(list(decide_rows(runtime, iter(rows))))

    options = dataclasses.replace(options, before_waiting=write_pending)
    try:
        for row in rows_for(pipeline, path, options, columns, by_time=False):
            pending.append(row)
            if len(pending) == CHUNK_ROWS:
                write_pending()
    except UsageError:
        write_pending()
        raise
    write_pending()


def decide_rows(runtime: Runtime, rows: Iterator[Row]) -> Iterator[tuple[Row, Decision]]:
    """Yield each row with its decision. A decision's error message includes the line number."""
    for chunk in chunks(rows):
        decisions = runtime.decide_many(records_of(chunk), errors="keep")
        errors = decisions._errors()
        for index, (row, decision) in enumerate(zip(chunk, decisions, strict=True)):
            if error := errors.get(index):
                error = type(error)(row.problem) if row.problem else error
                text = str(at_place(error, f"line {row.line}"))
                decision = msgspec.structs.replace(decision, error=text)
            yield row, decision
