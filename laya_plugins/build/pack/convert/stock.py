"""skl2onnx, for the simple steps that have no converter here."""

import warnings
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from laya_plugins.build.pack.convert.features import Features
from laya_plugins.build.pack.graph import OPSETS, Tensor, Unconvertible
from shared_core.toolkit.models import CPU, open_session


def convert(step: Any, features: Features, **options: Any) -> Tensor:
    """Its last output, in FP64 where ONNX Runtime has that."""
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import DoubleTensorType, FloatTensorType

    name, reason = type(step).__name__, ""
    if _holds_estimators(step):  # it moves values across their trees' splits, and may never end
        raise Unconvertible(name)
    for kind, dtype in ((DoubleTensorType, np.float64), (FloatTensorType, np.float32)):
        try:
            with warnings.catch_warnings(action="ignore"):
                inputs = [("x", kind([None, len(features)]))]
                model = convert_sklearn(
                    step, initial_types=inputs, target_opset=OPSETS, options=options or None
                )
            session = open_session(model.SerializeToString(), CPU, 1, 0)
            width = session.run(None, {"x": np.ones((1, len(features)), dtype)})[-1].size
        except Exception as error:
            reason = str(error).partition("\n")[0][:200]
        else:
            return features.inputs.builder.embed(model, features.numbers(), width)
    raise Unconvertible(name if "Unable to find" in reason else f"{name} ({reason})")


def _holds_estimators(step: Any) -> bool:
    parts = [getattr(step, name, None) for name in ("estimator", "estimator_", "regressor_")]
    return hasattr(step, "estimators_") or any(isinstance(part, BaseEstimator) for part in parts)
