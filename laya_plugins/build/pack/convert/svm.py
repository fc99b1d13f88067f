"""The converter for support vector machines with a kernel."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse, special

from laya_plugins.build.pack.convert import skl2onnx_fallback
from laya_plugins.build.pack.convert.features import Features
from laya_plugins.build.pack.convert.outputs import GraphOutputs, one_hot_argmax
from laya_plugins.build.pack.graph import Tensor, Unconvertible

COUPLING_ROUNDS = 12
"""libsvm's probability coupling of two classes ends within this many rounds at any margin."""


def convert(model: Any, features: Features) -> GraphOutputs:
    """Convert a libsvm classifier or regressor."""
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
        return outputs.with_margin_threshold(0, (margins > 0).as_number())

    pairs = list(itertools.combinations(range(classes), 2))
    vector_classes = np.repeat(np.arange(classes), model.n_support_)
    weights = [
        coefficients[second - 1] * (vector_classes == first)
        + coefficients[first] * (vector_classes == second)
        for first, second in pairs
    ]
    pair_margins = _decision(model, features, np.transpose(weights)) + model.intercept_
    votes, margins = one_vs_one(pair_margins, (pair_margins > 0).as_number(), classes)
    probabilities = None
    if hasattr(model, "predict_proba"):
        probabilities = skl2onnx_fallback.convert(model, features, zipmap=False)
    if model.decision_function_shape == "ovo":
        return (
            GraphOutputs(probabilities, None, one_hot_argmax(votes))
            if probabilities
            else _outputs_from_votes(votes)
        )
    predicted = one_hot_argmax(margins if model.break_ties else votes)
    return GraphOutputs(probabilities, margins, predicted)


def one_vs_one(pair_margins: Tensor, first_wins: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Return each class's votes, and scikit-learn's margins, from one-vs-one results.

    Both tensors have a column for each pair of classes. A positive margin favours the first class.
    """
    firsts, seconds = np.eye(classes)[np.transpose(list(itertools.combinations(range(classes), 2)))]
    votes = first_wins @ firsts + (1 - first_wins) @ seconds
    strength = pair_margins @ (firsts - seconds)
    return votes, votes + strength / (3 * (abs(strength) + 1))


def _outputs_from_votes(votes: Tensor) -> GraphOutputs:
    return GraphOutputs(predicted=one_hot_argmax(votes))


def _decision(model: Any, features: Features, weights: ArrayLike) -> Tensor:
    """Multiply the kernel values by `weights`, which is `[support vectors, outputs]`."""
    vectors = _dense(model.support_vectors_) if model.kernel != "linear" else None
    if vectors is None:
        return features.dot(model.support_vectors_.T @ weights)
    if model.kernel == "rbf":
        centre = vectors.mean(axis=0)  # so that large values do not swamp their differences
        x, vectors = features.numbers() - centre, vectors - centre
        distances: Tensor = (x * x).sum() - x @ (2 * vectors.T) + (vectors**2).sum(axis=1)
        return (distances * -float(model._gamma)).apply("Exp") @ weights
    if model.kernel not in ("poly", "sigmoid"):
        raise Unconvertible(f"{type(model).__name__} with a custom kernel")
    inner: Tensor = features.dot(vectors.T) * model._gamma + model.coef0
    kernel = inner.apply("Pow", model.degree) if model.kernel == "poly" else inner.apply("Tanh")
    return kernel @ weights


def _dense(matrix: Any) -> Any:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def _coupled(platt: Any) -> Any:
    """Convert Platt's probability of the second class, a tensor or a number, to libsvm's.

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
