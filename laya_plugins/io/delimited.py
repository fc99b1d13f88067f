"""CSV and its kin. The delimiter, the header and the decimal mark are found from the first rows."""

import csv
import itertools
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TextIO

from laya_plugins.errors import UsageError
from laya_plugins.io import encodings, numbers
from laya_plugins.io.lines import LONGEST_LINE, bounded_lines
from laya_plugins.io.options import Options, Row, renamer
from laya_plugins.io.times import read_time
from shared_core.api.errors import suggest

log = logging.getLogger("laya_plugins")

SAMPLE_LINES = 2000
HEADER_WITHIN_ROWS = 30

csv.field_size_limit(LONGEST_LINE)


def read(text: TextIO, options: Options) -> Iterator[Row]:
    lines = bounded_lines(text)
    head = _head(lines)
    delimiter, header_at, sample = _layout(head, options)
    names = _names(sample[header_at], options)
    body = [cells for cells in sample[header_at + 1 :] if len(cells) >= len(names)]
    types = options.types or {name: _type(at, body) for at, name in enumerate(names) if name}
    wanted = [(at, name, types[name]) for at, name in enumerate(names) if name in types]
    shown = (cells[at] for cells in body for at, _, kind in wanted if kind == "number")
    mark = options.decimal or numbers.decimal_mark(shown, delimiter)
    readers = [(at, name, _reader(name, kind, mark, options)) for at, name, kind in wanted]

    for index, (line, cells, problem) in enumerate(_rows(itertools.chain(head, lines), delimiter)):
        joined = "".join(cells)
        if index <= header_at or not joined.strip() or cells == sample[header_at]:
            continue
        try:
            if problem:
                raise ValueError(problem)
            if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
                raise ValueError(f"it has {len(cells)} cells, and the header {len(names)}")
            if encodings.is_damaged(joined):
                raise ValueError("it is not in the file's encoding; name that with --encoding")
            yield Row(line, {name: read_cell(cells[at]) for at, name, read_cell in readers})
        except ValueError as error:
            yield Row(line, None, str(error))


def _head(lines: Iterator[str]) -> list[str]:
    head, size = [], 0
    for line in itertools.islice(lines, SAMPLE_LINES):
        head.append(line)
        if (size := size + len(line)) > LONGEST_LINE / 2 and len(head) > 1:
            break
    return head


def _rows(lines: Iterator[str], delimiter: str) -> Iterator[tuple[int, list[str], str | None]]:
    """Each row's first line and cells, and a problem if a stray quote made it swallow lines."""
    taken: list[str] = []
    dialect: Any = {"delimiter": delimiter, "skipinitialspace": True}
    reader = csv.reader((taken.append(line) or line for line in lines), **dialect)  # type: ignore[func-returns-value]
    first, spaced = 1, re.compile(rf'" +(?={re.escape(delimiter)}|\s*$)')
    try:
        for cells in reader:
            problem = None
            if len(taken) > 1:
                try:
                    list(csv.reader((spaced.sub('"', t) for t in taken), **dialect, strict=True))
                except csv.Error as error:
                    if "end of data" in str(error):
                        raise
                    problem = (
                        f"a quote that it opens is not closed properly, so it runs on to line "
                        f"{reader.line_num}, and none of those lines was read"
                    )
            yield first, cells, problem
            first = reader.line_num + 1
            taken.clear()
    except csv.Error as error:
        cause = "a quote that it opens is not closed" if len(taken) > 1 else error
        raise UsageError(
            f"line {first}: {cause}, so the rest of the file was not read; mend that line"
        ) from None


def _reader(name: str, kind: str, mark: str | None, options: Options) -> Callable[[str], object]:
    if kind == "number":
        return lambda cell: numbers.read_number(cell, mark)
    if kind == "text":
        return lambda cell: cell.replace("\r\n", "\n")
    if gaps := options.gaps.get(name):
        return lambda cell: None if cell.strip() in gaps else cell.strip()
    if kind not in ("bool", "time", "vector"):
        return str.strip
    read_cell: Any = partial(read_time, order=options.date_order) if kind == "time" else str.strip
    return lambda cell: None if cell.strip().lower() in numbers.NOT_AVAILABLE else read_cell(cell)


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
        if name in options.required or len(absent) == len(options.types):
            raise UsageError(
                f"the file has no column {name!r}; {suggest(name, names)} "
                "(if the columns look wrong, see --delimiter and --encoding)"
            )
    if absent:
        log.warning("the file has no column %s, taken as missing", ", ".join(map(repr, absent)))


def _type(at: int, rows: list[list[str]]) -> str:
    """For a column that no bundle types. Long ids, and codes with leading zeros, are strings."""
    cells = [c for cells in rows if (c := cells[at].strip()).lower() not in numbers.NOT_AVAILABLE]
    if cells and all(cell.endswith((")", "-")) for cell in cells):
        return "text"  # such as the options (1) and (2), with no number beside them to be negative
    for cell in cells:
        try:
            if re.fullmatch(r"0\d+|\d{16,}", cell) or isinstance(
                numbers.read_number(cell, ""), str
            ):
                return "text"
        except ValueError:
            continue
    return "number"
