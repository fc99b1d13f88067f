"""Falls back to skl2onnx for simple steps that have no converter in this package."""

import warnings
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from laya_plugins.build.pack.convert.features import Features
from laya_plugins.build.pack.graph import OPSETS, Tensor, Unconvertible
from shared_core.toolkit.models import CPU, open_session


def convert(step: Any, features: Features, **options: Any) -> Tensor:
    """Convert `step` with skl2onnx and return its last output, in FP64 if ONNX Runtime can."""
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import DoubleTensorType, FloatTensorType

    name, reason = type(step).__name__, ""
    # With nested estimators, skl2onnx moves values across tree splits and may never finish.
    if _holds_estimators(step):
        raise Unconvertible(name)
    for tensor_type, dtype in ((DoubleTensorType, np.float64), (FloatTensorType, np.float32)):
        try:
            with warnings.catch_warnings(action="ignore"):
                inputs = [("x", tensor_type([None, len(features)]))]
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
