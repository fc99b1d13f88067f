"""Recognising dense layers in a graph, so that a run of them becomes one `Network` step."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from shared_core.native.arrays import Ints
from shared_core.native.calls import round_up
from shared_core.native.vectors import LANES
from shared_core.stages.ladder.base import RungDownError

PRODUCTS = ("MatMul", "Gemm", "LinearClassifier", "LinearRegressor")


class Layer(NamedTuple):
    """`x @ weights + bias`, followed by a ReLU if `rectifies`."""

    weights: NDArray[Any]
    bias: NDArray[Any] | None = None
    rectifies: bool = False

    @property
    def padded_bytes(self) -> int:
        """The size of the weights, once each input's are padded to whole vectors."""
        return int(len(self.weights) * round_up(self.weights[0].nbytes, LANES))


@dataclass(frozen=True, eq=False)
class Layers:
    """A tensor that is the output of dense layers, which the next operators may still extend."""

    inputs: Ints
    """The registers that the first layer reads."""
    dtype: np.dtype[Any]
    layers: tuple[Layer, ...]


def start(
    op: str, attributes: dict[str, Any], inputs: Ints, dtype: np.dtype[Any], *operands: Any
) -> Layers:
    """Return the one layer of an operator in `PRODUCTS`, whose first input is in registers."""
    layer = _layer(op, attributes, len(inputs), dtype, *operands)
    if layer is None or inputs.ndim != 1 or dtype not in (np.float32, np.float64):
        raise RungDownError(f"the graph has an unsupported form of {op}")
    return Layers(inputs, dtype, (layer,))


def extend(op: str, attributes: dict[str, Any], *inputs: Any) -> Layers | None:
    """Return the output of an operator as `Layers`, or None if it does not continue any."""
    if op in ("Add", "Max") and len(inputs) == 2 and isinstance(inputs[1], Layers):
        inputs = inputs[::-1]
    if not inputs or not isinstance(source := inputs[0], Layers):
        return None
    *earlier, last = source.layers
    width, operands = last.weights.shape[1], inputs[1:]
    if op in ("MatMul", "Gemm"):
        layer = _layer(op, attributes, width, source.dtype, *operands)
        return layer and replace(source, layers=(*source.layers, layer))
    is_row = len(operands) == 1 and _is_row(operands[0], width)
    if op == "Add" and is_row and last.bias is None and not last.rectifies:
        return replace(source, layers=(*earlier, last._replace(bias=operands[0].ravel())))
    if op == "Relu" or (op == "Max" and is_row and not operands[0].any()):
        return replace(source, layers=(*earlier, last._replace(rectifies=True)))
    is_same_type = attributes.get("to") == onnx.helper.np_dtype_to_tensor_dtype(source.dtype)
    return source if op == "Identity" or (op == "Cast" and is_same_type) else None


def _is_row(value: Any, width: int) -> bool:
    """Return whether a value is a constant that broadcasts to one row of `width`."""
    return isinstance(value, np.ndarray) and value.shape in ((), (1,), (width,), (1, 1), (1, width))


def _layer(
    op: str, attributes: dict[str, Any], width: int, dtype: np.dtype[Any], *operands: Any
) -> Layer | None:
    if op.startswith("Linear"):
        weights = np.array(attributes["coefficients"], np.float32).reshape(-1, width).T
        # ONNX Runtime has special cases for a classifier with one score and for other types.
        if dtype != np.float32 or (op == "LinearClassifier" and weights.shape[1] == 1):
            return None
        return Layer(weights, np.array(attributes.get("intercepts", 0), dtype))
    weights, *bias = operands
    is_scaled = attributes.get("alpha", 1) != 1 or attributes.get("beta", 1) != 1
    if not isinstance(weights, np.ndarray) or weights.ndim != 2 or is_scaled:
        return None
    weights = weights.T if attributes.get("transB") else weights
    fits = len(weights) == width and all(_is_row(row, weights.shape[1]) for row in bias)
    if not fits or attributes.get("transA"):
        return None
    return Layer(weights, bias[0].ravel() if bias else None)
