"""Finding the answer that each miss's neighbours suggest, and applying the fixed thresholds."""

from functools import partial
from typing import NamedTuple

import numpy as np

from shared_core.bundle.manifest import CacheSection
from shared_core.native.arrays import Matrix, Scores
from shared_core.stages.batch import Batch, Outcomes
from shared_core.stages.cache.base import CacheSpec
from shared_core.stages.cache.kernels import Misses
from shared_core.stages.cache.similar import vote_kernels as kernels
from shared_core.stages.cache.similar.index import Index
from shared_core.stages.cache.similar.index_kernels import Neighbours
from shared_core.stages.cache.similar.space import Points

NEIGHBOURS = 6
"""The number of neighbours from which the guard's predictors are computed."""


class Suggestions(NamedTuple):
    """What the neighbours suggest for the misses of one batch."""

    # For each miss:
    neighbours: Neighbours
    cases: kernels.Cases
    predictors: Matrix
    # For each row of the batch, as it would be if every suggestion were taken:
    scores: Scores
    outcome: Outcomes


class NeighbourVote:
    """Suggests its nearest neighbour's scores for each miss, and measures how far others agree."""

    def __init__(self, index: Index, section: CacheSection, spec: CacheSpec) -> None:
        self._index, self._choose_actions = index, spec.choose_actions
        cosine, confidence, observations = _thresholds(section)
        is_guarded = section.max_disagreement != "off"
        self._neighbour_count = max(observations, NEIGHBOURS) if is_guarded else observations
        kind, edges = kernels.KINDS.index(spec.model.kind), _edges(spec)
        self.labels = edges if kind == kernels.LABELS else edges[:0]
        if spec.model.threshold is not None:  # measure margins from it, as for a single label
            kind, edges = kernels.LABELS, edges[1:].copy()
            edges["threshold"] = np.float32(spec.model.threshold)
        stored = index.exact.entries, index.exact.scores
        never_reuse = np.isin(spec.actions, section.never_reuse)
        self._suggest = partial(kernels.suggest, kind, edges, cosine, observations, *stored)
        self._screen = partial(
            kernels.screen, self.labels, never_reuse, confidence, observations > 1
        )
        self.near = self.near_and_sure = 0
        """How many records passed the similarity threshold, and then the confidence threshold."""

    def suggest(self, batch: Batch, misses: Misses, points: Points) -> Suggestions:
        """Return the suggestions for `misses`, without changing the batch."""
        cases = np.empty(len(misses), kernels.CASE)
        predictors = np.empty((len(misses), kernels.PREDICTOR_COUNT))
        scores, rival_scores = batch.scores.copy(), batch.scores.copy()
        outcome = batch.outcome.copy()
        with self._index.exact.lock:
            neighbours = self._index.nearest(points, self._neighbour_count)
            self.near += self._suggest(
                misses, neighbours, batch.allowed, scores, rival_scores, outcome, cases, predictors
            )
        rival_outcome = outcome.copy()
        self._choose_actions(batch, scores, outcome)
        self._choose_actions(batch, rival_scores, rival_outcome)
        confident_count = self._screen(
            misses, batch.allowed, scores, outcome, rival_outcome, cases, predictors
        )
        self.near_and_sure += confident_count
        return Suggestions(neighbours, cases, predictors, scores, outcome)


def _thresholds(section: CacheSection) -> tuple[float, float, int]:
    """Return the minimum cosine, confidence and number of agreeing neighbours.

    A guard needs none of them, so with a guard they apply only if the manifest sets them.
    """
    cosine, confidence, count = (0.92, 0.95, 5) if section.max_disagreement == "off" else (0, 0, 0)
    cosine = cosine if section.similarity_threshold is None else section.similarity_threshold
    confidence = confidence if section.reuse_threshold is None else section.reuse_threshold
    return float(cosine), float(confidence), section.min_observations or count or int(cosine > 0)


def _edges(spec: CacheSpec) -> kernels.Edges:
    model = spec.model
    if model.kind == "scores":
        ends = [band for band in model.bands if band.below is not None]
        edges = [(model.classes.index(b.score or model.classes[0]), b.below, 0) for b in ends]
    else:
        pairs = enumerate(zip(model.classes, model.label_thresholds, strict=True))
        edges = [
            (column, threshold, spec.actions.index(name)) for column, (name, threshold) in pairs
        ]
    return np.array(edges, kernels.EDGE)
