"""Converts composite transformers, and dispatches every other transformer to its converter."""

from collections.abc import Sequence
from typing import Any

import sklearn
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import SelectorMixin
from sklearn.pipeline import FeatureUnion, Pipeline

from laya_plugins.build.pack.convert import (
    encoders,
    monotonic,
    scalers,
    skl2onnx_fallback,
    vectorizers,
)
from laya_plugins.build.pack.convert.features import Features

_CONVERTERS = scalers.CONVERTERS | encoders.CONVERTERS | vectorizers.CONVERTERS


def transform(step: Any, features: Features) -> Features:
    """Add a transformer to the graph, and return its output columns."""
    step = unfrozen(step)
    # An imbalanced-learn sampler is active only during training.
    if step is None or step == "passthrough" or hasattr(step, "fit_resample"):
        return features
    if isinstance(step, Pipeline):
        for _, inner in step.steps:
            features = transform(inner, features)
        return features
    if isinstance(step, ColumnTransformer):
        indices = step._transformer_to_input_indices
        parts = [(n, part, features[indices[n]]) for n, part, _ in step.transformers_ if indices[n]]
        return _transform_branches(step, parts, step.sparse_output_)
    if isinstance(step, FeatureUnion):
        return _transform_branches(
            step, [(n, part, features) for n, part in step.transformer_list], None
        )
    features.mark_used()
    if convert := _CONVERTERS.get(type(step)):
        return monotonic.track_step(step, features, convert(step, features))
    if isinstance(step, SelectorMixin):
        return _as_output(step, features)[step.get_support()]
    columns = map(features.column, range(len(features)))
    if all(c and c.type == "category" and isinstance(c.values[0], str) for c in columns):
        return encoders.other_encoder(step, features)
    return features.projected(skl2onnx_fallback.convert(step, features))


def unfrozen(step: Any) -> Any:
    """Return the estimator inside a `FrozenEstimator`, or else `step` itself."""
    return unfrozen(step.estimator) if type(step).__name__ == "FrozenEstimator" else step


def _transform_branches(
    step: Any, parts: Sequence[tuple[str, Any, Features]], is_sparse: bool | None
) -> Features:
    """Convert the branches of a `ColumnTransformer` or `FeatureUnion`, and join their output."""
    results = []
    for name, part, features in parts:
        if part == "drop":
            continue
        result = transform(part, features)
        if (weight := (step.transformer_weights or {}).get(name)) is not None:
            result = result.mark_used().scaled(weight)
        results.append(result)
    is_sparse = any(result.is_sparse for result in results) if is_sparse is None else is_sparse
    return _as_output(step, Features.joined(results, is_sparse))


def _as_output(step: Any, features: Features) -> Features:
    """Give the columns one dtype, as in an array, unless `set_output` asked for a DataFrame."""
    default = sklearn.get_config()["transform_output"]
    output = getattr(step, "_sklearn_output_config", {}).get("transform", default)
    return features.as_array() if output == "default" else features
