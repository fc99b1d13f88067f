"""What an estimator gives, and the scores that a bundle makes of that."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from laya_plugins.build.pack.graph import Tensor, Unconvertible, join

TIE = 1e-6
"""Probabilities that are closer than this may be equal, or in the other order, in FP32."""


@dataclass(frozen=True)
class GraphOutputs:
    """For two classes, a tensor of one column is that of the second."""

    probabilities: Tensor | None = None
    """`predict_proba`."""
    margins: Tensor | None = None
    """`decision_function`, or a regressor's `predict`."""
    predicted: Tensor | None = None
    """`predict`, as 1 for its class, where that is not simply the highest margin or probability."""
    threshold: float | None = None
    """For two classes: the probability from which `predict` gives the second, if not a half."""
    link: Callable[[float], float] | None = None
    """For two classes: the probability at a margin."""
    has_ties: bool = False
    """Whether classes often get the same probability, or the same but for rounding."""

    @classmethod
    def of_logits(cls, margins: Tensor) -> "GraphOutputs":
        if margins.width == 1:
            return cls(margins.sigmoid(), margins, link=special.expit)
        return cls(margins.softmax(), margins)

    def each_probability(self) -> Tensor:
        """With a column for every class."""
        if self.probabilities is None:
            raise Unconvertible("a wrapper around a model without probabilities")
        p = self.probabilities
        return join([1 - p, p]) if p.width == 1 else p

    def values(self) -> Tensor:
        if self.margins is None:
            raise Unconvertible("a wrapper around a model whose decision_function is not covered")
        return self.margins

    def winner(self) -> Tensor:
        """`predict`, with a column for every class."""
        if self.predicted is not None:
            wins = self.predicted
        elif self.margins is not None and self.margins.width == 1:
            wins = (self.margins > 0).as_number()
        else:
            return first_highest(self.margins or self.each_probability())
        return join([1 - wins, wins]) if wins.width == 1 else wins

    def cut_at(self, margin: float, second_wins: Tensor) -> "GraphOutputs":
        """With a `predict` that changes class at this margin."""
        link = special.expit if self.probabilities is None else self.link
        if link is None:
            raise Unconvertible("a threshold on this decision_function; put it on predict_proba")
        return dataclasses.replace(self, predicted=second_wins, threshold=float(link(margin)))

    def class_scores(self) -> Tensor:
        """Probabilities, which lead in FP32 to the class that `predict` gives in FP64."""
        if self.probabilities is not None:
            p = self.probabilities
        elif self.margins is None:
            return self.winner()
        else:
            p = self.margins.sigmoid() if self.margins.width == 1 else self.margins.softmax()
        if self.threshold is not None:
            return _on_its_side(p[-1], self.winner()[1], self.threshold)
        are_made_up = self.probabilities is None and self.predicted is not None
        if not (self.has_ties or are_made_up) or p.width == 1:
            return p
        wins = self.winner()
        best = (p * wins).sum()
        is_rival = wins < 1 if are_made_up else (abs(p - best) + wins) < TIE
        return is_rival.where(p.apply("Min", best * (1 - 2.0**-22)), p)

    def label_scores(self) -> Tensor:
        """A probability for each label, which reaches a half only where `predict` gives it."""
        p = self.probabilities or self.values().sigmoid()
        return _on_its_side(p, self.predicted or (p > 0.5).as_number(), 0.5)


def first_highest(scores: Tensor) -> Tensor:
    """`argmax`, as 1 in that column and 0 in the others."""
    is_highest = scores.equals(scores.max()).as_number()
    ranked = is_highest * np.arange(scores.width, 0, -1)
    return ranked.equals(ranked.max()).as_number() * is_highest


def shares(parts: Tensor) -> Tensor:
    """Each over their sum, or all alike if that is 0."""
    whole = parts.sum()
    return whole.equals(0).where(1 / parts.width, parts / whole)


def _on_its_side(p: Tensor, wins: Tensor, threshold: float) -> Tensor:
    reached = np.float32(threshold)
    missed = np.nextafter(reached, np.float32(0))
    return (wins > 0).where(p.apply("Max", reached), p.apply("Min", missed))
