"""Translating an ONNX graph to a `Listing`: trees, dense layers and the operators around them."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from shared_core.models.compiled import arithmetic_kernels as ops
from shared_core.models.compiled import layers
from shared_core.models.compiled.layers import Layers
from shared_core.models.compiled.listing import Listing, ListingBuilder
from shared_core.models.compiled.trees.ensemble import OPERATORS, read_ensemble
from shared_core.models.onnx_graph import OnnxGraph
from shared_core.stages.ladder.base import RungDownError

FLOAT32, FLOAT64, BOOL = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.bool_)
_BINARY = {"Add": ops.ADD, "Sub": ops.SUBTRACT, "Mul": ops.MULTIPLY, "Div": ops.DIVIDE}
_BINARY |= {"Max": ops.MAXIMUM, "Min": ops.MINIMUM, "Pow": ops.POWER}
_BINARY |= {"Equal": ops.EQUAL, "Less": ops.LESS}
_UNARY = {"Exp": ops.EXP, "Log": ops.LOG, "Sqrt": ops.SQRT, "Floor": ops.FLOOR}
_UNARY |= {"Abs": ops.ABS, "Tanh": ops.TANH}
_ON_WORDS = {ops.ADD: ops.ADD_WORDS, ops.MULTIPLY: ops.MULTIPLY_WORDS}

INTEGER, WORD = np.dtype(np.int64), np.dtype(np.uint64)
"""A graph's integers are held as floats until they are added or multiplied, and then as bits."""

MAX_WEIGHT_BYTES = 1 << 20
"""Larger networks do not fit in a core's cache, and ONNX Runtime is as fast on them."""
MAX_HIDDEN_FUNCTIONS = 16
"""Without trees, at most this many calls such as `exp`, besides two for each output."""


class RegisterTensor(NamedTuple):
    """A tensor with a register for each element. Its first axis, of length 1, stands for rows."""

    registers: NDArray[np.int64]
    dtype: np.dtype[Any]


Value = RegisterTensor | NDArray[Any]
"""A tensor that is computed at run time, or a constant."""


def translate(graph: OnnxGraph, width: int) -> Listing:
    """Translate a graph with one input of `width` columns, or raise `RungDownError`.

    The graph is assumed to be valid, because ONNX Runtime has already loaded it.
    """
    graph_input, proto = graph.inputs[0], onnx.load_from_string(graph.serialized).graph
    translator = _Translator(width, has_trees := graph.has("TreeEnsemble"))
    values: dict[str, Value | Layers] = {
        graph_input.name: RegisterTensor(np.arange(width)[None], graph_input.dtype)
    }
    values |= {
        initializer.name: onnx.numpy_helper.to_array(initializer)
        for initializer in proto.initializer
    }
    try:
        for node in proto.node:
            values[node.output[-1]] = translator.node(node, [values[name] for name in node.input])
        outputs = translator.tensor(translator.computed(values[graph.output])).registers.ravel()
    except (KeyError, IndexError, ValueError, TypeError, AttributeError) as error:
        raise RungDownError(f"the graph has an unsupported structure ({error!r})") from None
    builder = translator.builder
    if not has_trees and builder.slow_functions > MAX_HIDDEN_FUNCTIONS + 2 * len(outputs):
        raise RungDownError("ONNX Runtime is faster on so many functions such as tanh or sigmoid")
    return builder.finish(graph_input.dtype == FLOAT32, outputs)


