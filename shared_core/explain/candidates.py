"""Other values that a feature might have had, and how far each is from the one that it has."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from shared_core.bundle.statistics import FeatureStatistics
from shared_core.explain.checks import leaves
from shared_core.stages.parse import scalars
from shared_core.stages.parse.fields import Field
from shared_core.stages.rules.tree import Constant, Rule

MOST = 128
"""Of each kind of candidate, for one feature."""
_STEPS = 4.0 ** np.arange(-5, 6)


def constants_by_name(rules: Iterable[Rule]) -> dict[str, list[Constant]]:
    """What each name is compared with."""
    found: dict[str, list[Constant]] = defaultdict(list)
    for leaf in (leaf for rule in rules for leaf in leaves(rule.when)):
        for name in leaf.names():
            found[name] += leaf.constants()
    return found


def is_whole(value: float | None, known: FeatureStatistics | None) -> bool:
    """Whether it is a count, as far as the statistics show."""
    values = [value or 0.0, *known.quantiles] if known and known.quantiles else []
    return bool(values) and values[0] % 1 == 0 and np.mean(np.mod(values, 1) == 0) > 0.8


def numbers(
    field: Field,
    value: float | None,
    constants: Sequence[Constant],
    known: FeatureStatistics | None,
) -> list[float]:
    """Beside each threshold of the rules, across the usual values, and at growing distances."""
    start, whole = value or 0.0, is_whole(value, known)
    edges = sorted(set(_thresholds(field, constants)), key=lambda edge: abs(edge - start))[:MOST]
    found = [e + step for e in edges for step in (-_unit(e, whole), 0, _unit(e, whole))]
    quantiles = [quantile * field.per_second for quantile in known.quantiles] if known else []
    if quantiles:
        found += [quantiles[0], *quantiles[4::5], quantiles[-1]]
    spread = quantiles[-1] - quantiles[0] if quantiles else max(abs(start), 1)
    scale = 86_400 * field.per_second if field.type == "time" else spread or 1
    steps = (
        _STEPS[_STEPS <= 1] if quantiles else _STEPS
    )  # far outside its data, a model says little
    with np.errstate(over="ignore"):
        found += [rounded(x, whole) for x in start + scale * np.append(steps, -steps)]
    bounds = (0.0,) if field.type == "time" else (field.low, field.high, 0.0)
    found += [bound for bound in bounds if abs(bound) < 1e300]
    found = [round(x) if whole else x for x in found if math.isfinite(x)]
    return sorted(
        {float(x) for x in found if field.low <= x / field.per_second <= field.high} - {value}
    )


def rounded(number: float, whole: bool) -> float:
    """To the finest step that is worth telling a person."""
    if not math.isfinite(number):
        return number
    unit = _unit(number, whole)
    return float(f"{round(number / unit) * unit:.15g}")


def _unit(number: float, whole: bool) -> float:
    digits = math.floor(math.log10(max(abs(number), 1e-9)))
    return float(max(1 if whole else min(10.0 ** (digits - 3), 0.01), 10.0 ** (digits - 13)))


def _thresholds(field: Field, constants: Sequence[Constant]) -> Iterator[float]:
    for constant in constants:
        try:
            read = scalars.to_seconds if field.type == "time" else scalars.to_number
            yield read(constant) * field.per_second
        except (TypeError, ValueError):  # it is compared with something else in that condition
            continue


def others(field: Field, value: Any, constants: Sequence[Constant]) -> list[Any]:
    """For what has no order, the smallest changes first."""
    if field.type == "bool":
        return [other for other in (False, True) if other != value]
    if field.type == "vector":
        return []
    named = list(dict.fromkeys(c if isinstance(c, str) else str(c) for c in constants))[:MOST]
    if field.type == "text":
        return [] if isinstance(value, list) else _edits(value or "", named)
    listed = [str(own) for own in field.listed[:MOST]]
    found = [*(name for name in named if field.key(name) in listed), *listed, *named]
    found += ["another"] if constants else []
    return [other for other in dict.fromkeys(found) if other != value]


def _edits(text: str, needles: Sequence[str]) -> list[str]:
    """Without one word or one string of the rules, or with one of those strings."""
    words = list(re.finditer(r"\s*\S+", text))[:MOST]
    found = [(text[: word.start()] + text[word.end() :]).strip() for word in words]
    found += [text.replace(needle, "") for needle in needles]
    found += [own.strip() for n in needles for own in (f"{text} {n}", f"{n} {text}")]
    found = sorted(dict.fromkeys(found), key=lambda own: abs(len(own) - len(text)))
    return [own for own in [*found, *needles] if own != text]


def distance(value: Any, other: Any, known: FeatureStatistics | None) -> float:
    """From 0 to 1, to rank changes: for a number, the share of records that it passes."""
    if not isinstance(value, float) or not isinstance(other, float):
        return 0.5
    if known and known.quantiles:
        ranks = np.interp([value, other], known.quantiles, np.linspace(0, 1, len(known.quantiles)))
        return float(abs(ranks[0] - ranks[1]))
    return abs(value / 2 - other / 2) / (abs(value / 2) + abs(other / 2))
