"""Scaling tabular columns so that nearby records get similar scores from the model.

Numbers are replaced by their ranks, and each column is weighted by its effect on the scores.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from shared_core.native.arrays import Floats, Matrix, Scores
from shared_core.stages.cache.similar import scale_kernels as kernels
from shared_core.stages.cache.similar.index_kernels import POINT_INFO
from shared_core.stages.cache.similar.scale_kernels import EQUAL, HASHED, NUMBER, ONE_HOT, PIECES

MAX_DIMENSIONS = 512
"""Beyond this, columns share coordinates, with random signs that roughly preserve distances."""
CODE_WIDTH = 16
LEVELS = np.linspace(0, 1, PIECES - 1)
EFFECT_BINS = 8
MIN_WEIGHT = 0.01
"""Relative to the largest weight. A small sample misses rare effects, so no weight is zero."""


OPEN_VOCABULARY = -1
"""A column kind for strings: `HASHED` if a sample has few distinct ones, otherwise `EQUAL`."""


class ScaledColumn(NamedTuple):
    """A column of the similarity space. `kind` is `OPEN_VOCABULARY` or from `scale_kernels`."""

    kind: int
    slot: int
    width: int = 1
    period: float = 0.0
    """If not 0, the number is cyclic and is compared modulo this period."""

    def values_in(self, values: Matrix) -> Floats:
        return values[:, self.slot] % self.period if self.period else values[:, self.slot]

    @classmethod
    def category(cls, slot: int, codes: int | None) -> "ScaledColumn":
        """Return the column for a category with `codes` values: one-hot if few, else hashed."""
        if codes is not None and codes + 2 <= CODE_WIDTH:
            return cls(ONE_HOT, slot, codes + 2)
        return cls(HASHED, slot, CODE_WIDTH)

    @property
    def dimensions(self) -> int:
        return self.width if self.kind in (NUMBER, ONE_HOT, HASHED, OPEN_VOCABULARY) else 0


class ScaleSample(NamedTuple):
    """The data that a scale is fitted to. Only each column's marginal distribution matters."""

    values: Matrix
    effects: Floats
    """For each slot, how much the scores change when its value is resampled."""


def dimensions_of(columns: Sequence[ScaledColumn]) -> int:
    """Return the number of coordinates that the columns take in a point."""
    return min(sum(column.dimensions for column in columns), MAX_DIMENSIONS)


class Scale:
    """Maps records to points. Without a sample, numbers are used as they are.

    Scales of different generations put points in different groups, so those are never compared.
    """

    def __init__(
        self, columns: Sequence[ScaledColumn], sample: ScaleSample | None, generation: int
    ) -> None:
        size = dimensions_of(columns)
        table = np.zeros(len(columns), kernels.COLUMN)
        for name, attribute in zip(ScaledColumn._fields, zip(*columns, strict=True), strict=False):
            table[name] = attribute
        widths = np.array([column.dimensions for column in columns], np.int64)
        starts = np.cumsum(widths) - widths
        table["start"] = np.minimum(starts % max(size, 1), size - widths)
        for index in np.flatnonzero(table["kind"] == OPEN_VOCABULARY).tolist():
            codes = sample.values[:, columns[index].slot] if sample else np.zeros(1)
            table["kind"][index] = HASHED if 4 * len(np.unique(codes)) <= len(codes) else EQUAL
        knots = [_knots(sample, column) for column in columns if column.kind == NUMBER]
        curves, numbers = list(map(_pieces, knots)), table["kind"] == NUMBER
        table["first_piece"][numbers] = np.arange(len(curves)) * PIECES
        table["weight"] = _weights(columns, sample) if sample else 1
        signs = np.random.default_rng(0).choice((-1, 1), len(columns))
        table["weight"] *= np.where(starts < size, 1, signs)
        origin, pieces = np.zeros(size, np.float32), np.hstack([np.empty((4, 0)), *curves])
        self.project = partial(kernels.project, table, pieces, origin, 2 * generation)
        self._numbers = [column for column in columns if column.kind == NUMBER]
        self._range = [
            np.array([column_knots[0, end] for column_knots in knots]) for end in (0, -1)
        ]
        if sample:  # centre the points, and make their norm about 1
            count = len(sample.values)
            points = np.empty((count, size), np.float32)
            values = np.ascontiguousarray(sample.values, np.float64)
            self.project(values, np.arange(count), points, np.empty(count, POINT_INFO))
            spread = float(np.sqrt(points.var(axis=0, dtype=np.float64).sum())) or 1.0
            table["weight"] /= spread
            origin[:] = points.mean(axis=0) / spread

    def covers(self, values: Matrix) -> bool:
        """Return False if most of these records are outside the fitted range of some column."""
        numbers = np.reshape(
            [column.values_in(values) for column in self._numbers], (-1, len(values))
        ).T
        outside = (numbers < self._range[0]) | (numbers > self._range[1])
        return bool((outside.mean(axis=0) <= 0.5).all())


