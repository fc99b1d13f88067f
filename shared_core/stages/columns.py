"""Where a batch's columns are in its one block of memory, for NumPy and for native calls."""

import struct
from collections.abc import Callable
from typing import Any, Final

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shared_core.native.arrays import Matrix
from shared_core.native.calls import Integer, Memory, Size, View

OUTCOME: Final = np.dtype(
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

_Reader = Callable[[Any], tuple[Any, ...]]


class Shape:
    """The width of each column of a `Batch`, which is fixed for a bundle.

    A column of a batch of `n` rows starts at `n` times its offset.
    """

    def __init__(
        self,
        slots: int,
        actions: int = 0,
        classes: int = 0,
        rule_words: int = 0,
        gate_words: int = 0,
        signals: int = 0,
        registers: int = 0,
        counts: slice = slice(0),
    ) -> None:
        self.registers, self.counts = registers, counts
        widths: dict[str, tuple[Any, ...]] = {  # wider elements come first, to keep all aligned
            "values": (np.float64, slots),
            "signals": (np.float64, signals),
            "origins": (np.uint64,),
            "faults": (np.int64,),
            "row_buffer": (np.int64,),
            "matched": (np.uint64, rule_words),
            "gates": (np.uint64, gate_words),
            "outcome": (OUTCOME,),
            "scores": (np.float32, classes),
            "allowed": (np.bool_, actions),
        }
        self.columns: dict[str, tuple[int, np.dtype[Any], tuple[int, ...]]] = {}
        """Each column's offset, dtype, and the shape of one row."""
        self.row_bytes = 0
        for name, (dtype, *row_shape) in widths.items():
            self.columns[name] = self.row_bytes, np.dtype(dtype), tuple(row_shape)
            self.row_bytes += np.dtype((dtype, tuple(row_shape))).itemsize
        codes = 8 * (rule_words + gate_words) + OUTCOME.fields["confidence"][1]  # type: ignore[index]
        layout = f"={self.columns['matched'][0]}x{codes}s{1 + classes}f"
        self.unpack_single_row: _Reader = struct.Struct(layout).unpack_from
        """Reads a batch of one row: its bytes from `matched` on, its confidence and its scores."""
        action_offset = self.columns["outcome"][0] + OUTCOME.fields["action"][1]  # type: ignore[index]
        self.unpack_single_action: _Reader = struct.Struct(f"={action_offset}xi").unpack_from

    def array(self, name: str, memory: NDArray[np.uint8], rows: int) -> NDArray[Any]:
        """Return a column of a batch of `rows` rows."""
        offset, dtype, row_shape = self.columns[name]
        return np.ndarray((rows, *row_shape), dtype, memory, offset * rows)


class BatchViews:
    """Stands for some rows of a `Batch` in the description of a native call.

    Its columns have the names of the batch's. The function takes the four `parameters`: the batch's
    `memory` and `rows`, and then the first row to decide and how many.
    """

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.parameters = memory, batch_rows, self.first_row, self.rows = (
            Memory(),
            Integer(),
            Integer(),
            Integer(),
        )
        self._columns: dict[str, View] = {}
        for name, (offset, dtype, row_shape) in shape.columns.items():
            self._columns[name] = self.part_of(memory + offset * batch_rows, dtype, *row_shape)
        self.rows_to_score = self.row_buffer
        self.failures: Size = 0
        self.unscored: Size = 0
        """How many of `rows_to_score` the model gave no finite scores."""
        self.python_inputs: dict[Memory, Callable[[Any], Matrix]] = {}
        """More parameters, each with the function that computes its argument from the batch."""

    def __getattr__(self, name: str) -> View:
        return self._columns[name]

    def part_of(self, address: Integer, dtype: DTypeLike, *row_shape: int) -> View:
        """Return this call's rows of an array that has a row for each row of the batch."""
        row_bytes = np.dtype((dtype, row_shape)).itemsize
        return View(address + self.first_row * row_bytes, dtype, (self.rows, *row_shape))

    def computed_in_python(self, compute: Callable[[Any], Matrix], width: int) -> View:
        """Return a view of `compute(batch)`, which is called before the native function."""
        self.python_inputs[memory := Memory()] = compute
        return self.part_of(memory, np.float64, width)
