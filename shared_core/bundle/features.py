"""The `[[features]]` of a manifest, as typed, frozen data."""

import datetime
import ipaddress
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta, Struct

Name = Annotated[str, Meta(min_length=1)]
Finite = Annotated[float, Meta(ge=-1.7e308, le=1.7e308)]
AboveZero = Annotated[float, Meta(gt=0, le=1.7e308)]
IfMissing = Literal["match", "skip"]
Size = Annotated[int, Meta(gt=0, le=1_000_000)]

DURATION = "[1-9][0-9]{0,8}[smhd]"
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def seconds_in(duration: str) -> float:
    """Return the length of a `DURATION`, such as "90s"."""
    return float(duration[:-1]) * _SECONDS_PER_UNIT[duration[-1]]


def check_unique(key: str, names: Iterable[object]) -> None:
    """Raise `ValueError` if `names`, the value of the manifest key `key`, has a duplicate."""
    for name, count in Counter(map(str, names)).items():
        if count > 1:
            raise ValueError(f"{key} lists {name!r} twice; remove one")


class Section(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The base class of the manifest's TOML tables."""


class BaseFeature(Section, frozen=True, kw_only=True, tag_field="type", tag=str.lower):
    """The keys that every feature of a record has."""

    name: Name
    optional: bool = False
    model: bool = True
    match: Literal["similar", "exact"] = "similar"
    sensitive: bool = False

    @property
    def in_model(self) -> bool:
        """Whether the feature is an input of the model."""
        return self.model


class Quantity(BaseFeature, frozen=True, kw_only=True):
    """A number or a time: clipped, and then scaled, bucketed or made cyclic."""

    clip: tuple[Finite, Finite] | None = None
    mean: Finite = 0.0
    std: AboveZero = 1.0
    buckets: tuple[Finite, ...] = ()
    encoding: Literal["one-hot", "ordinal"] = "one-hot"
    period: AboveZero | None = None

    @property
    def is_encoded(self) -> bool:
        """Whether the value is transformed before the model reads it."""
        return bool(self.clip or self.buckets or self.period or (self.mean, self.std) != (0, 1))

    def __post_init__(self) -> None:
        if sum(map(bool, (self.buckets, self.period, (self.mean, self.std) != (0, 1)))) > 1:
            raise ValueError("use only one of these: `buckets`, `period`, or `mean` with `std`")
        for key, numbers in (("clip", self.clip or ()), ("buckets", self.buckets)):
            if any(low >= high for low, high in itertools.pairwise(numbers)):
                raise ValueError(f"{key} must be in increasing order; sort it, and remove repeats")


class Number(Quantity, frozen=True, kw_only=True):
    default: Finite | None = None
    min: Finite | None = None
    max: Finite | None = None

    def __post_init__(self) -> None:
        Quantity.__post_init__(self)
        low = -math.inf if self.min is None else self.min
        high = math.inf if self.max is None else self.max
        if low > high:
            raise ValueError("min is above max; swap them")
        if self.default is not None and not low <= self.default <= high:
            raise ValueError("default is outside min and max; change one of them")


class Time(Quantity, frozen=True, kw_only=True):
    default: datetime.datetime | None = None
    unit: Literal["s", "ms", "us", "ns"] | None = None
    """The unit of a time that is given as a number. The default is seconds, up to year 9999."""

    @property
    def in_model(self) -> bool:
        return self.model and self.is_encoded


class Bool(BaseFeature, frozen=True, kw_only=True):
    default: bool | None = None


class Category(BaseFeature, frozen=True, kw_only=True):
    values: tuple[str | int, ...] | Name = ()
    """The values, or the name of a file that has one value on each line."""
    default: Name | int | None = None
    encoding: Literal["one-hot", "ordinal", "hashed", "lookup", "catboost"] = "one-hot"
    size: Size | None = None
    table: Name | None = None

    def __post_init__(self) -> None:
        if (self.encoding == "hashed") != bool(self.size) or (self.size and self.values):
            raise ValueError('`encoding = "hashed"` goes with a `size`, and with no `values`')
        if (self.encoding == "lookup") != bool(self.table):
            raise ValueError('`encoding = "lookup"` goes with a `table`, which is a .npy file')
        if self.model and not (self.values or self.size):
            raise ValueError("a category needs `values`, unless it has `model = false`")
        if isinstance(self.values, tuple) and self.values:
            check_unique("values", self.values)
            if self.default is not None and self.default not in self.values:
                raise ValueError(f"default {self.default!r} is not in values; add it there")


class Vector(BaseFeature, frozen=True, kw_only=True):
    size: Size
    default: Finite | None = None


class Text(BaseFeature, frozen=True, kw_only=True):
    default: str | None = None
    tokenizer: Name | None = None
    max_tokens: Annotated[int, Meta(ge=4, le=1_000_000)] = 512
    encoder: Name | None = None
    truncation: Literal["right", "left", "middle"] = "right"
    pooling: Literal["mean", "first", "last", "max"] = "mean"
    normalize: bool = True
    mask: tuple[Name, ...] = ()
    structured: bool = False
    vectorizer: Name | None = None
    prefix: str = ""
    join: tuple[Name, ...] = ()
    """Other text features, which the model reads after this one, as a single text."""
    pair: Name | None = None
    """Another text feature, which the model reads as the second text of a pair."""

    @property
    def companions(self) -> tuple[str, ...]:
        """The features that reach the model through this one's tokenizer."""
        return (*self.join, *filter(None, [self.pair]))

    def __post_init__(self) -> None:
        if (self.prefix or self.companions) and not self.tokenizer:
            raise ValueError("`prefix`, `join` and `pair` are for a text with a `tokenizer`")
        if self.pair and (
            self.truncation == "middle" or (self.prefix and self.truncation == "left")
        ):
            raise ValueError("a `pair` is truncated on the right or, with no `prefix`, on the left")
        if self.vectorizer and (self.tokenizer or self.encoder):
            raise ValueError("a text with a `vectorizer` has no `tokenizer` or `encoder`")
        for pattern in self.mask:
            try:
                re.compile(pattern)
            except (re.error, OverflowError, RecursionError) as error:
                raise ValueError(f"mask {pattern!r} is not a regular expression: {error}") from None


class Id(BaseFeature, frozen=True, kw_only=True):
    default: Name | None = None

    @property
    def in_model(self) -> bool:
        return False


class Ip(BaseFeature, frozen=True, kw_only=True):
    default: Name | None = None

    @property
    def in_model(self) -> bool:
        return False

    def __post_init__(self) -> None:
        if self.default is not None:
            ipaddress.ip_address(self.default)


class Windowed(Quantity, frozen=True, kw_only=True):
    """An aggregate of the recent records that share a key. It is not a field of a record.

    With a `window` it is a number under its own name. Without, rules read it as `name[60m]`.
    """

    by: Name | Annotated[tuple[Name, ...], Meta(min_length=1)]
    id: Name
    """The feature that identifies a record, so that a retry is not counted twice.

    It is never guessed. If the guess were a card's or a device's id, every record after the first
    would look like a retry.
    """
    when: Name | None = None
    if_missing: IfMissing | None = None
    time: Name | None = None
    window: Name | None = None
    current: bool = True
    optional: bool = True
    """Whether the model can take a missing value. If not, the record goes to the fallback."""
    default: Finite | None = None
    """The value of an aggregate that has none over no records, such as a mean."""

    @property
    def keys(self) -> tuple[str, ...]:
        """The names of the features that records are grouped by."""
        return (self.by,) if isinstance(self.by, str) else self.by

    @property
    def aggregate(self) -> str:
        """The feature's `type`."""
        return str(self.__struct_config__.tag)

    @property
    def measured(self) -> str | None:
        """The name of the feature whose values are aggregated, if any."""
        return getattr(self, "of", None)

    @property
    def in_model(self) -> bool:
        return self.model and self.window is not None

    @property
    def is_required(self) -> bool:
        """Whether the model cannot score a record without this window."""
        return self.in_model and not self.optional

    @property
    def is_of_first_release(self) -> bool:
        """Whether format 1 in Redis may hold this feature's events."""
        return self.aggregate in ("count", "sum") and not self.window and self.current

    def __post_init__(self) -> None:
        Quantity.__post_init__(self)
        if self.window is not None and not re.fullmatch(DURATION, self.window):
            raise ValueError(
                f'window is {self.window!r}; write a whole number of s, m, h or d, as in "90s"'
            )
        if self.default is not None and self.aggregate in ("count", "sum", "distinct"):
            raise ValueError(f"a {self.aggregate} of no records is 0; remove `default`")


class Count(Windowed, frozen=True, kw_only=True):
    pass


class SinceLast(Windowed, frozen=True, kw_only=True, tag="since_last"):
    pass


class Sum(Windowed, frozen=True, kw_only=True):
    of: Name


class Mean(Windowed, frozen=True, kw_only=True):
    of: Name


class Min(Windowed, frozen=True, kw_only=True):
    of: Name


class Max(Windowed, frozen=True, kw_only=True):
    of: Name


class Distinct(Windowed, frozen=True, kw_only=True):
    of: Name


Feature = Number | Bool | Category | Vector | Text | Time | Id | Ip
WindowedFeature = Count | Sum | Mean | Min | Max | Distinct | SinceLast
