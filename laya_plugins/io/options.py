"""The file readers' options, and the rows that they yield."""

import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file. The first four options override what is otherwise detected."""

    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    types: Mapping[str, str] = field(default_factory=dict)
    """The columns to read, with their feature types. If this is empty, every column is read."""
    required: frozenset[str] = frozenset()
    missing_values: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """For each category column, the words that mean a missing value in a CSV file."""
    before_waiting: Callable[[], None] | None = None
    """If this is set, an open pipe's rows are read as they come, and it is called in each pause."""


class Row(NamedTuple):
    line: int
    record: Any
    problem: str | None = None
    """Why the row could not be read. If this is set, `record` is `None`."""
    position: int = 0
    """If the rows were sorted, this one's position in the file."""


def normalize_column_name(name: str) -> str:
    """Normalise a column name's case and character width, and turn spaces and dashes into `_`."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def column_renamer(expected: Mapping[str, str]) -> Any:
    """Return a function that maps a file's column name to the matching name in `expected`.

    For example, it maps "Net Amount" to "net_amount". A name with no match is returned unchanged.
    """
    by_normalized_name = {normalize_column_name(name): name for name in expected}
    return lambda name: (
        name if name in expected else by_normalized_name.get(normalize_column_name(name), name)
    )
