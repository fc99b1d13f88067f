"""The head of a router: calibrated logistic regression on an embedding and the other columns."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special
from sklearn.cluster import MiniBatchKMeans
from sklearn.compose import make_column_transformer
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import Normalizer, OneHotEncoder, StandardScaler, normalize

from laya_plugins.build.pack.columns import InferredColumn
from laya_plugins.build.pack.convert.router import RouterRegression
from laya_plugins.build.train.config import TrainingConfig
from laya_plugins.build.train.features import MAX_CATEGORY_VALUES

STRENGTHS = (1, 4, 16, 64, 256)
"""The values of C to try, for embeddings whose total variance is 1."""
TEXTS_PER_PROTOTYPE = 30
MAX_PROTOTYPES = 128
ENOUGH_VALIDATION_ROWS = 3000
"""Further folds are held out until there are this many, so that small data gives a sound gate."""


class FittedHead(NamedTuple):
    model: Pipeline
    """Fitted on all rows."""
    validation_rows: NDArray[np.int64]
    probabilities: NDArray[Any]
    """For each validation row, from a head that was fitted without it."""


def fit(
    inputs: NDArray[Any],
    columns: Sequence[InferredColumn],
    labels: NDArray[np.int64],
    groups: NDArray[Any],
    weights: NDArray[Any],
    config: TrainingConfig,
) -> FittedHead:
    """Choose the regularisation and the temperature on held-out rows, and then fit on all rows.

    `inputs` has the values of `columns`, the embedding first. Rows of one group, such as copies of
    a text, are held out together. `weights` has one for each class.
    """
    encoding = _encoding(columns).fit(inputs)
    matrix, size = encoding.transform(inputs).astype(np.float32), columns[0].size
    mean, spread = matrix.mean(axis=0), float(matrix[:, :size].var(axis=0).sum()) or 1.0

    def regression(strength: float, rows: Any, prototypes: NDArray[Any]) -> RouterRegression:
        model = RouterRegression(C=strength / spread, max_iter=500)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.fit(matrix[rows] - mean, labels[rows], weights[labels[rows]])
        model.coef_, model.prototypes_ = model.coef_.astype(np.float64), prototypes
        model.intercept_ = model.intercept_ - model.coef_ @ mean
        return model

    def held_out_logits(strength: float, fold: int) -> NDArray[Any]:
        training, validation = folds[fold]
        model = regression(strength, training, fold_prototypes[fold])
        logits = np.full((len(validation), len(weights)), -30.0)
        logits[:, model.classes_] = np.log(model.predict_proba(matrix[validation]) + 1e-13)
        return logits

    folds = _folds(labels, groups, config)
    fold_prototypes = [_prototypes(matrix[rows, :size], config.seed) for rows, _ in folds]
    rows, best = np.concatenate([validation for _, validation in folds]), None
    for strength in STRENGTHS:
        logits = np.concatenate([held_out_logits(strength, fold) for fold in range(len(folds))])
        loss, temperature = _temperature(logits, labels[rows], weights)
        if best and loss >= best[0]:
            break
        best = loss, strength, temperature, logits
    assert best
    _, strength, temperature, logits = best
    final = regression(strength, slice(None), _prototypes(matrix[:, :size], config.seed))
    final.coef_, final.intercept_ = final.coef_ / temperature, final.intercept_ / temperature
    probabilities = special.softmax(logits / temperature, 1)
    return FittedHead(make_pipeline(encoding, final), rows, probabilities)


def _prototypes(embeddings: NDArray[Any], seed: int) -> NDArray[np.float64]:
    """Return the directions of some clusters, scaled so that a typical text's familiarity is 1."""
    count = min(max(len(embeddings) // TEXTS_PER_PROTOTYPE, 1), MAX_PROTOTYPES)
    clusters = MiniBatchKMeans(count, random_state=seed % 2**32).fit(embeddings)
    directions = normalize(clusters.cluster_centers_.astype(np.float64)).T
    return directions / np.median((embeddings @ directions).max(axis=1))  # type: ignore[no-any-return]


def _encoding(columns: Sequence[InferredColumn]) -> Any:
    ends = np.cumsum([column.size for column in columns]).tolist()
    steps: list[tuple[Any, list[int]]] = [(Normalizer(), list(range(ends[0])))]
    for column, start, end in zip(columns[1:], ends, ends[1:], strict=False):
        if column.type == "category":
            step = OneHotEncoder(
                handle_unknown="ignore", max_categories=MAX_CATEGORY_VALUES, sparse_output=False
            )
        else:
            imputer = SimpleImputer(strategy="median", add_indicator=True, keep_empty_features=True)
            step = make_pipeline(imputer, StandardScaler())
        steps.append((step, list(range(start, end))))
    return make_column_transformer(*steps)


def _folds(labels: NDArray[np.int64], groups: NDArray[Any], config: TrainingConfig) -> list[Any]:
    count = min(max(round(1 / config.validation_share), 2), 10, len(set(groups.tolist())))
    splitter = StratifiedGroupKFold(count, shuffle=True, random_state=config.seed % 2**32)
    with warnings.catch_warnings(action="ignore"):  # of classes with fewer rows than folds
        folds = list(splitter.split(labels, labels, groups))
    usable = [fold for fold in folds if len(fold[1]) and len(set(labels[fold[0]].tolist())) > 1]
    return usable[: -(-ENOUGH_VALIDATION_ROWS * count // len(labels))]


def _temperature(logits: Any, labels: Any, weights: NDArray[Any]) -> tuple[float, float]:
    """Return the lowest cross-entropy that a temperature gives, and that temperature."""

    def loss(temperature: float) -> float:
        chosen = special.log_softmax(logits / temperature, 1)[np.arange(len(labels)), labels]
        return -float(np.average(chosen, weights=weights[labels]))

    result = optimize.minimize_scalar(loss, bounds=(0.1, 4), method="bounded")
    return float(result.fun), float(result.x)
