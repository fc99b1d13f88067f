"""From a batch's misses to what their neighbours suggest, past the thresholds that apply."""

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
"""How many the guard draws its clues from."""


class Suggestions(NamedTuple):
    # For each miss:
    neighbours: Neighbours
    cases: kernels.Cases
    clues: Matrix
    # For each row of the batch, as it would be if every suggestion were taken:
    scores: Scores
    outcome: Outcomes


class NeighbourVote:
    def __init__(self, index: Index, section: CacheSection, subject: CacheSpec) -> None:
        self._index, self._judge = index, subject.judge
        cosine, confidence, observations = _thresholds(section)
        is_guarded = section.max_disagreement != "off"
        self._wanted = max(observations, NEIGHBOURS) if is_guarded else observations
        kind, edges = kernels.KINDS.index(subject.model.kind), _edges(subject)
        self.labels = edges if kind == kernels.LABELS else edges[:0]
        if subject.model.threshold is not None:  # the margin is from it, as for one label
            kind, edges = kernels.LABELS, edges[1:].copy()
            edges["at"] = np.float32(subject.model.threshold)
        stored = index.exact.entries, index.exact.scores
        never_reuse = np.isin(subject.actions, section.never_reuse)
        self._suggest = partial(kernels.suggest, kind, edges, cosine, observations, *stored)
        self._screen = partial(
            kernels.screen, self.labels, never_reuse, confidence, observations > 1
        )
        self.near = self.near_and_sure = 0
        """How many records have passed the thresholds of similarity, and then of confidence."""

    def gather(self, batch: Batch, misses: Misses, points: Points) -> Suggestions:
        cases, clues = np.empty(len(misses), kernels.CASE), np.empty((len(misses), kernels.CLUES))
        scores, rivals, outcome = batch.scores.copy(), batch.scores.copy(), batch.outcome.copy()
        with self._index.exact.lock:
            neighbours = self._index.nearest(points, self._wanted)
            self.near += self._suggest(
                misses, neighbours, batch.allowed, scores, rivals, outcome, cases, clues
            )
        rival_outcome = outcome.copy()
        self._judge(batch, scores, outcome)
        self._judge(batch, rivals, rival_outcome)
        sure = self._screen(misses, batch.allowed, scores, outcome, rival_outcome, cases, clues)
        self.near_and_sure += sure
        return Suggestions(neighbours, cases, clues, scores, outcome)


def _thresholds(section: CacheSection) -> tuple[float, float, int]:
    """The least cosine, confidence and count of agreeing neighbours. A guard needs none."""
    cosine, confidence, count = (0.92, 0.95, 5) if section.max_disagreement == "off" else (0, 0, 0)
    cosine = cosine if section.similarity_threshold is None else section.similarity_threshold
    confidence = confidence if section.reuse_threshold is None else section.reuse_threshold
    return float(cosine), float(confidence), section.min_observations or count or int(cosine > 0)


def _edges(subject: CacheSpec) -> kernels.Edges:
    model = subject.model
    if model.kind == "scores":
        ends = [band for band in model.bands if band.below is not None]
        edges = [(model.classes.index(b.score or model.classes[0]), b.below, 0) for b in ends]
    else:
        pairs = enumerate(zip(model.classes, model.each_threshold, strict=True))
        edges = [(column, at, subject.actions.index(name)) for column, (name, at) in pairs]
    return np.array(edges, kernels.EDGE)
