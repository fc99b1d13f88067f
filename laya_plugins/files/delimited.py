"""CSV and its kin. The delimiter, the header and the decimal mark are found from the first rows."""

import csv
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterator
from typing import TextIO

from laya_plugins.errors import UsageError
from laya_plugins.files import encodings, numbers
from laya_plugins.files.options import Options, Row, renamer
from shared_core.errors import suggest

log = logging.getLogger("laya_plugins")

SAMPLE_LINES = 2000
HEADER_WITHIN_ROWS = 30

csv.field_size_limit(1 << 24)


def read(text: TextIO, options: Options) -> Iterator[Row]:
    head = list(itertools.islice(text, SAMPLE_LINES))
    delimiter, header_at, sample = _layout(head, options)
    names = _names(sample[header_at], options)
    body = [cells for cells in sample[header_at + 1 :] if len(cells) >= len(names)]
    types = options.types or {name: _type(at, body) for at, name in enumerate(names) if name}
    wanted = [(at, name, types[name]) for at, name in enumerate(names) if name in types]
    shown = (cells[at] for cells in body for at, _, kind in wanted if kind == "number")
    mark = options.decimal or numbers.decimal_mark(shown, delimiter)

    reader = csv.reader(itertools.chain(head, text), delimiter=delimiter, skipinitialspace=True)
    line = 0
    try:
        for index, cells in enumerate(reader):
            first, line = line + 1, reader.line_num
            joined = "".join(cells)
            if index <= header_at or not joined.strip() or cells == sample[header_at]:
                continue
            try:
                if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
                    raise ValueError(f"it has {len(cells)} cells, and the header {len(names)}")
                if encodings.is_damaged(joined):
                    raise ValueError("it is not in the file's encoding; name that with --encoding")
                yield Row(first, {name: _value(cells[at], kind, mark) for at, name, kind in wanted})
            except ValueError as problem:
                yield Row(first, None, str(problem))
    except csv.Error as error:
        raise UsageError(f"line {line + 1}: {error}; look for a quote that is not closed") from None


def _value(cell: str, kind: str, mark: str | None) -> object:
    if kind == "number":
        return numbers.read_number(cell, mark)
    if kind in ("bool", "time", "vector") and cell.strip().lower() in numbers.NOT_AVAILABLE:
        return None
    if kind == "time" and re.fullmatch(r"\d{5,8}([.,]\d*)?", cell.strip()):
        raise ValueError(
            f"{cell!r} may be days, a date or seconds; write a time as 2026-01-31T09:00"
        )
    return cell.replace("\r\n", "\n") if kind == "text" else cell.strip()


def _layout(head: list[str], options: Options) -> tuple[str, int, list[list[str]]]:
    """The delimiter, the header's index among the rows, and the first rows."""
    declared = head and re.fullmatch(r'"?sep=(.)"?\s*', head[0])
    delimiters = options.delimiter or (declared[1] if declared else ",;\t|")
    rename, best = renamer(options.types), []
    for delimiter in delimiters:
        try:
            rows = list(csv.reader(head, delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            continue
        widths = Counter(len(cells) for cells in rows if any(cells))
        usual = max(widths, key=lambda width: (widths[width], width), default=0)
        for at, cells in enumerate(rows[:HEADER_WITHIN_ROWS]):
            named = [cell for cell in cells if cell.strip()]
            if named and not (declared and at == 0):
                known = sum(rename(cell.strip()) in options.types for cell in named)
                # A title fills one cell. A header is as wide as the data, and mostly filled.
                width = usual if len(cells) >= usual and len(named) >= usual / 2 else 0
                best.append(
                    ((known, min(len(named), 2) * bool(width), width, -at), delimiter, at, rows)
                )
    if not best:
        raise UsageError("the file is empty; expected a header, and then a record on each line")
    return max(best, key=lambda candidate: candidate[0])[1:]


def _names(header: list[str], options: Options) -> list[str]:
    names = [renamer(options.types)(cell.strip()) for cell in header]
    while names and not names[-1]:
        names.pop()
    for name, count in Counter(names).items():
        if count > 1 and name and (name in options.types or not options.types):
            raise UsageError(f"two columns are named {name!r}; remove or rename one")
    check_columns(names, options)
    return names


def check_columns(names: list[str], options: Options) -> None:
    absent = [n for n in options.types if n not in names and n.split(".")[0] not in names]
    for name in absent:
        if name in options.required:
            raise UsageError(
                f"the file has no column {name!r}; {suggest(name, names)} "
                "(if the columns look wrong, see --delimiter and --encoding)"
            )
    if absent:
        log.warning("the file has no column %s, taken as missing", ", ".join(map(repr, absent)))


def _type(at: int, rows: list[list[str]]) -> str:
    """For a column that no bundle types. Long ids, and codes with leading zeros, are strings."""
    cells = [c for cells in rows if (c := cells[at].strip()).lower() not in numbers.NOT_AVAILABLE]
    for cell in cells:
        try:
            if re.fullmatch(r"0\d+|\d{16,}", cell) or isinstance(
                numbers.read_number(cell, ""), str
            ):
                return "text"
        except ValueError:
            continue
    return "number"
