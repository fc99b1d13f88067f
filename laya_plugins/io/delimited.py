"""Reading CSV and TSV. The delimiter, header and decimal mark are detected from the first rows."""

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
from laya_plugins.io.lines import MAX_LINE_CHARS, bounded_lines
from laya_plugins.io.options import ReadOptions, Row, column_renamer
from laya_plugins.io.times import read_time
from shared_core.api.errors import suggest

log = logging.getLogger("laya_plugins")

SAMPLE_LINES = 2000
HEADER_WITHIN_ROWS = 30

csv.field_size_limit(MAX_LINE_CHARS)


def read(text: TextIO, options: ReadOptions, sample_lines: int | None = None) -> Iterator[Row]:
    """Yield each data row. A row that cannot be read has a `problem` and no record."""
    lines = bounded_lines(text)
    head = _sample_lines(itertools.islice(lines, sample_lines))
    delimiter, header_index, sample = _detect_layout(head, options)
    names = _column_names(sample[header_index], options)
    body = [cells for cells in sample[header_index + 1 :] if len(cells) >= len(names)]
    types = options.types or {
        name: _infer_type(column, body) for column, name in enumerate(names) if name
    }
    columns = [(column, name, types[name]) for column, name in enumerate(names) if name in types]
    number_cells = (
        cells[column] for cells in body for column, _, kind in columns if kind == "number"
    )
    mark = options.decimal or numbers.decimal_mark(number_cells, delimiter)
    readers = [
        (column, name, _cell_reader(name, kind, mark, options)) for column, name, kind in columns
    ]

    for index, (line, cells, problem) in enumerate(_rows(itertools.chain(head, lines), delimiter)):
        joined = "".join(cells)
        if index <= header_index or not joined.strip() or cells == sample[header_index]:
            continue
        try:
            if problem:
                raise ValueError(problem)
            if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
                raise ValueError(f"the row has {len(cells)} cells, but the header has {len(names)}")
            if encodings.has_undecoded_bytes(joined):
                raise ValueError(
                    "the row cannot be decoded; give the file's encoding with --encoding"
                )
            yield Row(line, {name: read_cell(cells[column]) for column, name, read_cell in readers})
        except ValueError as error:
            yield Row(line, None, str(error))


def _sample_lines(lines: Iterator[str]) -> list[str]:
    head, size = [], 0
    for line in itertools.islice(lines, SAMPLE_LINES):
        head.append(line)
        if (size := size + len(line)) > MAX_LINE_CHARS / 2 and len(head) > 1:
            break
    return head


def _rows(lines: Iterator[str], delimiter: str) -> Iterator[tuple[int, list[str], str | None]]:
    """Yield each row's line number and cells, with a problem if a stray quote joined lines."""
    row_lines: list[str] = []
    dialect: Any = {"delimiter": delimiter, "skipinitialspace": True}
    reader = csv.reader((row_lines.append(line) or line for line in lines), **dialect)  # type: ignore[func-returns-value]
    first_line, padded_quote = 1, re.compile(rf'" +(?! )(?={re.escape(delimiter)}|\s*$)')
    try:
        for cells in reader:
            problem = None
            if len(row_lines) > 1:
                try:
                    list(
                        csv.reader(
                            (padded_quote.sub('"', t) for t in row_lines), **dialect, strict=True
                        )
                    )
                except csv.Error as error:
                    if "end of data" in str(error):
                        raise
                    problem = (
                        f"a quote that it opens is not closed properly, so it runs on to line "
                        f"{reader.line_num}, and none of those lines was read"
                    )
            yield first_line, cells, problem
            first_line = reader.line_num + 1
            row_lines.clear()
    except csv.Error as error:
        cause = "a quote that it opens is not closed" if len(row_lines) > 1 else error
        raise UsageError(
            f"line {first_line}: {cause}, so the rest of the file was not read; fix that line"
        ) from None


def _cell_reader(
    name: str, kind: str, mark: str | None, options: ReadOptions
) -> Callable[[str], object]:
    if kind == "number":
        return lambda cell: numbers.read_number(cell, mark)
    if kind == "text":
        return lambda cell: cell.replace("\r\n", "\n")
    if missing_values := options.missing_values.get(name):
        return lambda cell: None if cell.strip() in missing_values else cell.strip()
    if kind not in ("bool", "time", "vector", "ip"):
        return str.strip
    read_cell: Any = partial(read_time, order=options.date_order) if kind == "time" else str.strip
    return lambda cell: None if cell.strip().lower() in numbers.NOT_AVAILABLE else read_cell(cell)


def _detect_layout(head: list[str], options: ReadOptions) -> tuple[str, int, list[list[str]]]:
    """Detect the layout. Returns the delimiter, the header row's index, and the first rows."""
    declared = head and re.fullmatch(r'"?sep=(.)"?\s*', head[0])
    delimiters = options.delimiter or (declared[1] if declared else ",;\t|")
    rename, candidates = column_renamer(options.types), []
    for delimiter in delimiters:
        try:
            rows = list(csv.reader(head, delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            continue
        widths = Counter(len(cells) for cells in rows if any(cells))
        usual_width = max(widths, key=lambda width: (widths[width], width), default=0)
        for index, cells in enumerate(rows[:HEADER_WITHIN_ROWS]):
            filled = [cell for cell in cells if cell.strip()]
            if filled and not (declared and index == 0):
                known_count = sum(rename(cell.strip()) in options.types for cell in filled)
                # A title row fills one cell. A header is as wide as the data and mostly filled.
                width = (
                    usual_width
                    if len(cells) >= usual_width and len(filled) >= usual_width / 2
                    else 0
                )
                candidates.append(
                    (
                        (known_count, min(len(filled), 2) * bool(width), width, -index),
                        delimiter,
                        index,
                        rows,
                    )
                )
    if not candidates:
        raise UsageError("the file is empty; expected a header, and then a record on each line")
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _column_names(header: list[str], options: ReadOptions) -> list[str]:
    names = [column_renamer(options.types)(cell.strip()) for cell in header]
    while names and not names[-1]:
        names.pop()
    for name, count in Counter(names).items():
        if count > 1 and name and (name in options.types or not options.types):
            raise UsageError(f"two columns are named {name!r}; remove or rename one")
    check_columns(names, options)
    return names


def check_columns(names: list[str], options: ReadOptions) -> None:
    """Raise `UsageError` if a required column or every column is absent. Warn about the others."""
    absent = [n for n in options.types if n not in names and n.split(".")[0] not in names]
    for name in absent:
        if name in options.required or len(absent) == len(options.types):
            hint = suggest(name, names).replace("expected one of:", "add it to the columns")
            raise UsageError(
                f"the file has no column {name!r}; {hint} "
                "(if the columns look wrong, see --delimiter and --encoding)"
            )
    if absent:
        log.warning(
            "the file has no column %s, so its values are treated as missing",
            ", ".join(map(repr, absent)),
        )


def _infer_type(column: int, rows: list[list[str]]) -> str:
    """Infer a column's type when there is no schema. Long ids, codes and phone numbers are text."""
    cells = [
        c for cells in rows if (c := cells[column].strip()).lower() not in numbers.NOT_AVAILABLE
    ]
    if cells and all(cell.endswith((")", "-")) for cell in cells):
        return "text"  # probably options such as (1) and (2), and not negative amounts
    for cell in cells:
        try:
            if re.fullmatch(r"0\d+|\d{16,}|\+\d{7,}", cell) or isinstance(
                numbers.read_number(cell, ""), str
            ):
                return "text"
        except ValueError:
            continue
    return "number"