def _pieces(knots: Matrix) -> Matrix:
    """Return a column's piecewise linear rank curve, as `[4, PIECES]`.

    Beyond the outer knots it continues at the mean slope, so that outliers stay far apart.
    """
    values, ranks = knots
    mean = (ranks[-1] - ranks[0]) / (values[-1] - values[0])
    with np.errstate(over="ignore"):
        slopes = np.minimum([mean, *np.diff(ranks) / np.diff(values), mean], 1e300)
    pieces = np.full((4, PIECES), np.inf)
    pieces[:, : len(slopes)] = [-np.inf, *values], [values[0], *values], [ranks[0], *ranks], slopes
    return pieces


def _knots(sample: ScaleSample | None, column: ScaledColumn) -> Matrix:
    """Return `[2, knots]`: a column's distinct quantiles, and their ranks from -0.5 to 0.5."""
    values = np.clip(column.values_in(sample.values), -1e300, 1e300) if sample else np.empty(0)
    values = np.sort(values[~np.isnan(values)])
    if not len(values):
        return np.array([[-1.0, 1.0], [-1.0, 1.0]])
    knots = np.unique(values[np.rint(LEVELS * (len(values) - 1)).astype(int)])
    if len(knots) == 1:  # the column was constant, so any real change is a large one
        step = max(abs(knots[0]) * 0.01, 1e-9) if knots[0] else 1.0
        return np.array([[knots[0] - step, knots[0] + step], [-0.5, 0.5]])
    middles = np.searchsorted(values, knots) + np.searchsorted(values, knots, "right")
    return np.array([knots, middles / (2 * len(values)) - 0.5])


def _weights(columns: Sequence[ScaledColumn], sample: ScaleSample) -> Floats:
    """Return each column's weight: its effect, divided by how far resampling moves its point."""
    slopes = np.zeros(len(columns))
    for index, column in enumerate(columns):
        if column.dimensions:
            _, counts = np.unique(sample.values[:, column.slot], return_counts=True)
            chance_of_change = 1 - np.square(counts / counts.sum()).sum()
            distance_moved = chance_of_change * (0.35 if column.kind == NUMBER else np.sqrt(2))
            slopes[index] = sample.effects[column.slot] / (distance_moved + 0.05)
    return slopes / (slopes.max(initial=0) or 1) + MIN_WEIGHT


def sample_from_scores(
    columns: Sequence[ScaledColumn], values: Matrix, scores: Scores
) -> ScaleSample:
    """Build a sample from scored records, estimating effects from the variance explained."""
    targets = scores - scores.mean(axis=0)
    total = float(np.square(targets).sum())
    effects = np.zeros(values.shape[1])
    for column in columns if total else ():
        column_values = column.values_in(values)
        _, bins = np.unique(column_values, return_inverse=True)
        if bins.max() >= 2 * EFFECT_BINS:
            below = np.cumsum(np.bincount(bins))[bins] - 1
            bins = below * EFFECT_BINS // len(column_values) if column.kind == NUMBER else bins % 32
        members = (bins == np.unique(bins)[:, None]).astype(np.float32)
        explained = (np.square(members @ targets).sum(axis=1) / members.sum(axis=1)).sum()
        effects[column.slot] = np.sqrt(explained / total)
    return ScaleSample(values, effects)
