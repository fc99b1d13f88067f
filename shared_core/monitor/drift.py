"""Measures drift from a bundle's statistics with the population stability index (PSI)."""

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

MIN_DRIFT_RECORDS = 500
"""With fewer records than this, sampling noise alone can look like drift."""
MAX_CATEGORY_BINS = 20
MAX_VECTOR_ELEMENTS = 32
SMOOTHING = 0.005
"""Added to each share, because the statistics cannot distinguish a smaller share from zero."""


class Drift(NamedTuple):
    """The PSI of a feature or of the actions, with the expected and the seen share of each bin."""

    psi: float
    bins: Sequence[str] = ()
    expected: Sequence[float] = ()
    seen: Sequence[float] = ()


class Baseline:
    """A bundle's statistics, prepared for comparison with a matrix of observations.

    An observation is one row of `width` columns for each record: the record's values at `slots`,
    then its action code, then the length of each field in `texts`.
    """

    def __init__(self, statistics: Statistics, manifest: Manifest, fields: Sequence[Field]) -> None:
        with_statistics = [(f, stats) for f in fields if (stats := statistics.features.get(f.name))]
        self.texts = [
            f for f, stats in with_statistics if f.type == "text" and stats.length_quantiles
        ]
        self.slots: list[int] = []
        self._feature_comparisons: dict[str, Callable[[Matrix], Drift]] = {}
        for field, stats in with_statistics:
            self._add_feature(field, stats)
        for column, field in enumerate(self.texts, len(self.slots) + 1):
            lengths = statistics.features[field.name].length_quantiles
            self._feature_comparisons[field.name] = partial(_number_drift, column, lengths, 0.0)
        self.width = len(self.slots) + 1 + len(self.texts)

        # If the statistics are of the model alone, leave out actions that only rules or gates give.
        shares = statistics.actions
        baseline_actions = (
            manifest.all_actions if statistics.with_rules else manifest.model.output_actions
        )
        codes = {
            a: code
            for code, a in enumerate(manifest.all_actions)
            if a in {*shares, *baseline_actions}
        }
        self._action_codes = [-1, *codes.values()] if shares else []
        self._compare_actions = partial(_category_drift, len(self.slots), codes, shares, 0.0)

    def features(self, observations: Matrix) -> dict[str, Drift]:
        """Return the drift of each feature that can be compared."""
        return {name: compare(observations) for name, compare in self._feature_comparisons.items()}

    def actions(self, observations: Matrix) -> Drift | None:
        """Return the drift of the actions, or None if no observed action can be compared."""
        comparable = observations[np.isin(observations[:, len(self.slots)], self._action_codes)]
        return self._compare_actions(comparable) if len(comparable) else None

    def _add_feature(self, field: Field, stats: FeatureStatistics) -> None:
        column, slots = len(self.slots), [field.slot]
        if field.type == "number" and stats.quantiles:
            compare = partial(_number_drift, column, stats.quantiles, stats.missing)
        elif stats.shares and (field.listed or field.type == "bool"):
            codes = {str(name): code for code, name in enumerate(field.listed or ("false", "true"))}
            compare = partial(_category_drift, column, codes, stats.shares, stats.missing)
        elif field.type == "vector" and len(stats.mean) == len(stats.std) == field.width:
            elements = np.arange(0, field.width, math.ceil(field.width / MAX_VECTOR_ELEMENTS))
            slots = (field.slot + elements).tolist()
            moments = np.take(stats.mean, elements), np.take(stats.std, elements)
            compare = partial(_vector_drift, column, *moments, stats.missing)
        elif stats.missing == 1:
            compare = partial(_category_drift, column, {}, {}, stats.missing)
        else:
            return
        self._feature_comparisons[field.name] = compare
        self.slots += slots


def _binned_drift(
    bins: list[str], expected: Floats, missing: float, counts: Floats, rows: int
) -> Drift:
    """Compute the PSI over `bins`, plus a bin for missing values.

    `expected` and `counts` cover only the values that are present. `missing` is the expected share
    of missing values, and `rows` counts all observations.
    """
    expected = np.append(expected * (1 - missing), missing)
    seen = np.append(counts, rows - counts.sum()) / rows
    psi = np.sum((seen - expected) * np.log((seen + SMOOTHING) / (expected + SMOOTHING)))
    used = np.flatnonzero(seen + expected > 1e-9).tolist()
    names = [*bins, "missing"]
    return Drift(
        float(psi), [names[index] for index in used], *np.array([expected, seen])[:, used].tolist()
    )


def _number_drift(
    column: int, quantiles: list[float], missing: float, observations: Matrix
) -> Drift:
    """Bin a number by its deciles. A value that many records share gets a bin of its own."""
    deciles = sorted(set(quantiles[len(quantiles) // 10 :: len(quantiles) // 10 + 1]))
    tied = {math.nextafter(value, math.inf) for value in deciles if quantiles.count(value) > 2}
    edges = sorted({*deciles, *tied})
    bins = [f"< {edges[0]:.4g}"]
    for low, high in itertools.pairwise([*edges, math.inf]):
        bins.append(f"{'>' if low in tied else '=' if high in tied else '≥'} {low:.4g}")

    def counts(values: Floats) -> Floats:
        bin_indexes = np.searchsorted(edges, values[~np.isnan(values)], "right")
        return np.bincount(bin_indexes, minlength=len(bins)).astype(np.float64)

    expected = counts(np.array(quantiles)) / len(quantiles)
    return _binned_drift(
        bins, expected, missing, counts(observations[:, column]), len(observations)
    )


def _category_drift(
    column: int,
    codes: Mapping[str, int],
    shares: Mapping[str, float],
    missing: float,
    observations: Matrix,
) -> Drift:
    """Give each of the most common values a bin, and put all other values in one more."""
    names = sorted(codes, key=lambda name: -shares.get(name, 0))[:MAX_CATEGORY_BINS]
    values = observations[:, column]
    expected = np.array([shares.get(name, 0.0) for name in names])
    counts = (values[:, None] == [codes[name] for name in names]).sum(axis=0)
    expected = np.append(expected, max(1 - expected.sum(), 0))
    counts = np.append(counts, np.isfinite(values).sum() - counts.sum())
    return _binned_drift([*names, "other"], expected, missing, counts, len(values))


def _vector_drift(
    column: int, mean: Floats, std: Floats, missing: float, observations: Matrix
) -> Drift:
    """Return the PSI of missing values, plus the mean PSI of the vector's elements.

    Each element is treated as normally distributed, so only its mean and variance are compared.
    """
    values = observations[:, column : column + len(mean)]
    values = values[~np.isnan(values).any(axis=1)]
    presence = _binned_drift(
        ["present"], np.ones(1), missing, np.array([len(values)], float), len(observations)
    )
    if not len(values):
        return presence
    floor = 1e-12 + SMOOTHING * np.mean(std**2)
    expected_var, seen_var, shift = (
        std**2 + floor,
        values.var(axis=0) + floor,
        (values.mean(axis=0) - mean) ** 2,
    )
    return Drift(
        presence.psi
        + float(
            np.mean(((expected_var + shift) / seen_var + (seen_var + shift) / expected_var) / 2 - 1)
        )
    )
