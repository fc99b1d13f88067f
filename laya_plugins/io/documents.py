"""Streaming readers for JSON Lines, and for JSON with a list or a sequence of records."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

import msgspec

from laya_plugins.errors import UsageError
from laya_plugins.io import encodings
from laya_plugins.io.lines import bounded_lines
from laya_plugins.io.options import ReadOptions, Row, column_renamer
from laya_plugins.io.times import read_time
from shared_core.toolkit.records import parents

CHUNK_CHARS = 1 << 16
MAX_RECORD_CHARS = 1 << 28

_SEPARATORS = re.compile(r"[\s,\[\]]*")
_SPLIT_KEYS = {"columns", "data", "index"}


class _SplitTable(msgspec.Struct):
    columns: list[str | int]
    data: list[list[Any]]


def read(text: TextIO, head: str, options: ReadOptions) -> Iterator[Row]:
    """Yield each record. `head` is the start of the file, which tells JSON from JSON Lines."""
    rename = functools.lru_cache(4096)(column_renamer(options.types))
    times = [name for name, kind in options.types.items() if kind == "time"]
    for line, value, problem, _ in (
        _read_json_lines(text) if _is_json_lines(head) else _read_json_values(text)
    ):
        for record in _unwrap(value, options, line):
            if isinstance(record, dict) and not record.keys() >= options.types.keys():
                record = {rename(key): item for key, item in record.items()} | record
            try:
                for name in times:
                    _normalize_time(record, name, options.date_order)
            except ValueError as error:
                yield Row(line, None, str(error))
            else:
                yield Row(line, record, problem)


def _normalize_time(record: Any, name: str, order: str | None) -> None:
    """Rewrite a time field as ISO 8601, in place. Dots in `name` may stand for nested objects."""
    if not isinstance(record, dict):
        return
    if isinstance(text := record.get(name), str) and not text.strip().replace(".", "", 1).isdigit():
        record[name] = read_time(text, order)
    for parent in parents(name):
        _normalize_time(record.get(parent), name[len(parent) + 1 :], order)


def is_json(head: str) -> bool:
    """Return whether a file that begins with `head` is JSON or JSON Lines."""
    return _is_json_lines(head) or "".join(head[:200].split()).startswith(("{", "[{", "[]"))


def _is_json_lines(head: str) -> bool:
    """Detect JSON Lines: the first line is a whole object, or the second if the first is broken."""
    lines = [line.strip() for line in head.lstrip().splitlines()[:10] if line.strip()][:2]
    opens_container = bool(lines) and (lines[0].endswith(("[", "{")) or lines[0].startswith("["))
    return not opens_container and any(re.fullmatch(r'\{\s*".*\},?', line) for line in lines)


def _unwrap(value: Any, options: ReadOptions, line: int) -> list[Any]:
    """Return the records in a JSON value, which is either one record or a wrapper around many.

    A wrapper is `{"records": [...]}`, or a table in the "split" layout of pandas and MLflow.
    """
    if isinstance(value, dict) and not value.keys() & options.types.keys():
        table = value.get("dataframe_split", value)
        if isinstance(table, dict) and {"columns", "data"} <= table.keys() <= _SPLIT_KEYS:
            try:
                split = msgspec.convert(table, _SplitTable)
                return [dict(zip(map(str, split.columns), row, strict=True)) for row in split.data]
            except ValueError:
                raise UsageError(
                    f"line {line}: each row of `data` must be a list, as long as `columns`"
                ) from None
        lists = [v for v in value.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
        if len(lists) == 1 and (options.types or len(value) == 1):
            return lists[0]
    return [value]


def _read_json_lines(text: TextIO) -> Iterator[Row]:
    for number, line in enumerate(bounded_lines(text, MAX_RECORD_CHARS), start=1):
        if line := line.strip().lstrip("\ufeff").rstrip(","):
            try:
                if encodings.has_undecoded_bytes(line):
                    raise ValueError(
                        "the line cannot be decoded; give the file's encoding with --encoding"
                    )
                yield Row(number, json.loads(line))
            except (ValueError, RecursionError) as error:
                yield Row(number, None, f"not valid JSON: {_describe_error(error)}")


def _describe_error(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    if "integer string conversion" in str(error):
        return "a number has too many digits"
    return str(getattr(error, "msg", error))


def _read_json_values(text: TextIO) -> Iterator[Row]:
    decode, buffer, line = json.JSONDecoder().raw_decode, "", 1
    while True:
        chunk = text.read(max(CHUNK_CHARS, len(buffer)))
        buffer, position = buffer + chunk, 0
        if encodings.has_undecoded_bytes(chunk):
            raise UsageError(
                f"after line {line}: the text cannot be decoded; give the file's encoding with "
                "--encoding"
            )
        while (start := _SEPARATORS.match(buffer, position).end()) < len(buffer):  # type: ignore[union-attr]
            try:
                value, end = decode(buffer, start)
            except (ValueError, RecursionError) as error:
                if chunk and len(buffer) < MAX_RECORD_CHARS:
                    break  # the value may be complete after the next chunk
                if chunk:
                    line += buffer.count("\n", position, start)
                    raise UsageError(
                        f"line {line}: no value ends within the limit of {MAX_RECORD_CHARS:,} "
                        "characters, and the rest was not read; write a record on each line"
                    ) from None
                line += buffer.count("\n", position, getattr(error, "pos", start))
                reason = _describe_error(error)
                raise UsageError(f"line {line}: not valid JSON ({reason}); fix it") from None
            yield Row(line + buffer.count("\n", position, start), value)
            line, position = line + buffer.count("\n", position, end), end
        if not chunk:
            return
        buffer = buffer[position:]
