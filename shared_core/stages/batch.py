"""A batch on its way through the stages: the parsed columns, and what each stage adds."""

import copy
from enum import IntEnum
from typing import Annotated, Any, Final, NamedTuple

import numpy as np

from shared_core.api.errors import InvalidInput, too_large
from shared_core.native.arrays import Bits, Ints, Mask, Matrix, Records, Rows, Scores, Words

# A row's state. Those from MODEL to FALLBACK have an answer, and are named after its source.
PENDING: Final = 0
MODEL: Final = 1
EXACT: Final = 2
SIMILAR: Final = 3
RULE: Final = 4
FALLBACK: Final = 5
INVALID: Final = 6
CONFLICT: Final = 7
UNAVAILABLE: Final = 8
REFUSED: Final = 9  # with the rest of its request, so that no caller has its answer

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
"""How many terms of the rules are decided at once."""
LANES: Final = 32
"""And for how many rows."""


_COPIED = ("values", "counts", "outcome", "allowed", "scores")


class Problem(NamedTuple):
    """Why a record is invalid. Its row is named later, as its own caller counts it."""

    text: str
    past_limit: bool = False

    def error(self) -> InvalidInput:
        """Return the error for the caller, without a row."""
        return (too_large if self.past_limit else InvalidInput)(self.text)


class Timer(IntEnum):
    """What a stage's time counts as in the metrics. Stages with the same timer must be adjacent.

    The value is a position in `Batch.timestamps`. The model's share of `CACHE` is reported apart.
    """

    RULES = 1
    CACHE = 2
    ARBITER = 3


class Shape(NamedTuple):
    """The widths of one bundle's batches."""

    slots: int
    actions: int
    classes: int
    rule_words: int
    gate_words: int
    signals: int
    registers: int
    counts: int = 0


class Batch:
    """Records as columns, with room for what each stage adds.

    A stage writes all of its part, so a batch can be used again.
    """

    def __init__(self, rows: int, shape: Shape) -> None:
        self.outcome: Outcomes = np.empty(rows, OUTCOME)

        # From `parse`.
        self.values: Matrix = np.empty((rows, shape.slots))
        """Each feature in manifest order, unscaled, with NaN for missing."""
        self.cells: list[tuple[Any, ...]] = []
        """Each record's values as they were read, for what a number cannot hold: strings."""
        self.problems: dict[int, Problem] = {}

        # From `windows`.
        self.counts: Matrix = np.empty((rows, shape.counts))
        self.stamp = 0.0
        """When it was counted, in seconds since 1970."""

        # From `rules`.
        self.matched: Bits = np.empty((rows, shape.rule_words), np.uint64)
        self.allowed: Mask = np.empty((rows, shape.actions), np.bool_)
        self.row_buffer: Rows = np.empty(rows, np.int64)
        self.rows_to_score: Rows = self.row_buffer
        """The rows that no rule has decided: the start of `row_buffer`."""

        # From `cache` and `ladder`. The arbiter puts NaN where they gave none.
        self.scores: Scores = np.empty((rows, shape.classes), np.float32)
        self.origins: Words = np.empty(rows, np.uint64)
        """For a similar hit, the key of the entry that it came from."""
        self.shared_rows: list[int] = []
        """Those that another replica had scored."""
        self.model_seconds = 0.0

        # From `arbiter`.
        self.signals: Matrix = np.empty((rows, shape.signals))
        self.gates: Bits = np.empty((rows, shape.gate_words), np.uint64)
        self.failures = 0
        """How many rows have no answer."""

        # From the executor.
        self.timestamps = [0.0, 0.0, 0.0, 0.0]
        """When the first stage began, and then when the stages of each `Timer` ended."""

        # Kernels' working space.
        self.faults: Ints = np.empty(rows, np.int64)
        self.registers: Matrix = np.empty((shape.registers, min(rows, LANES)))
        self.terms: Bits = np.empty((BLOCK_TERMS // 64 + 1, min(rows, LANES)), np.uint64)

    def __len__(self) -> int:
        return len(self.values)

    def part(self, rows: slice) -> "Batch":
        """Some of the rows, as a batch that shares their memory."""
        part = copy.copy(self)
        for name in (*_COPIED, "cells", "origins", "signals", "gates"):
            setattr(part, name, getattr(self, name)[rows])
        return part

    def copy(self, rows: Rows) -> "Batch":
        """The inputs and the answers of some rows, whatever becomes of this batch."""
        own = copy.copy(self)
        for name in _COPIED:
            setattr(own, name, getattr(self, name)[rows])
        own.cells = [self.cells[row] for row in rows.tolist()] if self.cells else []
        return own

    def withdraw(self, rows: int | slice) -> None:
        """Keep rows from being decided."""
        self.outcome["state"][rows] = INVALID

    def refuse(self, rows: slice) -> None:
        """Keep decided rows from being counted or traced."""
        self.outcome["state"][rows] = REFUSED
