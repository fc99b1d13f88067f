"""`laya.toml` as typed, frozen data. `docs/bundles.md` describes each key."""

import datetime
import math
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta, Struct

FORMAT = 1

Name = Annotated[str, Meta(min_length=1)]
Names = Annotated[tuple[Name, ...], Meta(min_length=1)]
Finite = Annotated[float, Meta(ge=-1.7e308, le=1.7e308)]
IfMissing = Literal["match", "skip"]


def _unique(key: str, names: Iterable[object]) -> None:
    for name, count in Counter(map(str, names)).items():
        if count > 1:
            raise ValueError(f"{key} lists {name!r} twice; remove one")


class Section(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A table of the manifest."""


class BaseFeature(Section, frozen=True, kw_only=True, tag_field="type", tag=str.lower):
    name: Name
    optional: bool = False
    model: bool = True


class Number(BaseFeature, frozen=True, kw_only=True):
    default: Finite | None = None
    min: Finite | None = None
    max: Finite | None = None
    mean: Finite = 0.0
    std: Annotated[float, Meta(gt=0, le=1.7e308)] = 1.0

    def __post_init__(self) -> None:
        low = -math.inf if self.min is None else self.min
        high = math.inf if self.max is None else self.max
        if low > high:
            raise ValueError("min is above max; swap them")
        if self.default is not None and not low <= self.default <= high:
            raise ValueError("default is outside min and max; change one of them")


class Bool(BaseFeature, frozen=True, kw_only=True):
    default: bool | None = None


class Category(BaseFeature, frozen=True, kw_only=True):
    values: tuple[Name | int, ...] = ()
    default: Name | int | None = None
    encoding: Literal["one-hot", "ordinal"] = "one-hot"

    def __post_init__(self) -> None:
        _unique("values", self.values)
        if self.model and not self.values:
            raise ValueError("a category needs `values`, unless it has `model = false`")
        if self.values and self.default is not None and self.default not in self.values:
            raise ValueError(f"default {self.default!r} is not in values; add it there")


class Vector(BaseFeature, frozen=True, kw_only=True):
    size: Annotated[int, Meta(gt=0, le=1_000_000)]
    default: Finite | None = None


class Text(BaseFeature, frozen=True, kw_only=True):
    default: str | None = None


class Time(BaseFeature, frozen=True, kw_only=True):
    default: datetime.datetime | None = None


class Id(BaseFeature, frozen=True, kw_only=True):
    default: Name | None = None


Feature = Number | Bool | Category | Vector | Text | Time | Id


class ModelSection(Section, frozen=True, kw_only=True):
    path: Name
    kind: Literal["classes"] = "classes"
    classes: Annotated[tuple[Name, ...], Meta(min_length=2)]
    scores: Literal["probabilities", "logits"] = "probabilities"
    input: Name | None = None
    output: Name | None = None

    def __post_init__(self) -> None:
        _unique("classes", self.classes)


class RulesSection(Section, frozen=True, kw_only=True):
    path: Name


class Gate(Section, frozen=True, kw_only=True):
    when: Name
    action: Name | None = None
    flag: Name | None = None
    if_missing: IfMissing | None = None

    def __post_init__(self) -> None:
        if self.action is None and self.flag is None:
            raise ValueError("a gate needs an `action`, a `flag` or both")


class CacheSection(Section, frozen=True, kw_only=True):
    mode: Literal["off", "exact"] = "exact"
    size: Annotated[int, Meta(gt=0, le=1 << 30)] = 200_000
    max_disagreement: Annotated[float, Meta(ge=0, le=1)] = 0.001
    bypass: Literal["auto", "never"] = "auto"


class Manifest(Section, frozen=True, kw_only=True):
    format: int
    name: Name
    version: Name
    model: ModelSection
    features: Annotated[tuple[Feature, ...], Meta(min_length=1)]
    actions: Names | None = None
    fallback_actions: tuple[Name, ...] = ()
    rules: RulesSection | None = None
    gate: tuple[Gate, ...] = ()
    cache: CacheSection = CacheSection()

    @property
    def all_actions(self) -> tuple[str, ...]:
        return self.actions or self.model.classes

    def __post_init__(self) -> None:
        if not self.name.isprintable() or self.name.startswith(".") or set(self.name) & set('/\\"'):
            raise ValueError("name is also a folder's name: no slash, quote or leading dot")
        _unique("actions", self.all_actions)
        _unique("features", (feature.name for feature in self.features))
        used = [("model.classes", name) for name in self.model.classes]
        used += [("fallback_actions", name) for name in self.fallback_actions]
        used += [(f"gate[{i}].action", g.action) for i, g in enumerate(self.gate) if g.action]
        actions = set(self.all_actions)
        for key, name in used:
            if name not in actions:
                raise ValueError(f"{key} has {name!r}, which is not an action; add it to `actions`")
