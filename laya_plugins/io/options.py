"""What a reader is told, and what it gives."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Options:
    """Each flag settles what a file may leave ambiguous."""

    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    types: Mapping[str, str] = field(default_factory=dict)
    """The fields that are wanted, with their feature types. Without any, all are."""
    required: frozenset[str] = frozenset()
    gaps: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """For a category: the words that stand for a missing value in a CSV file."""


class Row(NamedTuple):
    line: int
    record: Any
    problem: str | None = None
    """Why it could not be read, in which case there is no record."""


def plain(name: str) -> str:
    """A column's name without what people vary: case, width, and spaces or dashes for `_`."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def renamer(wanted: Mapping[str, str]) -> Any:
    """A function from a file's name for a column to the wanted name that it stands for."""
    by_plain = {plain(name): name for name in wanted}
    return lambda name: name if name in wanted else by_plain.get(plain(name), name)
