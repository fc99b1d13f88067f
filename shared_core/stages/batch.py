"""The batch that passes through the stages: its parsed columns and each stage's results."""

import copy
from enum import IntEnum
from typing import Annotated, Any, Final, NamedTuple

import numpy as np

from shared_core.api.errors import InvalidInput, too_large
from shared_core.native.arrays import Bits, Ints, Mask, Matrix, Records, Rows, Scores, Words

# Row states. A row in a state from MODEL to FALLBACK has an answer, and the state names its source.
PENDING: Final = 0
MODEL: Final = 1
EXACT: Final = 2
SIMILAR: Final = 3
RULE: Final = 4
FALLBACK: Final = 5
INVALID: Final = 6
CONFLICT: Final = 7
UNAVAILABLE: Final = 8
REFUSED: Final = 9  # its request failed as a whole, so no caller receives this row's answer

NO_ACTION: Final = -1

OUTCOME = np.dtype(
    [
        ("state", np.int8),
        ("rung", np.int8),  # the code, in `RUNG_CODES`, of the rung that scored the row
        ("gated", np.bool_),
        ("truncated", np.bool_),  # whether the model saw only the start of a text
        ("action", np.int32),
        ("confidence", np.float32),
    ],
    align=True,
)
Outcomes = Annotated[Records, OUTCOME, 1]

BLOCK_TERMS: Final = 2048
"""The maximum number of rule terms that the kernel evaluates in one block."""
LANES: Final = 32
"""The maximum number of rows that the rule kernel evaluates at once."""


_COPIED_ARRAYS = ("values", "counts", "outcome", "allowed", "scores")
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


class Shape(NamedTuple):
    """The number of columns in each array of a `Batch`. It is fixed for a bundle."""

    slots: int
    actions: int
    classes: int
    rule_words: int
    gate_words: int
    signals: int
    registers: int
    counts: int = 0


class Batch:
    """Records stored as columns, with preallocated arrays for each stage's results.

    Every stage overwrites all of its results, so a batch can be reused.
    """

    def __init__(self, rows: int, shape: Shape) -> None:
        self.outcome: Outcomes = np.empty(rows, OUTCOME)

        # From `parse`.
        self.values: Matrix = np.empty((rows, shape.slots))
        """Each feature in manifest order, unscaled, with NaN for missing."""
        self.cells: list[tuple[Any, ...]] = []
        """Each record's values as they were read. Strings are taken from here."""
        self.problems: dict[int, Problem] = {}

        # From `windows`.
        self.counts: Matrix = np.empty((rows, shape.counts))
        self.counted_at = 0.0
        """When the windows stage counted this batch, in seconds since 1970."""

        # From `rules`.
        self.matched: Bits = np.empty((rows, shape.rule_words), np.uint64)
        self.allowed: Mask = np.empty((rows, shape.actions), np.bool_)
        self.row_buffer: Rows = np.empty(rows, np.int64)
        self.rows_to_score: Rows = self.row_buffer
        """The rows that no rule has decided. This is a prefix of `row_buffer`."""

        # From `cache` and `ladder`. The arbiter writes NaN to the rows that neither scored.
        self.scores: Scores = np.empty((rows, shape.classes), np.float32)
        self.origins: Words = np.empty(rows, np.uint64)
        """For a similar hit, the key of the entry that it came from."""
        self.shared_rows: list[int] = []
        """The rows whose scores came from another replica, through the shared cache."""
        self.model_seconds = 0.0

        # From `arbiter`.
        self.signals: Matrix = np.empty((rows, shape.signals))
        self.gates: Bits = np.empty((rows, shape.gate_words), np.uint64)
        self.failures = 0
        """How many rows have no answer."""

        # From the executor.
        self.timestamps = [0.0, 0.0, 0.0, 0.0]
        """When the first stage began, and then when the stages of each `Timer` ended."""

        # Scratch arrays for the kernels.
        self.faults: Ints = np.empty(rows, np.int64)
        lanes = rows if rows < LANES else LANES
        self.registers: Matrix = np.empty((shape.registers, lanes))
        self.terms: Bits = np.empty((BLOCK_TERMS // 64 + 1, lanes), np.uint64)

    def __len__(self) -> int:
        return len(self.values)

    def part(self, rows: slice) -> "Batch":
        """Return a slice of the rows as a batch that shares memory with this one.

        Only the columns named here are sliced. Do not read the others from the result.
        """
        part = copy.copy(self)
        for name in (*_COPIED_ARRAYS, "cells", "origins", "signals", "gates"):
            setattr(part, name, getattr(self, name)[rows])
        return part

    def copy(self, rows: Rows) -> "Batch":
        """Copy the inputs and answers of some rows, so that they survive reuse of this batch."""
        snapshot = copy.copy(self)
        for name in _COPIED_ARRAYS:
            setattr(snapshot, name, getattr(self, name)[rows])
        snapshot.cells = [self.cells[row] for row in rows.tolist()] if self.cells else []
        return snapshot

    def mark_invalid(self, rows: int | slice) -> None:
        """Mark rows as invalid, so that later stages do not decide them."""
        self.outcome["state"][rows] = INVALID

    def refuse(self, rows: slice) -> None:
        """Mark decided rows as refused, so that they are neither counted nor traced."""
        self.outcome["state"][rows] = REFUSED
