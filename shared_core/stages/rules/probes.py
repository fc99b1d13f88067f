"""Probes compute, in Python, the values that kernels cannot read (mostly strings) as numbers."""

import operator
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import repeat

import ahocorasick
import numpy as np
from numpy.typing import NDArray

from shared_core.stages.batch import Batch
from shared_core.stages.parse.fields import Field
from shared_core.stages.parse.vocabulary import fold, normal

# Unicode noncharacters mark a text's two ends, so that one search also finds prefixes and suffixes.
START, END = "\ufdd0", "\ufdd1"


def _keys(batch: Batch, source: Field) -> Iterable[str]:
    return map(source.key, source.strings_in(batch))


@dataclass(frozen=True, eq=False)
class Codes:
    """The code of the rule literal that a field equals, or -1. One lookup serves all literals."""

    source: Field
    codes: dict[str, int] = field(default_factory=dict)

    def code(self, text: str) -> int:
        """Return the code of a literal, assigning the next code if it is new."""
        return self.codes.setdefault(self.source.key(text), len(self.codes))

    def read(self, batch: Batch) -> Iterable[float]:
        return map(self.codes.get, _keys(batch, self.source), repeat(-1))


@dataclass(frozen=True)
class Member:
    """Whether a field is in a list file."""

    source: Field
    keys: frozenset[str]

    def read(self, batch: Batch) -> Iterable[float]:
        return map(self.keys.__contains__, _keys(batch, self.source))


@dataclass(frozen=True)
class FieldsEqual:
    """Whether two fields are equal. Case is ignored if either is a category."""

    source: Field
    second_field: Field

    def read(self, batch: Batch) -> Iterable[float]:
        sides: list[Iterable[str]] = [
            self.source.strings_in(batch),
            self.second_field.strings_in(batch),
        ]
        if "category" in (self.source.type, self.second_field.type):
            sides = [map(fold, side) for side in sides]
        return map(operator.eq, *sides)


@dataclass(frozen=True)
class TextSearch:
    """Whether a field contains any of the `needles`."""

    source: Field
    needles: frozenset[str]


Lookup = Codes | Member | FieldsEqual
"""A probe that has one number for each row."""
Probe = Lookup | TextSearch

SearchBits = dict[TextSearch, dict[int, int]]
"""For each search, the bits that it sets in each column if it finds something."""


class _Scanner:
    """Runs all the searches in one field as a single pass of an Aho-Corasick automaton."""

    def __init__(self, searches: SearchBits) -> None:
        bits_by_needle: dict[str, dict[int, int]] = defaultdict(lambda: defaultdict(int))
        for search, bits_by_column in searches.items():
            for needle in map(normal, search.needles):
                for column, bits in bits_by_column.items():
                    bits_by_needle[needle][column] |= bits
        self._automaton = ahocorasick.Automaton()
        for needle, bits_by_column in bits_by_needle.items():
            self._automaton.add_word(needle, tuple(bits_by_column.items()))
        self._automaton.make_automaton()

    def mark(self, texts: list[str], results: NDArray[np.float64]) -> None:
        words = results.view(np.uint64).data
        for row, text in enumerate(texts):
            marked = START + normal(text).replace(START, "\ufffd").replace(END, "\ufffd") + END
            for found in set(map(operator.itemgetter(1), self._automaton.iter(marked))):
                for column, bits in found:
                    words[row, column] |= bits


class Probes:
    """All the probes of one rule program, which fill `width` columns.

    A lookup has a column to itself. Searches share columns, as 64 bits in each, so that a search
    that finds nothing costs next to nothing.
    """

    def __init__(self, width: int, lookups: dict[int, Lookup], searches: SearchBits) -> None:
        self._width, self._lookups = width, lookups
        by_source: dict[Field, SearchBits] = defaultdict(dict)
        for search, bits_by_column in searches.items():
            by_source[search.source][search] = bits_by_column
        self._scanners = {source: _Scanner(part) for source, part in by_source.items()}

    def __len__(self) -> int:
        return self._width

    def read(self, batch: Batch) -> NDArray[np.float64]:
        """Return the results as `[rows, width]`. The result for a missing field is undefined."""
        results = np.zeros((len(batch), self._width))
        for column, probe in self._lookups.items():
            results[:, column] = list(probe.read(batch))
        for source, scanner in self._scanners.items():
            scanner.mark(source.strings_in(batch), results)
        return results
