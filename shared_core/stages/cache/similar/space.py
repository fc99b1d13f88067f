"""Where each record lies: its table's columns and its texts, side by side in one point."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from shared_core.native.arrays import Bits, Matrix8, Matrix32, Rows
from shared_core.stages.batch import MODEL, Batch
from shared_core.stages.cache.similar import index_kernels
from shared_core.stages.cache.similar.index_kernels import PLANES, TABLES
from shared_core.stages.cache.similar.scale import Scale, ScaledColumn, ScaleSample, dimensions_of
from shared_core.stages.cache.similar.scale_learner import ScaleLearner
from shared_core.stages.cache.similar.texts import Strings, TextColumn, words_for

PLANES_A_TABLE = np.geomspace(8, 48, TABLES).round().astype(int)
"""Coarse tables find something where entries are sparse, and fine ones the nearest where dense."""


class Points(NamedTuple):
    """Some records, ready to be looked for or indexed."""

    spots: index_kernels.Spots
    sketches: Matrix8
    keys: Bits


class Hyperplanes:
    """Hashes points whose norm is about 1."""

    def __init__(self, dimensions: int, random: np.random.Generator) -> None:
        planes = random.standard_normal((dimensions + 1, PLANES), np.float32)
        planes[-1] *= 0.5  # off the origin, they also part points that differ only in magnitude
        picked = [random.permutation(PLANES) < count for count in PLANES_A_TABLE]
        self._hash = partial(
            index_kernels.hash_points, planes, np.packbits(picked, 1).view(np.uint64)
        )

    def keys(self, points: Matrix32) -> Bits:
        keys = np.empty((len(points), TABLES), np.uint64)
        self._hash(points, np.empty(PLANES, np.float32), keys)
        return keys


class Space:
    """`equal` reads strings that two records must share. Without a `sample`, a scale is learned."""

    def __init__(
        self,
        columns: Sequence[ScaledColumn],
        sample: ScaleSample | None,
        texts: Sequence[TextColumn],
        equal: Sequence[Strings],
        random: np.random.Generator,
    ) -> None:
        self._table_dimensions = dimensions_of(columns)
        self.dimensions = self._table_dimensions + sum(text.dimensions for text in texts)
        self._learner = ScaleLearner(columns) if self._table_dimensions and not sample else None
        self._scale = Scale(columns, sample, 0)
        self._texts, self._equal = texts, equal
        self._hyperplanes = Hyperplanes(self.dimensions, random)

    def locate(self, batch: Batch, rows: Rows) -> Points:
        points = np.empty((len(rows), self.dimensions), np.float32)
        spots = np.empty(len(rows), index_kernels.SPOT)
        self._scale.place(batch.values, rows, points, spots)
        words = [words_for(read(batch, rows)) for read in self._equal]
        keys, start = None, self._table_dimensions
        for text in self._texts:
            points[:, start : start + text.dimensions], keys, shared, sides = text.locate(
                batch, rows
            )
            start += text.dimensions
            words.append(shared)
            if text is self._texts[0]:
                spots["sides"] = sides
            else:  # a spot has room for one text's, so the others' must be equal
                words.append(sides)
        for word in words:
            index_kernels.regroup(word.copy(), spots)
        if keys is None or len(self._texts) > 1 or self._table_dimensions:
            keys = self._hyperplanes.keys(points)
        sketches = np.empty(points.shape, np.int8)
        index_kernels.sketch(points, sketches, spots)
        return Points(spots, sketches, keys)

    def learn(self, batch: Batch, rows: Rows) -> None:
        """From those of `rows` that the model has answered."""
        if self._learner and not self._learner.rests(len(rows)):
            rows = rows[batch.outcome["state"][rows] == MODEL]
            self._scale = self._learner.see(batch.values[rows], batch.scores[rows]) or self._scale
