"""Reading lines with a length limit, so that one huge line cannot exhaust memory."""

from collections.abc import Iterator
from itertools import count
from typing import TextIO

from laya_plugins.errors import UsageError

MAX_LINE_CHARS = 1 << 24
"""The same limit applies to a CSV cell, which may span several lines."""


def bounded_lines(text: TextIO, max_chars: int = MAX_LINE_CHARS) -> Iterator[str]:
    """Yield each line. Raises `UsageError` at a line of more than `max_chars` characters."""
    for number in count(1):
        if not (line := text.readline(max_chars + 1)):
            return
        if len(line) > max_chars:
            raise UsageError(
                f"line {number} is longer than the limit of {max_chars:,} characters, and the rest "
                "was not read; expected a record on each line"
            )
        yield line
