"""The batch that passes through the stages: its parsed columns and each stage's results."""

import copy
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Annotated, Any, Final, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shared_core.api.errors import InvalidInput, too_large
from shared_core.native.arrays import Bits, Ints, Mask, Matrix, Records, Rows, Scores, Words
from shared_core.stages.columns import OUTCOME, Shape

# Row states. A row in a state from MODEL to FALLBACK has an answer, and the state names its source.
PENDING: Final = 0
MODEL: Final = 1
EXACT: Final = 2
SIMILAR: Final = 3
LEARNED: Final = 4
RULE: Final = 5
FALLBACK: Final = 6
INVALID: Final = 7
CONFLICT: Final = 8
UNAVAILABLE: Final = 9
REFUSED: Final = 10  # its request failed as a whole, so no caller receives this row's answer

NO_ACTION: Final = -1

Outcomes = Annotated[Records, OUTCOME, 1]

BLOCK_TERMS: Final = 2048
"""The maximum number of rule terms that the kernel evaluates in one block."""
TERM_WORDS: Final = BLOCK_TERMS // 64
RULE_LANES: Final = 32
"""The maximum number of rows that the rule kernel evaluates at once."""


Value = TypeVar("Value")

_BYTE = np.dtype(np.uint8)
_COPIED_ARRAYS = ("values", "outcome", "allowed", "scores")
"""The columns that `Batch.part` and `Batch.copy` carry over."""


class Problem(NamedTuple):
    """Why a record is invalid.

    The row number is added later, because each caller numbers its own rows.
    """

    text: str
    past_limit: bool = False

    def error(self) -> InvalidInput:
        """Return the error for the caller, without a row number."""
        return (too_large if self.past_limit else InvalidInput)(self.text)


class Timer(IntEnum):
    """The metric that a stage's time is reported under.

    Stages that share a timer must be adjacent. The value is an index into `Batch.timestamps`. The
    time that the model takes within `CACHE` is reported separately.
    """

    RULES = 1
    CACHE = 2
    ARBITER = 3


class _OnFirstUse(Generic[Value]):
    """An attribute of a batch that is made when it is first read."""

    def __init__(self, make: Callable[["Batch"], Value] | None = None) -> None:
        self._make = make

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, batch: "Batch", _: object = None) -> Value:
        name, make = self._name, self._make
        value: Any = make(batch) if make else batch.shape.array(name, batch.memory, batch.capacity)
        setattr(batch, name, value)
        return value  # type: ignore[no-any-return]

    if TYPE_CHECKING:  # at run time this would make every read call `__get__`

        def __set__(self, batch: "Batch", value: Value) -> None: ...


def _lanes(batch: "Batch") -> int:
    return min(batch.capacity, RULE_LANES)


class Batch:
    """Records stored as columns, with room for each stage's results.

    The columns are parts of one block of `memory`. A native call needs only that block, so their
    arrays are made when Python first reads them. Every stage overwrites all of its results, so a
    batch can be reused.
    """

    outcome = _OnFirstUse[Outcomes]()

    # From `parse`.
    values = _OnFirstUse[Matrix]()
    """The record's fields in order, and then any `WindowSlots`. Unscaled, with NaN for missing."""
    cells: Sequence[tuple[Any, ...]]
    """Each record's values as they were read. Strings are taken from here."""
    problems = _OnFirstUse[dict[int, Problem]](lambda _: {})
    pending_input: NDArray[Any] | None
    """Input that is still to be copied to `values` and validated. It may be `values` itself."""

    # From `windows`.
    counted_at = 0.0
    """When the windows stage counted this batch, in seconds since 1970."""

    # From `rules`.
    matched = _OnFirstUse[Bits]()
    allowed = _OnFirstUse[Mask]()
    row_buffer = _OnFirstUse[Rows]()
    rows_to_score: Rows
    """The rows that no rule has decided. This is a prefix of `row_buffer`."""

    # From `cache` and `ladder`. The arbiter writes NaN to the rows that neither scored.
    scores = _OnFirstUse[Scores]()
    origins = _OnFirstUse[Words]()
    """For a similar hit, the key of the entry that it came from."""
    shared_rows = _OnFirstUse[list[int]](lambda _: [])
    """The rows whose scores came from another replica, through the shared cache."""
    model_seconds: float

    # From `arbiter`.
    signals = _OnFirstUse[Matrix]()
    gates = _OnFirstUse[Bits]()
    failures: int
    """How many rows have no answer."""

    # From the executor.
    timestamps: Sequence[float]
    """When the first stage began, and then when the stages of each `Timer` ended."""

    # Scratch arrays for the kernels.
    faults = _OnFirstUse[Ints]()
    registers = _OnFirstUse[Matrix](lambda batch: np.empty((batch.shape.registers, _lanes(batch))))
    terms = _OnFirstUse[Bits](lambda batch: np.empty((TERM_WORDS, _lanes(batch)), np.uint64))

    is_copy: bool
    """Whether this is a copy, whose columns may have been replaced by arrays outside `memory`."""

    def __init__(self, rows: int, shape: Shape) -> None:
        self.rows = self.capacity = rows
        self.shape: Shape = shape
        self.memory = np.empty(rows * shape.row_bytes, _BYTE)
        self.cells, self.pending_input, self.is_copy = (), None, False
        self.model_seconds, self.failures, self.timestamps = 0.0, 0, (0.0, 0.0, 0.0, 0.0)

    def __len__(self) -> int:
        return self.rows

    @property
    def counts(self) -> Matrix:
        """The part of `values` that holds the windows' values."""
        return self.values[:, self.shape.counts]

    def __copy__(self) -> "Batch":
        duplicate = Batch.__new__(Batch)
        duplicate.__dict__ = self.__dict__ | {"is_copy": True}
        return duplicate

    def part(self, rows: slice) -> "Batch":
        """Return a slice of the rows as a batch that shares memory with this one.

        Only the columns named here are sliced. Do not read the others from the result.
        """
        part = copy.copy(self)
        for name in (*_COPIED_ARRAYS, "cells", "origins", "signals", "matched", "gates"):
            setattr(part, name, getattr(self, name)[rows])
        part.rows = len(part.values)
        return part

    def copy(self, rows: Rows) -> "Batch":
        """Copy the inputs and answers of some rows, so that they survive reuse of this batch."""
        snapshot = copy.copy(self)
        for name in _COPIED_ARRAYS:
            setattr(snapshot, name, getattr(self, name)[rows])
        snapshot.rows = len(rows)
        snapshot.cells = [self.cells[row] for row in rows.tolist()] if self.cells else []
        return snapshot

    def take(self, rows: Rows) -> "Batch":
        """Return some rows as a batch of their own, on which the remaining stages can run."""
        part = Batch(len(rows), self.shape)
        part.values[:], part.outcome[:] = self.values[rows], self.outcome[rows]
        part.cells, part.counted_at = [self.cells[row] for row in rows.tolist()], self.counted_at
        return part

    def put(self, rows: Rows, part: "Batch") -> None:
        """Copy back the results of a batch that `take` gave."""
        for name in self.shape.columns:
            getattr(self, name)[rows] = getattr(part, name)
        self.failures += part.failures
        self.model_seconds += part.model_seconds
        self.shared_rows += rows[part.shared_rows].tolist()

    def mark_invalid(self, rows: int | slice) -> None:
        """Mark rows as invalid, so that later stages do not decide them."""
        self.outcome["state"][rows] = INVALID

    def refuse(self, rows: slice) -> None:
        """Mark decided rows as refused, so that they are neither counted nor traced."""
        self.outcome["state"][rows] = REFUSED
