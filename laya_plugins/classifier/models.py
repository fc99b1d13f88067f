"""Calling any library's classifier, and reading what it gives as probabilities."""

import enum
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from laya_plugins.errors import UsageError
from shared_core.toolkit.models import as_matrix, to_probabilities

_ONNX_TYPES = {"float": "float32", "double": "float64", "string": "object"}


class Reading(enum.IntEnum):
    """What a model's outputs are. Each fits all that those before it do."""

    CLASSES = 0
    LABELS = 1
    LOGITS = 2


def _is(model: Any, library: str, name: str) -> bool:
    """`isinstance`, without importing the library."""
    kinds = type(model).__mro__
    return any(k.__name__ == name and k.__module__.split(".")[0] == library for k in kinds)


def is_session(model: Any) -> bool:
    return _is(model, "onnxruntime", "InferenceSession")


def caller(model: Any) -> Callable[[Any], Any]:
    """A function from inputs to the model's scores."""
    if hasattr(model, "predict_proba"):
        return lambda inputs: model.predict_proba(inputs)
    if is_session(model):
        return _onnx(model)
    if _is(model, "xgboost", "Booster"):
        if "multi:softmax" in model.save_config():
            raise UsageError("multi:softmax gives no probabilities; train with multi:softprob")
        return model.inplace_predict  # type: ignore[no-any-return]
    if _is(model, "lightgbm", "Booster"):
        return model.predict  # type: ignore[no-any-return]
    if _is(model, "keras", "Model"):
        return lambda inputs: model.predict_on_batch(np.asarray(inputs))
    if _is(model, "torch", "Module"):
        return _torch(model)
    if callable(model):
        return model  # type: ignore[no-any-return]
    raise UsageError(
        f"a {type(model).__name__} gives no probabilities; pass a model with predict_proba "
        "(CalibratedClassifierCV adds one), or a function from inputs to probabilities"
    )


def _onnx(session: Any) -> Callable[[Any], Any]:
    inputs = session.get_inputs()
    scores = [o.name for o in session.get_outputs() if "float" in o.type or "double" in o.type]
    if len(inputs) != 1 or len(scores) != 1:
        raise UsageError(
            f"the session has {len(inputs)} inputs and {len(scores)} outputs of scores, and one "
            "of each is needed; pass a function that runs it"
        )
    name, kind = inputs[0].name, inputs[0].type.removeprefix("tensor(").removesuffix(")")

    def call(given: Any) -> Any:
        given = given.toarray() if hasattr(given, "toarray") else given
        output = session.run(scores, {name: np.asarray(given, _ONNX_TYPES.get(kind, kind))})[0]
        return [list(row.values()) for row in output] if isinstance(output, list) else output

    return call


def _torch(module: Any) -> Callable[[Any], Any]:
    import torch

    def call(given: Any) -> Any:
        if module.training:
            raise UsageError("the module is in training mode, where its answers vary; call .eval()")
        tensor = given if torch.is_tensor(given) else torch.tensor(np.asarray(given))
        if (weight := next(module.parameters(), None)) is not None:
            tensor = tensor.to(weight.device, weight.dtype if tensor.is_floating_point() else None)
        with torch.inference_mode():
            output = module(tensor)
        return getattr(output, "logits", output).float().cpu().numpy()

    return call


def _last(model: Any) -> Any:
    """The estimator that has the last word, inside any pipelines and searches."""
    while hasattr(model, "steps") or hasattr(model, "best_estimator_"):
        model = model.steps[-1][1] if hasattr(model, "steps") else model.best_estimator_
    return model


def first_reading(model: Any) -> Reading:
    """What a model says of itself. Its outputs may yet show more."""
    model = _last(model)
    booster = model.get_booster() if hasattr(model, "get_booster") else model
    is_multi_label = (
        getattr(model, "multilabel_", False)
        or getattr(getattr(model, "_label_binarizer", None), "y_type_", "").startswith("multilabel")
        or type(model).__name__ == "ClassifierChain"
        or (_is(booster, "xgboost", "Booster") and '"num_target":"1"' not in booster.save_config())
    )
    return Reading.LABELS if is_multi_label else Reading.CLASSES


def threshold_of(model: Any) -> tuple[int, float] | None:
    """For a classifier with a tuned threshold: the class that it gives from there on, and where."""
    model = _last(model)
    if not _is(model, "sklearn", "BaseThresholdClassifier"):
        return None
    threshold = getattr(model, "best_threshold_", None)
    threshold = model.threshold if threshold is None else threshold
    if model.response_method == "decision_function":
        raise UsageError(
            "its threshold is not on probabilities; use response_method='predict_proba'"
        )
    scorer = getattr(model, "_curve_scorer", None)
    positive = scorer._get_pos_label() if scorer else model.pos_label
    column = 1 if positive is None else list(model.classes_).index(positive)
    return column, 0.5 if threshold == "auto" else float(threshold)


def is_list_of_labels(output: Any) -> bool:
    """As scikit-learn's forests and `MultiOutputClassifier` give them."""
    return isinstance(output, list) and bool(output) and np.ndim(output[0]) == 2


def read(output: Any, rows: int, least: Reading) -> tuple[NDArray[Any], Reading]:
    """`[rows, outputs]`, and the first reading from `least` on that fits."""
    if is_list_of_labels(output):
        if any(label.shape[1] != 2 for label in output):
            raise UsageError(
                "each of the model's outputs must have two classes; wrap one at a time"
            )
        least = max(least, Reading.LABELS)
    matrix = as_matrix(output)
    are_classes = (
        matrix.dtype.kind in "iu" and matrix.size == rows and not np.isin(matrix, (0, 1)).all()
    )
    if are_classes or matrix.dtype.kind not in "fiub" or matrix.shape[:1] != (rows,):
        raise UsageError(
            f"the model gave {matrix.dtype} of shape {list(matrix.shape)} for {rows} rows; "
            "expected a row of probabilities for each"
        )
    matrix = matrix.reshape(rows, -1)
    if least == Reading.LOGITS or matrix.min() < -1e-3 or matrix.max() > 1 + 1e-3:
        return matrix, Reading.LOGITS
    is_one_of = matrix.shape[1] == 1 or not np.abs(matrix.sum(axis=1) - 1).max() > 5e-3
    return matrix, least if is_one_of else Reading.LABELS


def probabilities(matrix: NDArray[Any], reading: Reading) -> NDArray[np.float32]:
    """A lone column is the second of two classes."""
    raw = np.array(matrix, np.float32, order="C")
    if reading == Reading.LABELS or (reading == Reading.CLASSES and raw.shape[1] > 1):
        return raw
    out = np.empty((len(raw), max(raw.shape[1], 2)), np.float32)
    to_probabilities(raw, reading == Reading.LOGITS, False, out)
    return out
