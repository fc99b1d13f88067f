"""The classifier that `train` puts on a sentence encoder, and its converter."""

from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression

from laya_plugins.build.pack.convert.features import Features
from laya_plugins.build.pack.convert.outputs import GraphOutputs

MIN_FAMILIARITY = 0.1


class RouterRegression(LogisticRegression):  # type: ignore[misc]
    """Logistic regression that is less confident of a text that is unlike its training texts.

    Plain regression is often sure of such a text. Here, its logits are multiplied by the square of
    its *familiarity*: its largest product with a prototype, up to 1. The best class is unchanged.
    """

    prototypes_: Any
    """`[embedding size, prototypes]`. The embedding is the first columns of the input."""

    def decision_function(self, X: Any) -> Any:  # noqa: N803
        products = np.asarray(X, np.float64)[:, : len(self.prototypes_)] @ self.prototypes_
        familiarity = products.max(axis=1).clip(MIN_FAMILIARITY, 1)
        return (super().decision_function(X).T * familiarity**2).T


def convert(model: RouterRegression, features: Features) -> GraphOutputs:
    products = features[: len(model.prototypes_)].dot(model.prototypes_)
    familiarity = products.max().clip(MIN_FAMILIARITY, 1)
    margins = features.dot(model.coef_.T) + model.intercept_
    return GraphOutputs.from_logits(margins * (familiarity * familiarity))
