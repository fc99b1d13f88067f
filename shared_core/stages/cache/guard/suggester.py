"""The interface between the guard and a source of approximate scores."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from shared_core.native.arrays import Matrix, Rows, Scores
from shared_core.stages.batch import Batch, Outcomes
from shared_core.stages.cache.base import CacheSpec
from shared_core.stages.cache.guard import cases as kernels
from shared_core.stages.cache.kernels import Misses


class Prior(NamedTuple):
    """What the guard assumes of a suggester before it has seen any case."""

    weights: Mapping[int, tuple[float, float]]
    """For each predictor, the mean and variance of its weight on the log-odds of a wrong answer."""
    balance: float
    action_balance: float
    """The accounts' first balances. Lower ones mean more audits at the start."""


class Suggestions(NamedTuple):
    """What is suggested for the misses of one batch."""

    # For each miss:
    cases: kernels.Cases
    predictors: Matrix
    # For each row of the batch, as it would be if every suggestion were taken:
    scores: Scores
    outcome: Outcomes
    rival_scores: Scores
    """Other scores that the model could well give."""

    @classmethod
    def blank(cls, batch: Batch, misses: Misses) -> "Suggestions":
        """Return arrays for a suggester to fill. They share no memory with the batch."""
        cases = np.empty(len(misses), kernels.CASE)
        predictors = np.empty((len(misses), kernels.PREDICTOR_COUNT))
        return cls(
            cases, predictors, batch.scores.copy(), batch.outcome.copy(), batch.scores.copy()
        )


class Suggester(Protocol):
    """Proposes scores for records that the model has not scored."""

    source: str
    """The `Decision.source` of its hits."""
    prior: Prior
    min_confidence: float
    needs_agreement: bool
    """Whether a suggestion is rejected if its rival scores lead to another action."""

    def suggest(self, batch: Batch, rows: Rows, misses: Misses, out: Suggestions) -> Any:
        """Fill `out`, and mark as `REUSED` the cases that the guard may accept.

        Returns whatever `note_hits` and `learn` need to know of these records.
        """

    def caution(self) -> float:
        """Return a factor, of at least 1, for the risks that the guard predicts."""

    def note_hits(self, batch: Batch, misses: Misses, cases: kernels.Cases, found: Any) -> None:
        """Record that the `REUSED` cases have been answered. The exact cache's lock is held."""

    def learn(self, batch: Batch, rows: Rows, misses: Misses, found: Any) -> None:
        """Learn from those of the misses that the model has now scored."""

    def stats(self) -> dict[str, Any]:
        """Return its counters as plain data."""


class Boundaries(NamedTuple):
    """A model's decision boundaries, as the kernels of `cases` take them."""

    kind: int
    edges: kernels.Edges
    labels: kernels.Edges
    """The thresholds of a multi-label model. Empty for other kinds."""

    @classmethod
    def of(cls, spec: CacheSpec) -> "Boundaries":
        kind, edges = kernels.KINDS.index(spec.model.kind), _edges(spec)
        labels = edges if kind == kernels.LABELS else edges[:0]
        if spec.model.threshold is not None:  # measure margins from it, as for a single label
            kind, edges = kernels.LABELS, edges[1:].copy()
            edges["threshold"] = np.float32(spec.model.threshold)
        return cls(kind, edges, labels)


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
