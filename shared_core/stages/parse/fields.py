"""What each feature type accepts, and how it is held in a batch. Strings are in `strings.py`.

A value is first read into a *cell*, either by msgspec, where it has the type that `hint` names, or
else by `clean`. Cells then become the field's slots of `Batch.values`.
"""

import datetime
import math
import sys
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from shared_core.bundle import features
from shared_core.native.arrays import Rows
from shared_core.stages.batch import Batch
from shared_core.stages.parse import scalars

NAN = math.nan
LARGEST = sys.float_info.max
END_OF_YEAR_9999 = 253_402_400_000.0
"""In seconds since 1970, in any time zone. Any time after 1978 is more, in milliseconds."""

_UNITS = {
    "s": ("seconds", 1),
    "ms": ("milliseconds", 10**3),
    "us": ("microseconds", 10**6),
    "ns": ("nanoseconds", 10**9),
}


class PastLimitError(ValueError):
    """A value is of the right type, and too large."""


class Field:
    """A feature, placed in the batch."""

    direct: ClassVar[bool] = True
    """Whether a cell is the slot's number already. If not, `numbers` converts a column of them."""
    numeric: ClassVar[bool] = True
    """Whether it can come as a column of an array."""

    hint: Any
    expected: str
    width = 1
    low, high = -LARGEST, LARGEST
    default = NAN
    listed: Sequence[str | int] = ()
    """A category's values. If it has any, its slot holds a position among them, or `UNLISTED`."""
    keeps_unlisted = False
    """Whether its slot tells unlisted values apart: see `UNLISTED`."""
    is_strict = True
    """Whether values that are probably mistakes are refused. An audit takes what a server took."""
    per_second = 1
    """For a time: how many of the unit that callers give it in make a second."""
    table: NDArray[Any] | None = None
    """A row of numbers for each of those, for the lookup encoding."""
    digest = ""
    """Of the files that it has read."""

    def __init__(self, feature: Any, index: int, slot: int) -> None:
        self.feature = feature
        self.name: str = feature.name
        self.type: str = type(feature).__name__.lower()
        self.index = index
        self.slot = slot
        self.slots = slice(slot, slot + self.width)
        self.may_be_missing: bool = feature.optional and feature.default is None
        self.in_model: bool = feature.in_model
        if feature.default is not None:
            self.default = self._default_number()

    def _default_number(self) -> float:
        return float(self.clean(self.feature.default))

    def take_anything(self) -> None:
        self.is_strict = False
        if self.type == "time":
            self.low, self.high = -LARGEST, LARGEST

    def is_missing(self, value: object) -> bool:
        return scalars.is_missing(value)

    def clean(self, value: object) -> Any:
        """The cell for a value that is not missing. Raises `ValueError` or `TypeError`."""
        raise TypeError

    def numbers(self, cells: Sequence[Any]) -> Any:
        """The slots for a column of cells, as something that broadcasts to `[width, rows]`."""
        return cells

    def strings_in(self, batch: Batch, rows: Rows | None = None) -> list[str]:
        """The column of a text, id or category; `""` where it is missing."""
        records = batch.cells if rows is None else map(batch.cells.__getitem__, rows.tolist())
        return self.strings([cells[self.index] for cells in records])

    def values_in(self, batch: Batch, rows: Rows) -> list[Any]:
        """The column of a category, as its model knows the values."""
        raise TypeError(f"{self.name} is a {self.type}")

    def strings(self, cells: Sequence[Any]) -> list[str]:
        """A column of cells as rules see it, for the types that are strings."""
        raise TypeError(f"{self.name} is a {self.type}")

    def key(self, text: str) -> str:
        """What two strings of this field must share to be equal."""
        return text

    def example(self, random: np.random.Generator) -> Any:
        """A valid value, for warming up and probing a model."""
        return 0.0


class NumberField(Field):
    hint = float
    feature: features.Number

    def __init__(self, feature: features.Number, *place: Any) -> None:
        super().__init__(feature, *place)
        self.low = -LARGEST if feature.min is None else feature.min
        self.high = LARGEST if feature.max is None else feature.max
        bounds = [f"at least {feature.min:.15g}"] if feature.min is not None else []
        bounds += [f"at most {feature.max:.15g}"] if feature.max is not None else []
        self.expected = f"a number, {' and '.join(bounds)}" if bounds else "a finite number"

    def clean(self, value: object) -> float:
        return scalars.to_number(value)

    def example(self, random: np.random.Generator) -> float:
        return min(max(random.normal(self.feature.mean, self.feature.std), self.low), self.high)


class BoolField(Field):
    hint = bool
    expected = "true or false"
    low, high = 0.0, 1.0

    def clean(self, value: object) -> bool:
        return scalars.to_bool(value)

    def example(self, random: np.random.Generator) -> bool:
        return random.random() < 0.5


class VectorField(Field):
    direct = False
    low, high = float(np.finfo(np.float32).min), float(np.finfo(np.float32).max)

    def __init__(self, feature: features.Vector, *place: Any) -> None:
        self.width = size = feature.size
        self.hint = Annotated[list[float], msgspec.Meta(min_length=size, max_length=size)]
        self.expected = f"a list of {size} finite numbers"
        super().__init__(feature, *place)

    def _default_number(self) -> float:
        return float(self.feature.default)

    def clean(self, value: Any) -> Any:
        if isinstance(value, str):  # a cell of a CSV file
            value = msgspec.json.decode(value, type=list[float | None])
        if not isinstance(value, list | tuple | np.ndarray) or len(value) != self.width:
            raise ValueError
        if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "fiu":
            return value
        return [NAN if scalars.is_missing(item) else scalars.to_number(item) for item in value]

    def numbers(self, cells: Sequence[Any]) -> Any:
        absent = np.full(self.width, NAN)
        return np.array([absent if cell is None else cell for cell in cells], np.float64).T

    def example(self, random: np.random.Generator) -> Any:
        return random.normal(size=self.width)


class TimeField(Field):
    """Its slot holds seconds since the Unix epoch."""

    direct = False
    hint = float | datetime.datetime

    def __init__(self, feature: features.Time, *place: Any) -> None:
        unit, self.per_second = _UNITS[feature.unit or "s"]
        self.expected = f"an ISO 8601 time, or {unit} since 1970"
        if feature.unit != "s":
            self.low, self.high = -END_OF_YEAR_9999, END_OF_YEAR_9999
        if feature.unit is None:
            self.expected += '; if this is milliseconds, give the feature `unit = "ms"`'
        super().__init__(feature, *place)

    def _default_number(self) -> float:
        return scalars.to_seconds(self.feature.default)

    def clean(self, value: object) -> float | datetime.datetime:
        return scalars.to_time(value)

    def numbers(self, cells: Sequence[Any]) -> Any:
        return [
            scalars.to_seconds(c) if isinstance(c, datetime.datetime) else c and c / self.per_second
            for c in cells
        ]
