"""A file's lines, none of which may be so long that it fills the memory."""

from collections.abc import Iterator
from itertools import count
from typing import TextIO

from laya_plugins.errors import UsageError

LONGEST_LINE = 1 << 24
"""In characters. A cell of a CSV file, with all its lines, has the same limit."""


def bounded_lines(text: TextIO, longest: int = LONGEST_LINE) -> Iterator[str]:
    for number in count(1):
        if not (line := text.readline(longest + 1)):
            return
        if len(line) > longest:
            raise UsageError(
                f"line {number} is longer than the limit of {longest:,} characters, and the rest "
                "was not read; expected a record on each line"
            )
        yield line
