"""Support vector machines with a kernel."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse, special

from laya_plugins.build.pack.convert import stock
from laya_plugins.build.pack.convert.features import Features
from laya_plugins.build.pack.convert.outputs import GraphOutputs, first_highest
from laya_plugins.build.pack.graph import Tensor, Unconvertible

COUPLING_ROUNDS = 12
"""libsvm's coupling of two classes stops within this many, at any margin."""


def machine(model: Any, features: Features) -> GraphOutputs:
    coefficients = _dense(model.dual_coef_)
    classes = len(getattr(model, "classes_", ()))
    if classes <= 2:
        margins = _decision(model, features, coefficients.T) + model.intercept_
        if not hasattr(model, "predict_proba"):
            return GraphOutputs(margins=margins)
        slope, offset = float(model._probA[0]), float(model._probB[0])
        outputs = GraphOutputs(
            _coupled((offset - margins * slope).sigmoid()),
            margins,
            link=lambda margin: _coupled(special.expit(offset - margin * slope)),
        )
        return outputs.cut_at(0, (margins > 0).as_number())

    pairs = list(itertools.combinations(range(classes), 2))
    owners = np.repeat(np.arange(classes), model.n_support_)
    weights = [
        coefficients[second - 1] * (owners == first) + coefficients[first] * (owners == second)
        for first, second in pairs
    ]
    duels = _decision(model, features, np.transpose(weights)) + model.intercept_
    votes, margins = one_vs_one(duels, (duels > 0).as_number(), classes)
    probabilities = None
    if hasattr(model, "predict_proba"):
        probabilities = stock.convert(model, features, zipmap=False)
    if model.decision_function_shape == "ovo":
        return (
            GraphOutputs(probabilities, None, first_highest(votes))
            if probabilities
            else _votes(votes)
        )
    predicted = first_highest(margins if model.break_ties else votes)
    return GraphOutputs(probabilities, margins, predicted)


def one_vs_one(duels: Tensor, first_wins: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Each class's votes, and scikit-learn's margins, from a margin for the first of each pair."""
    firsts, seconds = np.eye(classes)[np.transpose(list(itertools.combinations(range(classes), 2)))]
    votes = first_wins @ firsts + (1 - first_wins) @ seconds
    strength = duels @ (firsts - seconds)
    return votes, votes + strength / (3 * (abs(strength) + 1))


def _votes(votes: Tensor) -> GraphOutputs:
    return GraphOutputs(predicted=first_highest(votes))


def _decision(model: Any, features: Features, weights: ArrayLike) -> Tensor:
    """The kernel with each support vector, times `[support vectors, outputs]`."""
    vectors = _dense(model.support_vectors_) if model.kernel != "linear" else None
    if vectors is None:
        return features.dot(model.support_vectors_.T @ weights)
    if model.kernel == "rbf":
        centre = vectors.mean(axis=0)  # so that large values do not swamp their differences
        x, vectors = features.numbers() - centre, vectors - centre
        distances: Tensor = (x * x).sum() - x @ (2 * vectors.T) + (vectors**2).sum(axis=1)
        return (distances * -float(model._gamma)).apply("Exp") @ weights
    if model.kernel not in ("poly", "sigmoid"):
        raise Unconvertible(f"{type(model).__name__} with a kernel of your own")
    inner: Tensor = features.dot(vectors.T) * model._gamma + model.coef0
    kernel = inner.apply("Pow", model.degree) if model.kernel == "poly" else inner.apply("Tanh")
    return kernel @ weights


def _dense(matrix: Any) -> Any:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def _coupled(platt: Any) -> Any:
    """The second class's probability as libsvm gives it, from Platt's, as a tensor or a number.

    libsvm iterates towards Platt's value, and stops up to 0.005 short of it (Wu, Lin and Weng,
    2004, method 2).
    """
    is_tensor = isinstance(platt, Tensor)
    choose: Any = Tensor.where if is_tensor else np.where
    second = platt.clip(1e-7, 1 - 1e-7) if is_tensor else np.clip(platt, 1e-7, 1 - 1e-7)
    first = 1 - second
    p = second * 0 + 0.5
    for _ in range(COUPLING_ROUNDS):
        # With two classes, the gradient is `[second, -first] * gap` and the objective `gap ** 2`.
        gap = second * (1 - p) - first * p
        errors = abs(second * gap - gap * gap), abs(first * gap + gap * gap)
        is_done = choose(errors[0] < errors[1], errors[1], errors[0]) < 0.005 / 2
        moved = p / (1 + (gap * gap - second * gap) / (second * second))
        gap = second * (1 - moved) - first * moved
        step = (gap * gap + first * gap) / (first * first)
        p = choose(is_done, p, (moved + step) / (1 + step))
    return p
