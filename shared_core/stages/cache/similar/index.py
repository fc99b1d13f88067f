"""The LSH index over the exact cache's entries."""

from functools import partial

import numpy as np

from shared_core.stages.cache.exact import ExactCache
from shared_core.stages.cache.kernels import Misses
from shared_core.stages.cache.similar import index_kernels as kernels
from shared_core.stages.cache.similar.index_kernels import TABLES, WAYS
from shared_core.stages.cache.similar.space import Points, Space


def bytes_per_entry(dimensions: int) -> int:
    """Return the memory that the index needs for each cache entry."""
    return dimensions + kernels.POINT_INFO.itemsize + 4 * TABLES


class Index:
    """Finds the cache entries nearest to a point. The caller must hold the exact cache's lock."""

    def __init__(self, exact: ExactCache, space: Space) -> None:
        self.exact, self.space = exact, space
        size = len(exact.entries)
        arrays = (
            np.zeros((max(size * TABLES // WAYS, 1024), WAYS), np.uint32),
            (1 << size.bit_length()) - 1,
            np.zeros(size, kernels.POINT_INFO),
            np.zeros((size, space.dimensions), np.int8),
        )
        scratch = np.empty(3 * TABLES * WAYS, np.int32)
        self._search = partial(kernels.search, *arrays, exact.entries, scratch)
        self._insert = partial(kernels.insert, *arrays)

    def nearest(self, points: Points, count: int) -> kernels.Neighbours:
        """Return `[points, count]` neighbours, nearest first, padded with a position of -1."""
        neighbours = np.empty((len(points.infos), count), kernels.NEIGHBOUR)
        self._search(self.exact.oldest(), *points, neighbours)
        return neighbours

    def add(self, misses: Misses, points: Points) -> None:
        """Index the misses that the exact cache has stored. `points` has one for each miss."""
        self._insert(misses, *points)
