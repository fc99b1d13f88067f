"""Finding the answer that each miss's neighbours suggest, and applying the fixed thresholds."""

from functools import partial
from typing import Any

from shared_core.bundle.manifest import CacheSection
from shared_core.native.arrays import Rows
from shared_core.stages.batch import Batch
from shared_core.stages.cache.base import CacheSpec
from shared_core.stages.cache.guard.cases import BIAS, DISSENT, GATED, LOG_DISTANCE, Cases
from shared_core.stages.cache.guard.suggester import Boundaries, Prior, Suggestions
from shared_core.stages.cache.kernels import Misses
from shared_core.stages.cache.similar import vote_kernels as kernels
from shared_core.stages.cache.similar.index import Index
from shared_core.stages.cache.similar.index_kernels import Neighbours
from shared_core.stages.cache.similar.space import Points

NEIGHBOURS = 6
"""The number of neighbours from which the guard's predictors are computed."""

Found = tuple[Points, Neighbours]


class NeighbourVote:
    """A `Suggester` of the nearest neighbour's scores, which measures how far others agree."""

    source = "similar"
    prior = Prior(
        {
            BIAS: (-2.0, 4.0),
            kernels.NEAREST_MARGIN: (-0.5, 0.5),
            kernels.MIN_MARGIN: (-0.5, 0.5),
            kernels.MEAN_MARGIN: (-0.5, 0.5),
            kernels.RAW_MEAN_MARGIN: (0.0, 1.0),
            LOG_DISTANCE: (0.7, 0.3),
            kernels.LOG_MEAN_DISTANCE: (0.3, 0.3),
            kernels.INVERSE_NEIGHBOUR_COUNT: (1.0, 1.0),
            DISSENT: (0.5, 1.0),
            GATED: (0.0, 1.0),
        },
        balance=4,
        action_balance=15,
    )

    def __init__(self, index: Index, section: CacheSection, spec: CacheSpec) -> None:
        self._index = index
        cosine, self.min_confidence, observations = _thresholds(section)
        self.needs_agreement, is_guarded = observations > 1, section.max_disagreement != "off"
        self._neighbour_count = max(observations, NEIGHBOURS) if is_guarded else observations
        kind, edges, _ = Boundaries.of(spec)
        stored = index.exact.entries, index.exact.scores
        self._suggest = partial(kernels.suggest, kind, edges, cosine, observations, *stored)
        self._near = 0
        """How many records passed the similarity threshold."""

    def suggest(self, batch: Batch, rows: Rows, misses: Misses, out: Suggestions) -> Found:
        points = self._index.space.locate(batch, rows)
        cases, predictors, scores, outcome, rival_scores = out
        with self._index.exact.lock:
            neighbours = self._index.nearest(points, self._neighbour_count)
            self._near += self._suggest(
                misses, neighbours, batch.allowed, scores, rival_scores, outcome, cases, predictors
            )
        return points, neighbours

    def caution(self) -> float:
        return 1.0

    def note_hits(self, batch: Batch, misses: Misses, cases: Cases, found: Found) -> None:
        kernels.note_origins(self._index.exact.entries, misses, found[1], cases, batch.origins)

    def learn(self, batch: Batch, rows: Rows, misses: Misses, found: Found) -> None:
        self._index.space.learn(batch, rows)
        with self._index.exact.lock:
            self._index.add(misses, found[0])

    def stats(self) -> dict[str, Any]:
        return {"near": self._near}


def _thresholds(section: CacheSection) -> tuple[float, float, int]:
    """Return the minimum cosine, confidence and number of agreeing neighbours.

    A guard needs none of them, so with a guard they apply only if the manifest sets them.
    """
    cosine, confidence, count = (0.92, 0.95, 5) if section.max_disagreement == "off" else (0, 0, 0)
    cosine = cosine if section.similarity_threshold is None else section.similarity_threshold
    confidence = confidence if section.reuse_threshold is None else section.reuse_threshold
    return float(cosine), float(confidence), section.min_observations or count or int(cosine > 0)
