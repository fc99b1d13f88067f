"""Calling a classifier of any library, and interpreting its output as probabilities."""

import enum
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from laya_plugins.errors import UsageError
from shared_core.toolkit.models import as_matrix, to_probabilities

_ONNX_TYPES = {"float": "float32", "double": "float64", "string": "object"}


class OutputKind(enum.IntEnum):
    """The kind of a model's outputs. Each kind also accepts any output of the kinds before it."""

    CLASSES = 0
    LABELS = 1
    LOGITS = 2


def _is_instance(model: Any, library: str, name: str) -> bool:
    """`isinstance`, without importing the library."""
    kinds = type(model).__mro__
    return any(k.__name__ == name and k.__module__.split(".")[0] == library for k in kinds)


def is_session(model: Any) -> bool:
    """Return whether the model is an ONNX Runtime session."""
    return _is_instance(model, "onnxruntime", "InferenceSession")


def scoring_function(model: Any) -> Callable[[Any], Any]:
    """Return a function from inputs to the model's scores, or raise `UsageError` if it has none."""
    if hasattr(model, "predict_proba"):
        return lambda inputs: model.predict_proba(inputs)
    if is_session(model):
        return _onnx(model)
    if _is_instance(model, "xgboost", "Booster"):
        if "multi:softmax" in model.save_config():
            raise UsageError("multi:softmax gives no probabilities; train with multi:softprob")
        return model.inplace_predict  # type: ignore[no-any-return]
    if _is_instance(model, "lightgbm", "Booster"):
        return model.predict  # type: ignore[no-any-return]
    if _is_instance(model, "keras", "Model"):
        return lambda inputs: model.predict_on_batch(np.asarray(inputs))
    if _is_instance(model, "torch", "Module"):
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

    def call(data: Any) -> Any:
        data = data.toarray() if hasattr(data, "toarray") else data
        output = session.run(scores, {name: np.asarray(data, _ONNX_TYPES.get(kind, kind))})[0]
        return [list(row.values()) for row in output] if isinstance(output, list) else output

    return call


def _torch(module: Any) -> Callable[[Any], Any]:
    import torch

    def call(data: Any) -> Any:
        if module.training:
            raise UsageError("the module is in training mode, where its answers vary; call .eval()")
        tensor = data if torch.is_tensor(data) else torch.tensor(np.asarray(data))
        if (weight := next(module.parameters(), None)) is not None:
            tensor = tensor.to(weight.device, weight.dtype if tensor.is_floating_point() else None)
        with torch.inference_mode():
            output = module(tensor)
        return getattr(output, "logits", output).float().cpu().numpy()

    return call


def _final_estimator(model: Any) -> Any:
    """Return the final estimator, inside any pipelines and hyperparameter searches."""
    while hasattr(model, "steps") or hasattr(model, "best_estimator_"):
        model = model.steps[-1][1] if hasattr(model, "steps") else model.best_estimator_
    return model


def declared_output_kind(model: Any) -> OutputKind:
    """Return the kind of output that a model declares. Its actual outputs may widen that later."""
    model = _final_estimator(model)
    booster = model.get_booster() if hasattr(model, "get_booster") else model
    is_multi_label = (
        getattr(model, "multilabel_", False)
        or getattr(getattr(model, "_label_binarizer", None), "y_type_", "").startswith("multilabel")
        or type(model).__name__ == "ClassifierChain"
        or (
            _is_instance(booster, "xgboost", "Booster")
            and '"num_target":"1"' not in booster.save_config()
        )
    )
    return OutputKind.LABELS if is_multi_label else OutputKind.CLASSES


def threshold_of(model: Any) -> tuple[int, float] | None:
    """Return the positive class's column and threshold, or `None` if no threshold was tuned."""
    model = _final_estimator(model)
    if not _is_instance(model, "sklearn", "BaseThresholdClassifier"):
        return None
    threshold = getattr(model, "best_threshold_", None)
    threshold = model.threshold if threshold is None else threshold
    if model.response_method == "decision_function":
        raise UsageError(
            "the model's threshold is not on probabilities; use response_method='predict_proba'"
        )
    scorer = getattr(model, "_curve_scorer", None)
    positive = scorer._get_pos_label() if scorer else model.pos_label
    column = 1 if positive is None else list(model.classes_).index(positive)
    return column, 0.5 if threshold == "auto" else float(threshold)


def is_list_of_labels(output: Any) -> bool:
    """Return whether an output is a list of one matrix per label.

    scikit-learn's forests and `MultiOutputClassifier` return that form.
    """
    return isinstance(output, list) and bool(output) and np.ndim(output[0]) == 2


def read(output: Any, rows: int, min_kind: OutputKind) -> tuple[NDArray[Any], OutputKind]:
    """Return an output as `[rows, outputs]`, with the first kind from `min_kind` on that fits it.

    Raises:
        UsageError: The output is not a row of probabilities or logits for each input row.
    """
    if is_list_of_labels(output):
        if any(label.shape[1] != 2 for label in output):
            raise UsageError(
                "each of the model's outputs must have two classes; wrap each output separately"
            )
        min_kind = max(min_kind, OutputKind.LABELS)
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
    if min_kind == OutputKind.LOGITS or matrix.min() < -1e-3 or matrix.max() > 1 + 1e-3:
        return matrix, OutputKind.LOGITS
    is_exclusive = matrix.shape[1] == 1 or not np.abs(matrix.sum(axis=1) - 1).max() > 5e-3
    return matrix, min_kind if is_exclusive else OutputKind.LABELS


def probabilities(matrix: NDArray[Any], output_kind: OutputKind) -> NDArray[np.float32]:
    """Convert outputs to probabilities. A single column is taken as the second of two classes."""
    raw = np.array(matrix, np.float32, order="C")
    if output_kind == OutputKind.LABELS or (output_kind == OutputKind.CLASSES and raw.shape[1] > 1):
        return raw
    out = np.empty((len(raw), max(raw.shape[1], 2)), np.float32)
    to_probabilities(raw, output_kind == OutputKind.LOGITS, False, out)
    return out
