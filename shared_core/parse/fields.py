"""One class for each feature type: what it accepts, and how it is held in a batch.

A value is first read into a *cell*, either by msgspec, where it has the type that `hint` names, or
else by `clean`. Cells then become the field's slots of `Batch.values`.
"""

import datetime
import math
import sys
from collections.abc import Sequence
from itertools import repeat
from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np

from shared_core.bundle import manifest
from shared_core.parse import scalars
from shared_core.parse.vocabulary import fold, vocabulary
from shared_core.settings import Settings

NAN = math.nan
LARGEST = sys.float_info.max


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

    def __init__(self, feature: Any, index: int, slot: int, settings: Settings) -> None:
        self.feature = feature
        self.name: str = feature.name
        self.type: str = type(feature).__name__.lower()
        self.index = index
        self.slot = slot
        self.slots = slice(slot, slot + self.width)
        self.may_be_missing: bool = feature.optional and feature.default is None
        self.in_model: bool = feature.model and self.type not in ("time", "id")
        if feature.default is not None:
            self.default = self._default_number()

    def _default_number(self) -> float:
        return float(self.clean(self.feature.default))

    def is_missing(self, value: object) -> bool:
        return scalars.is_missing(value)

    def clean(self, value: object) -> Any:
        """The cell for a value that is not missing. Raises `ValueError` or `TypeError`."""
        raise TypeError

    def numbers(self, cells: Sequence[Any]) -> Any:
        """The slots for a column of cells, as something that broadcasts to `[width, rows]`."""
        return cells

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
    feature: manifest.Number

    def __init__(self, feature: manifest.Number, *place: Any) -> None:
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


class CategoryField(Field):
    """Its slot holds the value's position in `values`, or `UNLISTED`."""

    numeric = False
    expected = "a string or a number"
    feature: manifest.Category

    def __init__(self, feature: manifest.Category, *place: Any) -> None:
        self.hint = vocabulary(feature.values)
        self._listed = {code.text: code for code in self.hint}
        super().__init__(feature, *place)

    def clean(self, value: object) -> Any:
        name = scalars.to_name(value)
        return self._listed[name] if name in self._listed else self.hint(name)

    def strings(self, cells: Sequence[Any]) -> list[str]:
        absent = "" if self.feature.default is None else str(self.feature.default)
        return [absent if cell is None or cell != cell else cell.text for cell in cells]

    def key(self, text: str) -> str:
        # The space keeps a value that folds to several listed ones apart from each of them.
        code = self.clean(text)
        return code.text if code >= 0 else f" {fold(text)}"

    def example(self, random: np.random.Generator) -> str | int:
        return self.feature.values[random.integers(len(self.feature.values))]


class VectorField(Field):
    direct = False
    low, high = float(np.finfo(np.float32).min), float(np.finfo(np.float32).max)

    def __init__(self, feature: manifest.Vector, *place: Any) -> None:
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
    expected = "an ISO 8601 time, or seconds since 1970"

    def clean(self, value: object) -> float:
        return scalars.to_seconds(value)

    def numbers(self, cells: Sequence[Any]) -> Any:
        return [scalars.to_seconds(c) if type(c) is datetime.datetime else c for c in cells]


class StringField(Field):
    """An id. Its slot says only whether it is there; rules get the string from the cells."""

    direct = False
    numeric = False
    hint: Any = Annotated[str, msgspec.Meta(pattern=r"\S")] | int
    expected = "a string or a number"

    def _default_number(self) -> float:
        return 0.0

    def clean(self, value: object) -> str:
        return scalars.to_name(value)

    def numbers(self, cells: Sequence[Any]) -> Any:
        return list(map({None: NAN}.get, cells, repeat(0.0)))

    def strings(self, cells: Sequence[Any]) -> list[str]:
        absent = "" if self.feature.default is None else self.feature.default
        return [str(absent if cell is None else cell) for cell in cells]

    def example(self, random: np.random.Generator) -> str:
        return " ".join(["example"] * random.integers(1, 8))


class OpenCategoryField(StringField):
    """A category without `values`: a string that compares without case or outer spaces."""

    def key(self, text: str) -> str:
        return fold(text)


class TextField(StringField):
    def __init__(self, feature: manifest.Text, index: int, slot: int, settings: Settings) -> None:
        super().__init__(feature, index, slot, settings)
        self._limit = settings.max_text_chars
        self.hint = Annotated[str, msgspec.Meta(max_length=self._limit)]
        self.expected = f"a text of at most {self._limit:,} characters (max_text_chars)"

    def is_missing(self, value: object) -> bool:
        return not isinstance(value, str) and scalars.is_missing(value)

    def clean(self, value: object) -> str:
        if not isinstance(value, str):
            raise TypeError
        if len(value) > self._limit:
            raise PastLimitError
        return scalars.to_name(value)


_FIELDS: dict[type, type[Field]] = {
    manifest.Number: NumberField,
    manifest.Bool: BoolField,
    manifest.Category: CategoryField,
    manifest.Vector: VectorField,
    manifest.Text: TextField,
    manifest.Time: TimeField,
    manifest.Id: StringField,
}


def lay_out(features: Sequence[manifest.Feature], settings: Settings) -> tuple[Field, ...]:
    """The fields of a manifest's features, each with its slots."""
    fields, slot = [], 0
    for index, feature in enumerate(features):
        is_open = isinstance(feature, manifest.Category) and not feature.values
        kind = OpenCategoryField if is_open else _FIELDS[type(feature)]
        fields.append(kind(feature, index, slot, settings))
        slot += fields[-1].width
    return tuple(fields)
