"""Probes compute, in Python, the values that kernels cannot read (mostly strings) as numbers."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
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


@dataclass(frozen=True)
class WindowTotal:
    """A window's total, which the windows stage has already computed."""

    column: int

    def read(self, batch: Batch) -> Iterable[float]:
        return batch.counts[:, self.column].tolist()  # type: ignore[no-any-return]


Probe = Codes | Member | FieldsEqual | TextSearch | WindowTotal


class _Scanner:
    """Runs all the searches in one field as a single pass of an Aho-Corasick automaton."""

    def __init__(self, searches: dict[int, TextSearch]) -> None:
        columns = defaultdict(list)
        for column, search in searches.items():
            for needle in search.needles:
                columns[normal(needle)].append(column)
        self._automaton = ahocorasick.Automaton()
        for needle, needle_columns in columns.items():
            self._automaton.add_word(needle, tuple(needle_columns))
        self._automaton.make_automaton()

    def mark(self, texts: list[str], results: NDArray[np.float64]) -> None:
        for row, text in enumerate(texts):
            marked = START + normal(text).replace(START, "\ufffd").replace(END, "\ufffd") + END
            for columns in set(map(operator.itemgetter(1), self._automaton.iter(marked))):
                results[row, columns] = 1.0


class Probes:
    """All the probes of one rule program."""

    def __init__(self, probes: Sequence[Probe]) -> None:
        self._count = len(probes)
        self._lookups = {i: p for i, p in enumerate(probes) if not isinstance(p, TextSearch)}
        searches: dict[Field, dict[int, TextSearch]] = defaultdict(dict)
        for column, probe in enumerate(probes):
            if isinstance(probe, TextSearch):
                searches[probe.source][column] = probe
        self._scanners = {
            source: _Scanner(field_searches) for source, field_searches in searches.items()
        }

    def __len__(self) -> int:
        return self._count

    def read(self, batch: Batch) -> NDArray[np.float64]:
        """Return the results as `[rows, probes]`. The result for a missing field is undefined."""
        results = np.zeros((len(batch), self._count))
        for column, probe in self._lookups.items():
            results[:, column] = list(probe.read(batch))
        for source, scanner in self._scanners.items():
            scanner.mark(source.strings_in(batch), results)
        return results
