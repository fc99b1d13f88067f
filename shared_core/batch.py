"""A batch on its way through the stages: the parsed columns, and what each stage adds."""

from typing import TYPE_CHECKING, Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shared_core.errors import InvalidInput, too_large

if TYPE_CHECKING:
    from shared_core.parse.fields import Field

Rows = NDArray[np.int64]
"""Row numbers of a batch, ascending."""

Scores = NDArray[np.float32]
"""`[rows, classes]`."""

Table = NDArray[Any]
"""An array of records, whose fields a `dtype` beside its kernel names."""

# A row's state. Those from MODEL to FALLBACK have an answer, and are named after its source.
PENDING: Final = 0
MODEL: Final = 1
EXACT: Final = 2
RULE: Final = 3
FALLBACK: Final = 4
INVALID: Final = 5
CONFLICT: Final = 6
UNAVAILABLE: Final = 7

NO_ACTION: Final = -1
NO_RUNG: Final = -1

OUTCOME = np.dtype(
    [
        ("state", np.int8),
        ("rung", np.int8),  # the index in `RUNGS` of the rung that scored the row
        ("gated", np.bool_),
        ("action", np.int32),
        ("confidence", np.float32),
    ],
    align=True,
)


class Problem(NamedTuple):
    """Why a record is invalid. Its row is named later, as its own caller counts it."""

    text: str
    past_limit: bool = False

    def at(self, row: int) -> InvalidInput:
        return (too_large if self.past_limit else InvalidInput)(f"row {row}: {self.text}")


class Batch:
    """Records as columns. `parse` makes it, and each later stage fills in its own part."""

    __slots__ = (
        "allowed",
        "cells",
        "failures",
        "gates",
        "matched",
        "outcome",
        "problems",
        "scores",
        "values",
    )

    matched: NDArray[np.uint64]
    """From `rules`: a bit for each rule that matched, `[rows, words]`."""
    allowed: NDArray[np.bool_]
    """From `rules`: the mask, `[rows, actions]`."""
    scores: Scores
    """From `cache` and `ladder`. The arbiter puts NaN where they gave none."""
    gates: NDArray[np.uint64]
    """From `arbiter`: a bit for each gate that matched."""
    failures: int
    """From `arbiter`: how many rows have no answer."""

    def __init__(self, values: NDArray[np.float64], cells: list[tuple[Any, ...]]) -> None:
        self.values = values
        """`[rows, slots]`: each feature in manifest order, unscaled, with NaN for missing."""
        self.cells = cells
        """Each record's values as they were read, for what a number cannot hold: strings."""
        self.problems: dict[int, Problem] = {}
        self.outcome: Table = np.zeros(len(values), OUTCOME)

    def __len__(self) -> int:
        return len(self.values)

    def strings(self, field: "Field") -> list[str]:
        """The column of a text, id or category; `""` where it is missing."""
        return field.strings([cells[field.index] for cells in self.cells])

    def withdraw(self, rows: int | slice) -> None:
        """Keep rows from being decided."""
        self.outcome["state"][rows] = INVALID
