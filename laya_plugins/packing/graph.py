"""Building an ONNX graph over one FP64 matrix, a piece at a time."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

OPSETS = {"": 17, "ai.onnx.ml": 3}
INPUT = "features"
FLOAT, DOUBLE, INT64 = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT64


class Unconvertible(Exception):
    """A model, or a part of one, has no exact form in ONNX. The text says which."""


class Builder:
    """Tensors go by their names."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[onnx.TensorProto] = []
        self._numbers = itertools.count()

    def add(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """One operator. An input that is not a tensor's name becomes a constant."""
        names = [given if isinstance(given, str) else self._constant(given) for given in inputs]
        output = f"{op}_{next(self._numbers)}"
        self._nodes.append(helper.make_node(op, names, [output], **attributes))
        return output

    def columns(self, tensor: str, columns: Sequence[int]) -> str:
        return self.add("Gather", tensor, np.array(columns, np.int64), axis=1)

    def join(self, tensors: Sequence[str]) -> str:
        return tensors[0] if len(tensors) == 1 else self.add("Concat", *tensors, axis=1)

    def embed(self, model: onnx.ModelProto, tensor: str) -> str:
        """Another graph, with `tensor` as its input. Returns its last output, in FP64."""
        graph = onnx.compose.add_prefix(model, f"part{next(self._numbers)}/").graph
        kind = graph.input[0].type.tensor_type.elem_type
        self._nodes.append(helper.make_node("Cast", [tensor], [graph.input[0].name], to=kind))
        self._nodes += graph.node
        self._weights += graph.initializer
        return self.add("Cast", graph.output[-1].name, to=DOUBLE)

    def finish(self, output: str, width: int) -> onnx.ModelProto:
        self._nodes.append(helper.make_node("Cast", [output], ["scores"], to=FLOAT))
        inputs = [helper.make_tensor_value_info(INPUT, DOUBLE, ["rows", width])]
        outputs = [helper.make_tensor_value_info("scores", FLOAT, ["rows", "scores"])]
        graph = helper.make_graph(self._nodes, "model", inputs, outputs, self._weights)
        opsets = [helper.make_opsetid(*pair) for pair in OPSETS.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8)

    def _constant(self, value: Any) -> str:
        name = f"constant_{next(self._numbers)}"
        self._weights.append(numpy_helper.from_array(np.asarray(value), name))
        return name
