"""Deciding a file, a chunk at a time."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from laya_plugins.errors import UsageError
from laya_plugins.io.numbers import MISSING_TO_PANDAS
from laya_plugins.io.options import Options, Row
from laya_plugins.io.reader import read_rows
from shared_core.api.decision import Decision
from shared_core.api.errors import at_place
from shared_core.toolkit.batches import Batch
from shared_core.toolkit.pipelines import Pipeline, Runtime, run_stages
from shared_core.toolkit.records import Field, fold
from shared_core.toolkit.rules import Policy, leaves

CHUNK_ROWS = 2048


def rows_for(
    pipeline: Pipeline, path: Path, options: Options, more: Mapping[str, str] = {}
) -> Iterator[Row]:
    """A file's records, read as this bundle's features and `more` columns."""
    return read_rows(path, typed(pipeline.fields, options, more, [pipeline.policy]))


def typed(
    fields: Sequence[Field],
    options: Options,
    more: Mapping[str, str] = {},
    policies: Sequence[Policy] = (),
) -> Options:
    required = [f.name for f in fields if not f.feature.optional and f.feature.default is None]
    types = {**more, **{field.name: field.type for field in fields}}
    optional = (field for field in fields if field.name not in required)
    categories = [f for f in optional if f.type == "category" and (f.listed or f.in_model)]
    gaps = {field.name: _gaps(field, policies) for field in categories}
    needed = frozenset([*required, *more])
    return dataclasses.replace(options, types=types, required=needed, gaps=gaps)


def _gaps(field: Field, policies: Sequence[Policy]) -> frozenset[str]:
    """What pandas read as missing in training, less what is listed or what a rule looks for."""
    named = list(field.listed)
    for policy in policies:
        checks = (c for rule in [*policy.rules, *policy.gates] for c in leaves(rule.when))
        for check in (check for check in checks if field.name in check.names()):
            named += map(str, check.constants())
            lists = (
                policy.lists.entries.get(node.value, {}) for node in check.args if node.op == "@"
            )
            named += (entry.split()[0] for entries in lists for entry in entries.values())
    known = {fold(str(value)) for value in named}
    return frozenset(word for word in MISSING_TO_PANDAS if word and fold(word) not in known)


def chunks(rows: Iterator[Row]) -> Iterator[list[Row]]:
    """If the file cannot be read to its end, the rows so far still come, ahead of the error."""
    chunk: list[Row] = []
    try:
        for row in rows:
            chunk.append(row)
            if len(chunk) == CHUNK_ROWS:
                yield chunk
                chunk = []
    except UsageError:
        yield from filter(None, [chunk])
        raise
    yield from filter(None, [chunk])


def records_of(rows: Iterable[Row]) -> list[Any]:
    """What is not an object is kept as text, which a runtime refuses like any invalid record."""
    return [row.record if isinstance(row.record, dict) else str(row.record) for row in rows]


def decided(pipeline: Pipeline, rows: Iterator[Row]) -> Iterator[Batch]:
    for chunk in chunks(rows):
        run_stages(pipeline, batch := pipeline.parser.records(records_of(chunk)))
        yield batch


def decide_rows(runtime: Runtime, rows: Iterator[Row]) -> Iterator[tuple[Row, Decision]]:
    """Each row with its decision, whose error, if any, names the line."""
    for chunk in chunks(rows):
        decisions = runtime.decide_many(records_of(chunk), errors="keep")
        errors = decisions._errors()
        for at, (row, decision) in enumerate(zip(chunk, decisions, strict=True)):
            if error := errors.get(at):
                error = type(error)(row.problem) if row.problem else error
                text = str(at_place(error, f"line {row.line}"))
                decision = msgspec.structs.replace(decision, error=text)
            yield row, decision
