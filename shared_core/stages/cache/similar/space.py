"""The similarity space, in which a record's tabular columns and texts together form one point."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from shared_core.native.arrays import Bits, Matrix8, Matrix32, Rows
from shared_core.stages.batch import MODEL, Batch
from shared_core.stages.cache.inputs import StringReader
from shared_core.stages.cache.similar import index_kernels
from shared_core.stages.cache.similar.index_kernels import PLANES, TABLES
from shared_core.stages.cache.similar.scale import Scale, ScaledColumn, ScaleSample, dimensions_of
from shared_core.stages.cache.similar.scale_learner import ScaleLearner
from shared_core.stages.cache.similar.texts import TextColumn, hash_strings

PLANES_PER_TABLE = np.geomspace(8, 48, TABLES).round().astype(int)
"""Coarse tables find a neighbour where entries are sparse; fine ones, the nearest where dense."""


class Points(NamedTuple):
    """Records in the form that the index searches for and stores."""

    infos: index_kernels.PointInfos
    sketches: Matrix8
    keys: Bits


class Hyperplanes:
    """Random-hyperplane LSH for points whose norm is about 1."""

    def __init__(self, dimensions: int, random: np.random.Generator) -> None:
        planes = random.standard_normal((dimensions + 1, PLANES), np.float32)
        planes[-1] *= 0.5  # the offsets also separate points that differ only in magnitude
        plane_masks = [random.permutation(PLANES) < count for count in PLANES_PER_TABLE]
        self._hash = partial(
            index_kernels.hash_points, planes, np.packbits(plane_masks, 1).view(np.uint64)
        )

    def keys(self, points: Matrix32) -> Bits:
        keys = np.empty((len(points), TABLES), np.uint64)
        self._hash(points, np.empty(PLANES, np.float32), keys)
        return keys


class Space:
    """Turns records into points.

    Each of `exact_readers` reads a string that must be equal for two records to be similar. Without
    a `sample`, the scale is learned from traffic.
    """

    def __init__(
        self,
        columns: Sequence[ScaledColumn],
        sample: ScaleSample | None,
        texts: Sequence[TextColumn],
        exact_readers: Sequence[StringReader],
        random: np.random.Generator,
    ) -> None:
        self._table_dimensions = dimensions_of(columns)
        self.dimensions = self._table_dimensions + sum(text.dimensions for text in texts)
        self._learner = ScaleLearner(columns) if self._table_dimensions and not sample else None
        self._scale = Scale(columns, sample, 0)
        self._texts, self._exact_readers = texts, exact_readers
        self._hyperplanes = Hyperplanes(self.dimensions, random)

    def locate(self, batch: Batch, rows: Rows) -> Points:
        """Return the points of some rows of a batch."""
        points = np.empty((len(rows), self.dimensions), np.float32)
        infos = np.empty(len(rows), index_kernels.POINT_INFO)
        self._scale.project(batch.values, rows, points, infos)
        group_hashes = [hash_strings(read(batch, rows)) for read in self._exact_readers]
        keys, start = None, self._table_dimensions
        for text in self._texts:
            points[:, start : start + text.dimensions], keys, polarity_hashes, antonym_bits = (
                text.locate(batch, rows)
            )
            start += text.dimensions
            group_hashes.append(polarity_hashes)
            if text is self._texts[0]:
                infos["antonym_bits"] = antonym_bits
            else:  # only the first text's bits are stored, so those of the others must be equal
                group_hashes.append(antonym_bits)
        for hashes in group_hashes:
            index_kernels.regroup(hashes.copy(), infos)
        if keys is None or len(self._texts) > 1 or self._table_dimensions:
            keys = self._hyperplanes.keys(points)
        sketches = np.empty(points.shape, np.int8)
        index_kernels.sketch(points, sketches, infos)
        return Points(infos, sketches, keys)

    def learn(self, batch: Batch, rows: Rows) -> None:
        """Update a learned scale from those of `rows` that the model has scored."""
        if self._learner and not self._learner.should_skip(len(rows)):
            rows = rows[batch.outcome["state"][rows] == MODEL]
            self._scale = (
                self._learner.observe(batch.values[rows], batch.scores[rows]) or self._scale
            )