class _Translator:
    def __init__(self, width: int, has_trees: bool) -> None:
        self.builder, self._has_trees = ListingBuilder(width), has_trees
        self._networks: dict[Layers, RegisterTensor] = {}

    def node(self, node: onnx.NodeProto, inputs: list[Any]) -> Value | Layers:
        if node.op_type in OPERATORS:
            return self._trees(node, self.computed(inputs[0]))
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        if extended := layers.extend(node.op_type, attributes, *inputs):
            return extended
        inputs = list(map(self.computed, inputs))
        if node.op_type not in layers.PRODUCTS:
            return self._operator(node, attributes, inputs)
        (registers,), dtype = inputs[0]
        # Rounding in FP32 depends on the order of the sum, and could move a value across a split.
        if self._has_trees and dtype != FLOAT64:
            raise RungDownError(f"the graph has the unsupported operator {node.op_type}")
        product = layers.start(node.op_type, attributes, registers, dtype, *inputs[1:])
        if "post_transform" not in attributes:
            return product
        return self._transform(self.computed(product), attributes["post_transform"].decode())

    def computed(self, value: Any) -> Any:
        """Return a value as it is or, if it is `Layers`, add them and return their output."""
        if not isinstance(value, Layers):
            return value
        if value not in self._networks:
            weight_bytes = sum(layer.padded_bytes for layer in value.layers)
            if self.builder.weight_bytes + weight_bytes > MAX_WEIGHT_BYTES:
                raise RungDownError("ONNX Runtime is as fast on such large matrix products")
            registers = self.builder.network(value.layers, value.inputs)
            self._networks[value] = RegisterTensor(registers[None], value.dtype)
        return self._networks[value]

    def _operator(
        self, node: onnx.NodeProto, attributes: dict[str, Any], inputs: list[Any]
    ) -> Value:
        first, axis = inputs[0] if inputs else None, attributes.get("axis", 0)
        if node.op_type not in ("Add", "Mul", "Concat", "LabelEncoder") and any(
            isinstance(value, RegisterTensor) and value.dtype == WORD for value in inputs
        ):
            raise RungDownError("the graph has unsupported integer arithmetic")
        match node.op_type:
            case "Identity":
                return inputs[0]  # type: ignore[no-any-return]
            case op if op in _BINARY:
                return reduce(partial(self._binary, _BINARY[op]), inputs)  # type: ignore[no-any-return]
            case "Cast":
                kind = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(attributes["to"]))
                return self._cast(self.tensor(inputs[0]), kind)
            case "IsNaN":
                is_number = self._binary(ops.EQUAL, inputs[0], inputs[0])
                return self._binary(ops.EQUAL, is_number, np.array(0))
            case "Where":
                return self._elementwise(ops.WHERE, inputs[1].dtype, *inputs)
            case "Gather" if isinstance(first, np.ndarray) and axis == 0:
                return self._look_up(first, inputs[1])
            case "Gather" | "ArrayFeatureExtractor" if isinstance(
                first, RegisterTensor
            ) and attributes.get("axis", -1):
                indices = inputs[1] if node.op_type == "Gather" else inputs[1].ravel()
                return RegisterTensor(first.registers.take(indices, axis or -1), first.dtype)
            case "Concat" if axis and len({tensor.dtype for tensor in inputs}) == 1:
                return RegisterTensor(
                    np.concatenate([t.registers for t in inputs], axis), inputs[0].dtype
                )
            case "Reshape" if isinstance(first, RegisterTensor) and inputs[1][0] in (0, -1):
                return RegisterTensor(first.registers.reshape(1, *inputs[1][1:]), first.dtype)
            case "Scaler":
                offset, scale = (np.array(attributes[key], FLOAT32) for key in ("offset", "scale"))
                centred = self._binary(ops.SUBTRACT, inputs[0], offset)
                return self._cast(self._binary(ops.MULTIPLY, centred, scale), FLOAT32)
            case op if op in _UNARY:
                return self._elementwise(_UNARY[op], inputs[0].dtype, inputs[0])
            case "Relu":
                return self._binary(ops.MAXIMUM, inputs[0], np.array(0))
            case "ReduceMax" if attributes.get("axes") == [1] and attributes.get("keepdims", 1):
                maximum = self._reduce(ops.MAXIMUM, inputs[0])
                return RegisterTensor(maximum.registers.reshape(1, 1), inputs[0].dtype)
            case "LabelEncoder" if {"keys_int64s", "values_int64s"} <= attributes.keys():
                return self._encode_labels(inputs[0], attributes)
            case "Sigmoid":
                return self._sigmoid(inputs[0])
            case "Softmax" if attributes.get("axis", -1) in (1, -1):
                return self._softmax(inputs[0])
            case "Normalizer" if attributes["norm"] == b"L1":
                total = self._reduce(ops.ADD, self._elementwise(ops.ABS, FLOAT64, inputs[0]))
                shares = self._elementwise(ops.DIVIDE, FLOAT32, inputs[0], total)
                return self._elementwise(ops.WHERE, FLOAT32, total, shares, inputs[0])
        raise RungDownError(f"the graph has the unsupported operator {node.op_type}")

    def tensor(self, value: Value) -> RegisterTensor:
        if isinstance(value, RegisterTensor):
            return value
        bits = value.astype(np.float64).view(np.int64)
        return RegisterTensor(_map_broadcast(self.builder.constant, bits), value.dtype)

    def _words(self, value: Value) -> RegisterTensor:
        if not isinstance(value, RegisterTensor):
            return RegisterTensor(_map_broadcast(self.builder.constant, value), WORD)
        return value if value.dtype == WORD else self._elementwise(ops.TO_WORD, WORD, value)

    def _elementwise(self, op: int, dtype: np.dtype[Any], *values: Value) -> RegisterTensor:
        operands = [self.tensor(value).registers for value in values]
        return RegisterTensor(_map_broadcast(partial(self.builder.apply, op), *operands), dtype)

    def _binary(self, op: int, first: Value, second: Value) -> RegisterTensor:
        if first.dtype in (INTEGER, WORD) and op in _ON_WORDS:
            return self._elementwise(_ON_WORDS[op], WORD, self._words(first), self._words(second))
        if first.dtype.kind not in "fb":
            raise RungDownError("the graph has unsupported integer arithmetic")
        if op in (ops.EQUAL, ops.LESS):
            return self._elementwise(op, BOOL, first, second)
        # Computing in FP64 and then rounding gives the same result as computing in FP32.
        return self._cast(self._elementwise(op, FLOAT64, first, second), first.dtype)

    def _cast(self, tensor: RegisterTensor, dtype: np.dtype[Any]) -> RegisterTensor:
        if dtype not in (FLOAT32, FLOAT64, INTEGER):
            raise RungDownError(f"the graph has an unsupported cast from {tensor.dtype} to {dtype}")
        if tensor.dtype in (dtype, BOOL) or (dtype == FLOAT64 and tensor.dtype != FLOAT32):
            return RegisterTensor(tensor.registers, dtype)
        # A cast from FP32 also rounds, because the trees' sums have not been rounded yet.
        return self._elementwise(
            ops.TRUNCATE if dtype == INTEGER else ops.ROUND_TO_FP32, dtype, tensor
        )

    def _look_up(self, table: NDArray[Any], indices: RegisterTensor) -> RegisterTensor:
        columns = table.reshape(len(table), -1).T.astype(np.float64)
        looked_up = [self.builder.look_up(indices.registers.ravel().tolist(), c) for c in columns]
        shape = indices.registers.shape + table.shape[1:]
        return RegisterTensor(np.transpose(looked_up).reshape(shape), table.dtype)

    def _encode_labels(self, labels: RegisterTensor, attributes: dict[str, Any]) -> RegisterTensor:
        words = self._words(labels).registers
        table = (
            np.array(attributes["keys_int64s"], np.int64),
            np.array(attributes["values_int64s"], np.float64),
        )
        registers = np.reshape(self.builder.find(words.ravel().tolist(), *table), words.shape)
        looked_up = RegisterTensor(registers, FLOAT64)
        default = np.array(attributes.get("default_int64", -1))
        return self._elementwise(
            ops.WHERE, INTEGER, self._binary(ops.EQUAL, looked_up, looked_up), looked_up, default
        )

    def _sigmoid(self, logits: RegisterTensor) -> RegisterTensor:
        odds = self._elementwise(
            ops.EXP, FLOAT64, self._elementwise(ops.SUBTRACT, FLOAT64, np.array(0), logits)
        )
        total = self._elementwise(ops.ADD, FLOAT64, np.array(1), odds)
        return self._elementwise(ops.DIVIDE, logits.dtype, np.array(1), total)

    def _softmax(self, logits: RegisterTensor) -> RegisterTensor:
        shifted = self._elementwise(
            ops.SUBTRACT, FLOAT64, logits, self._reduce(ops.MAXIMUM, logits)
        )
        return self._normalise(self._elementwise(ops.EXP, logits.dtype, shifted))

    def _normalise(self, parts: RegisterTensor) -> RegisterTensor:
        return self._elementwise(ops.DIVIDE, parts.dtype, parts, self._reduce(ops.ADD, parts))

    def _reduce(self, op: int, tensor: RegisterTensor) -> RegisterTensor:
        (registers,) = tensor.registers.tolist()
        return RegisterTensor(np.array(reduce(partial(self.builder.apply, op), registers)), FLOAT64)

    def _trees(self, node: onnx.NodeProto, features: RegisterTensor) -> RegisterTensor:
        if features.dtype not in (FLOAT32, FLOAT64):
            raise RungDownError(f"the trees take the unsupported input type {features.dtype}")
        ensemble = read_ensemble(node, features.dtype.type)
        sums = RegisterTensor(
            self.builder.trees(ensemble, features.registers.ravel())[None], FLOAT32
        )
        if ensemble.is_binary:
            is_probability = ensemble.transform == "NONE" and bool((ensemble.weight >= 0).all())
            first_class = self._elementwise(
                ops.SUBTRACT, FLOAT64, np.array(int(is_probability)), sums
            )
            sums = RegisterTensor(np.hstack([first_class.registers, sums.registers]), FLOAT32)
        return self._transform(sums, ensemble.transform)

    def _transform(self, sums: RegisterTensor, name: str) -> RegisterTensor:
        if name not in ("NONE", "LOGISTIC", "SOFTMAX"):
            raise RungDownError(f"the graph has the unsupported post_transform {name}")
        link = {"LOGISTIC": self._sigmoid, "SOFTMAX": self._softmax}.get(name)
        return link(sums) if link else sums


def _map_broadcast(function: Callable[..., int], *arrays: NDArray[Any]) -> NDArray[np.int64]:
    broadcast = np.broadcast_arrays(*arrays)
    results = map(function, *(array.ravel().tolist() for array in broadcast))
    return np.array(list(results), np.int64).reshape(broadcast[0].shape)
