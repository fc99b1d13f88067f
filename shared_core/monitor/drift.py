"""How far some records are from a bundle's statistics, by the population stability index."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from shared_core.bundle.manifest import Manifest
from shared_core.bundle.statistics import FeatureStatistics, Statistics
from shared_core.native.arrays import Floats, Matrix
from shared_core.stages.parse.fields import Field

FEWEST_RECORDS = 500
"""With fewer, chance alone can look like drift."""
MOST_NAMED = 20
MOST_ELEMENTS = 32
SMOOTHING = 0.005
"""Added to each share, since the statistics cannot tell a smaller one from none."""


class Drift(NamedTuple):
    psi: float
    bins: Sequence[str] = ()
    expected: Sequence[float] = ()
    seen: Sequence[float] = ()


class Baseline:
    """It compares *observations*: the `slots` of a record, its action, and its `texts`' lengths."""

    def __init__(self, statistics: Statistics, manifest: Manifest, fields: Sequence[Field]) -> None:
        known = [(f, own) for f in fields if (own := statistics.features.get(f.name))]
        self.texts = [f for f, own in known if f.type == "text" and own.length_quantiles]
        self.slots: list[int] = []
        self._features: dict[str, Callable[[Matrix], Drift]] = {}
        for field, own in known:
            self._watch(field, own)
        for column, field in enumerate(self.texts, len(self.slots) + 1):
            lengths = statistics.features[field.name].length_quantiles
            self._features[field.name] = partial(_numbers, column, lengths, 0.0)
        self.width = len(self.slots) + 1 + len(self.texts)

        # An action that only rules or gates give is left out, if the statistics are from before it.
        shares = statistics.actions
        own_actions = manifest.all_actions if statistics.with_rules else manifest.model.own_actions
        codes = {a: at for at, a in enumerate(manifest.all_actions) if a in {*shares, *own_actions}}
        self._action_codes = [-1, *codes.values()] if shares else []
        self._actions = partial(_names, len(self.slots), codes, shares, 0.0)

    def features(self, observations: Matrix) -> dict[str, Drift]:
        return {name: compare(observations) for name, compare in self._features.items()}

    def actions(self, observations: Matrix) -> Drift | None:
        known = observations[np.isin(observations[:, len(self.slots)], self._action_codes)]
        return self._actions(known) if len(known) else None

    def _watch(self, field: Field, own: FeatureStatistics) -> None:
        column, slots = len(self.slots), [field.slot]
        if field.type == "number" and own.quantiles:
            compare = partial(_numbers, column, own.quantiles, own.missing)
        elif own.shares and (field.listed or field.type == "bool"):
            codes = {str(name): at for at, name in enumerate(field.listed or ("false", "true"))}
            compare = partial(_names, column, codes, own.shares, own.missing)
        elif field.type == "vector" and len(own.mean) == len(own.std) == field.width:
            some = np.arange(0, field.width, math.ceil(field.width / MOST_ELEMENTS))
            slots = (field.slot + some).tolist()
            moments = np.take(own.mean, some), np.take(own.std, some)
            compare = partial(_vectors, column, *moments, own.missing)
        elif own.missing == 1:
            compare = partial(_names, column, {}, {}, own.missing)
        else:
            return
        self._features[field.name] = compare
        self.slots += slots


def _drift(bins: list[str], expected: Floats, missing: float, counts: Floats, rows: int) -> Drift:
    """`expected` and `counts` are of the values that are there."""
    expected = np.append(expected * (1 - missing), missing)
    seen = np.append(counts, rows - counts.sum()) / rows
    psi = np.sum((seen - expected) * np.log((seen + SMOOTHING) / (expected + SMOOTHING)))
    used = np.flatnonzero(seen + expected > 1e-9).tolist()
    names = [*bins, "missing"]
    return Drift(
        float(psi), [names[at] for at in used], *np.array([expected, seen])[:, used].tolist()
    )


def _numbers(column: int, quantiles: list[float], missing: float, observations: Matrix) -> Drift:
    """Between the deciles. A value that many records share has a bin to itself."""
    deciles = sorted(set(quantiles[len(quantiles) // 10 :: len(quantiles) // 10 + 1]))
    tied = {math.nextafter(value, math.inf) for value in deciles if quantiles.count(value) > 2}
    edges = sorted({*deciles, *tied})
    bins = [f"< {edges[0]:.4g}"]
    for low, high in itertools.pairwise([*edges, math.inf]):
        bins.append(f"{'>' if low in tied else '=' if high in tied else '≥'} {low:.4g}")

    def counts(values: Floats) -> Floats:
        places = np.searchsorted(edges, values[~np.isnan(values)], "right")
        return np.bincount(places, minlength=len(bins)).astype(np.float64)

    expected = counts(np.array(quantiles)) / len(quantiles)
    return _drift(bins, expected, missing, counts(observations[:, column]), len(observations))


def _names(
    column: int,
    codes: Mapping[str, int],
    shares: Mapping[str, float],
    missing: float,
    observations: Matrix,
) -> Drift:
    """The commonest values, and the others together."""
    names = sorted(codes, key=lambda name: -shares.get(name, 0))[:MOST_NAMED]
    values = observations[:, column]
    expected = np.array([shares.get(name, 0.0) for name in names])
    counts = (values[:, None] == [codes[name] for name in names]).sum(axis=0)
    expected = np.append(expected, max(1 - expected.sum(), 0))
    counts = np.append(counts, np.isfinite(values).sum() - counts.sum())
    return _drift([*names, "other"], expected, missing, counts, len(values))


def _vectors(column: int, mean: Floats, std: Floats, missing: float, observations: Matrix) -> Drift:
    """The mean over the elements of the index between two normals, plus that of missing."""
    values = observations[:, column : column + len(mean)]
    values = values[~np.isnan(values).any(axis=1)]
    presence = _drift(
        ["present"], np.ones(1), missing, np.array([len(values)], float), len(observations)
    )
    if not len(values):
        return presence
    floor = 1e-12 + SMOOTHING * np.mean(std**2)
    old, new, shift = std**2 + floor, values.var(axis=0) + floor, (values.mean(axis=0) - mean) ** 2
    return Drift(presence.psi + float(np.mean(((old + shift) / new + (new + shift) / old) / 2 - 1)))
