"""JSON Lines, and JSON: a list of records, or one after another. Both are streamed."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

import msgspec

from laya_plugins.errors import UsageError
from laya_plugins.io import encodings
from laya_plugins.io.lines import bounded_lines
from laya_plugins.io.options import Options, Row, renamer
from laya_plugins.io.times import read_time
from shared_core.toolkit.records import parents

CHUNK = 1 << 16
LARGEST_RECORD = 1 << 28

_BETWEEN = re.compile(r"[\s,\[\]]*")
_SPLIT_KEYS = {"columns", "data", "index"}


class _Split(msgspec.Struct):
    columns: list[str | int]
    data: list[list[Any]]


def read(text: TextIO, head: str, options: Options) -> Iterator[Row]:
    rename = functools.lru_cache(4096)(renamer(options.types))
    times = [name for name, kind in options.types.items() if kind == "time"]
    for line, value, problem in _lines(text) if _is_lines(head) else _values(text):
        for record in _unwrapped(value, options, line):
            if isinstance(record, dict) and not record.keys() >= options.types.keys():
                record = {rename(key): item for key, item in record.items()} | record
            try:
                for name in times:
                    _respell_time(record, name, options.date_order)
            except ValueError as error:
                yield Row(line, None, str(error))
            else:
                yield Row(line, record, problem)


def _respell_time(record: Any, name: str, order: str | None) -> None:
    """In place, wherever the dots of its name are taken as nesting."""
    if not isinstance(record, dict):
        return
    if isinstance(text := record.get(name), str) and not text.strip().replace(".", "", 1).isdigit():
        record[name] = read_time(text, order)
    for parent in parents(name):
        _respell_time(record.get(parent), name[len(parent) + 1 :], order)


def is_json(head: str) -> bool:
    return _is_lines(head) or "".join(head[:200].split()).startswith(("{", "[{", "[]"))


def _is_lines(head: str) -> bool:
    """Whether the first line is a whole object, or else the second after a first that is bad."""
    lines = [line.strip() for line in head.lstrip().splitlines()[:10] if line.strip()][:2]
    opens_more = bool(lines) and (lines[0].endswith(("[", "{")) or lines[0].startswith("["))
    return not opens_more and any(re.fullmatch(r'\{\s*".*\},?', line) for line in lines)


def _unwrapped(value: Any, options: Options, line: int) -> list[Any]:
    """`{"records": [...]}` is its records, and so is a table as pandas and MLflow split one."""
    if isinstance(value, dict) and not value.keys() & options.types.keys():
        table = value.get("dataframe_split", value)
        if isinstance(table, dict) and {"columns", "data"} <= table.keys() <= _SPLIT_KEYS:
            try:
                split = msgspec.convert(table, _Split)
                return [dict(zip(map(str, split.columns), row, strict=True)) for row in split.data]
            except ValueError:
                raise UsageError(
                    f"line {line}: each row of `data` must be a list, as long as `columns`"
                ) from None
        lists = [v for v in value.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
        if len(lists) == 1 and (options.types or len(value) == 1):
            return lists[0]
    return [value]


def _lines(text: TextIO) -> Iterator[Row]:
    for number, line in enumerate(bounded_lines(text, LARGEST_RECORD), start=1):
        if line := line.strip().lstrip("\ufeff").rstrip(","):
            try:
                if encodings.is_damaged(line):
                    raise ValueError("it is not in the file's encoding; name that with --encoding")
                yield Row(number, json.loads(line))
            except (ValueError, RecursionError) as error:
                yield Row(number, None, f"not valid JSON: {getattr(error, 'msg', error)}")


def _values(text: TextIO) -> Iterator[Row]:
    decode, buffer, line = json.JSONDecoder().raw_decode, "", 1
    while True:
        chunk = text.read(max(CHUNK, len(buffer)))
        buffer, at = buffer + chunk, 0
        if encodings.is_damaged(chunk):
            raise UsageError(f"after line {line}: not in the file's encoding; see --encoding")
        while (start := _BETWEEN.match(buffer, at).end()) < len(buffer):  # type: ignore[union-attr]
            try:
                value, end = decode(buffer, start)
            except (ValueError, RecursionError) as error:
                if chunk and len(buffer) < LARGEST_RECORD:
                    break  # it may be whole once more has been read
                if chunk:
                    line += buffer.count("\n", at, start)
                    raise UsageError(
                        f"line {line}: no value ends within the limit of {LARGEST_RECORD:,} "
                        "characters, and the rest was not read; write a record on each line"
                    ) from None
                line += buffer.count("\n", at, getattr(error, "pos", start))
                what = getattr(error, "msg", "it nests too deep")
                raise UsageError(f"line {line}: not valid JSON ({what}); mend it") from None
            yield Row(line + buffer.count("\n", at, start), value)
            line, at = line + buffer.count("\n", at, end), end
        if not chunk:
            return
        buffer = buffer[at:]
