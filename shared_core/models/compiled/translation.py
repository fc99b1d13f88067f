"""From an ONNX graph to a `TreeProgram`, for the operators that exporters put around trees."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from shared_core.models.compiled import arithmetic_kernels as ops
from shared_core.models.compiled.ensemble import OPERATORS, read_ensemble
from shared_core.models.compiled.program import ProgramBuilder, TreeProgram
from shared_core.models.onnx_graph import OnnxGraph
from shared_core.stages.ladder.base import RungDownError

SINGLE, DOUBLE, BOOL = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.bool_)
_BINARY = {"Add": ops.ADD, "Sub": ops.SUBTRACT, "Mul": ops.MULTIPLY, "Div": ops.DIVIDE}
_BINARY |= {"Max": ops.MAXIMUM, "Min": ops.MINIMUM, "Pow": ops.POWER}
_BINARY |= {"Equal": ops.EQUAL, "Less": ops.LESS}
_UNARY = {"Exp": ops.EXP, "Log": ops.LOG, "Sqrt": ops.SQRT, "Floor": ops.FLOOR}
_UNARY |= {"Abs": ops.ABS, "Tanh": ops.TANH}
_ON_WORDS = {ops.ADD: ops.ADD_WORDS, ops.MULTIPLY: ops.MULTIPLY_WORDS}

INTEGER, WORD = np.dtype(np.int64), np.dtype(np.uint64)
"""A graph's integers are held as floats until they are added or multiplied, and then as bits."""

LARGEST_PRODUCT = 50_000
"""In weights. Past this, ONNX Runtime's matrix products are faster by more than the trees gain."""


class RegisterTensor(NamedTuple):
    """A register for each element. Its first axis, of length 1, stands for the rows."""

    registers: NDArray[np.int64]
    dtype: np.dtype[Any]


Value = RegisterTensor | NDArray[Any]
"""Or a constant."""


def translate(graph: OnnxGraph, width: int) -> TreeProgram:
    """For a graph that ONNX Runtime has loaded, and so is valid, with one input of this `width`."""
    given, proto = graph.inputs[0], onnx.load_from_string(graph.serialized).graph
    translator = _Translator(width)
    values: dict[str, Value] = {given.name: RegisterTensor(np.arange(width)[None], given.dtype)}
    values |= {own.name: onnx.numpy_helper.to_array(own) for own in proto.initializer}
    try:
        for node in proto.node:
            values[node.output[-1]] = translator.node(node, [values[name] for name in node.input])
        outputs = translator.tensor(values[graph.output]).registers.ravel()
    except (KeyError, IndexError, ValueError, TypeError, AttributeError) as error:
        raise RungDownError(f"its graph has a form that is not covered ({error!r})") from None
    return TreeProgram(translator.writer, given.dtype, outputs)


class _Translator:
    def __init__(self, width: int) -> None:
        self.writer = ProgramBuilder(width)

    def node(self, node: onnx.NodeProto, inputs: list[Any]) -> Value:
        if node.op_type in OPERATORS:
            return self._trees(node, inputs[0])
        keys = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        first, axis = inputs[0] if inputs else None, keys.get("axis", 0)
        if node.op_type not in ("Add", "Mul", "Concat", "LabelEncoder") and any(
            isinstance(value, RegisterTensor) and value.dtype == WORD for value in inputs
        ):
            raise RungDownError("its graph has arithmetic on integers, which is not covered")
        match node.op_type:
            case "Identity":
                return inputs[0]  # type: ignore[no-any-return]
            case op if op in _BINARY:
                return reduce(partial(self._binary, _BINARY[op]), inputs)  # type: ignore[no-any-return]
            case "Cast":
                kind = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(keys["to"]))
                return self._cast(self.tensor(inputs[0]), kind)
            case "IsNaN":
                is_number = self._binary(ops.EQUAL, inputs[0], inputs[0])
                return self._binary(ops.EQUAL, is_number, np.array(0))
            case "Where":
                return self._each(ops.WHERE, inputs[1].dtype, *inputs)
            case "Gather" if isinstance(first, np.ndarray) and axis == 0:
                return self._look_up(first, inputs[1])
            case "Gather" | "ArrayFeatureExtractor" if isinstance(
                first, RegisterTensor
            ) and keys.get("axis", -1):
                indices = inputs[1] if node.op_type == "Gather" else inputs[1].ravel()
                return RegisterTensor(first.registers.take(indices, axis or -1), first.dtype)
            case "Concat" if axis and len({tensor.dtype for tensor in inputs}) == 1:
                return RegisterTensor(
                    np.concatenate([t.registers for t in inputs], axis), inputs[0].dtype
                )
            case "Reshape" if isinstance(first, RegisterTensor) and inputs[1][0] in (0, -1):
                return RegisterTensor(first.registers.reshape(1, *inputs[1][1:]), first.dtype)
            case "Scaler":
                offset, scale = (np.array(keys[key], SINGLE) for key in ("offset", "scale"))
                moved = self._binary(ops.SUBTRACT, inputs[0], offset)
                return self._cast(self._binary(ops.MULTIPLY, moved, scale), SINGLE)
            case op if op in _UNARY:
                return self._each(_UNARY[op], inputs[0].dtype, inputs[0])
            case "MatMul" if isinstance(first, RegisterTensor) and first.dtype == DOUBLE:
                return self._product(first, inputs[1])
            case "ReduceMax" if keys.get("axes") == [1] and keys.get("keepdims", 1):
                top = self._across(ops.MAXIMUM, inputs[0])
                return RegisterTensor(top.registers.reshape(1, 1), inputs[0].dtype)
            case "LabelEncoder" if {"keys_int64s", "values_int64s"} <= keys.keys():
                return self._encode_labels(inputs[0], keys)
            case "Sigmoid":
                return self._sigmoid(inputs[0])
            case "Softmax" if keys.get("axis", -1) in (1, -1):
                return self._softmax(inputs[0])
            case "Normalizer" if keys["norm"] == b"L1":  # of probabilities, so none is negative
                return self._shares(inputs[0])
        raise RungDownError(f"its graph has the operator {node.op_type}, which is not covered")

    def tensor(self, value: Value) -> RegisterTensor:
        if isinstance(value, RegisterTensor):
            return value
        bits = value.astype(np.float64).view(np.int64)
        return RegisterTensor(_over(self.writer.constant, bits), value.dtype)

    def _words(self, value: Value) -> RegisterTensor:
        if not isinstance(value, RegisterTensor):
            return RegisterTensor(_over(self.writer.constant, value), WORD)
        return value if value.dtype == WORD else self._each(ops.TO_WORD, WORD, value)

    def _each(self, op: int, dtype: np.dtype[Any], *values: Value) -> RegisterTensor:
        operands = [self.tensor(value).registers for value in values]
        return RegisterTensor(_over(partial(self.writer.apply, op), *operands), dtype)

    def _binary(self, op: int, first: Value, second: Value) -> RegisterTensor:
        if first.dtype in (INTEGER, WORD) and op in _ON_WORDS:
            return self._each(_ON_WORDS[op], WORD, self._words(first), self._words(second))
        if first.dtype.kind not in "fb":
            raise RungDownError("its graph has arithmetic on integers, which is not covered")
        if op in (ops.EQUAL, ops.LESS):
            return self._each(op, BOOL, first, second)
        # FP32's own arithmetic is FP64's, rounded.
        return self._cast(self._each(op, DOUBLE, first, second), first.dtype)

    def _cast(self, tensor: RegisterTensor, dtype: np.dtype[Any]) -> RegisterTensor:
        if dtype not in (SINGLE, DOUBLE, INTEGER):
            raise RungDownError(f"its graph casts {tensor.dtype} to {dtype}, which is not covered")
        if tensor.dtype in (dtype, BOOL) or (dtype == DOUBLE and tensor.dtype != SINGLE):
            return RegisterTensor(tensor.registers, dtype)
        # On the way from FP32 too: the trees' sums have not been rounded yet.
        return self._each(ops.TRUNCATE if dtype == INTEGER else ops.SINGLE, dtype, tensor)

    def _look_up(self, table: NDArray[Any], indices: RegisterTensor) -> RegisterTensor:
        columns = table.reshape(len(table), -1).T.astype(np.float64)
        found = [self.writer.look_up(indices.registers.ravel().tolist(), c) for c in columns]
        shape = indices.registers.shape + table.shape[1:]
        return RegisterTensor(np.transpose(found).reshape(shape), table.dtype)

    def _product(self, vector: RegisterTensor, weights: NDArray[Any]) -> RegisterTensor:
        if weights.size > LARGEST_PRODUCT:
            raise RungDownError("its graph has a large matrix product, which ONNX Runtime is for")
        (registers,) = vector.registers.tolist()
        return RegisterTensor(np.array([self.writer.dot(registers, weights)]), DOUBLE)

    def _encode_labels(self, labels: RegisterTensor, keys: dict[str, Any]) -> RegisterTensor:
        words = self._words(labels).registers
        table = np.array(keys["keys_int64s"], np.int64), np.array(keys["values_int64s"], np.float64)
        registers = np.reshape(self.writer.find(words.ravel().tolist(), *table), words.shape)
        found = RegisterTensor(registers, DOUBLE)
        default = np.array(keys.get("default_int64", -1))
        return self._each(ops.WHERE, INTEGER, self._binary(ops.EQUAL, found, found), found, default)

    def _sigmoid(self, logits: RegisterTensor) -> RegisterTensor:
        odds = self._each(ops.EXP, DOUBLE, self._each(ops.SUBTRACT, DOUBLE, np.array(0), logits))
        total = self._each(ops.ADD, DOUBLE, np.array(1), odds)
        return self._each(ops.DIVIDE, logits.dtype, np.array(1), total)

    def _softmax(self, logits: RegisterTensor) -> RegisterTensor:
        shifted = self._each(ops.SUBTRACT, DOUBLE, logits, self._across(ops.MAXIMUM, logits))
        return self._shares(self._each(ops.EXP, logits.dtype, shifted))

    def _shares(self, parts: RegisterTensor) -> RegisterTensor:
        return self._each(ops.DIVIDE, parts.dtype, parts, self._across(ops.ADD, parts))

    def _across(self, op: int, tensor: RegisterTensor) -> RegisterTensor:
        (registers,) = tensor.registers.tolist()
        return RegisterTensor(np.array(reduce(partial(self.writer.apply, op), registers)), DOUBLE)

    def _trees(self, node: onnx.NodeProto, features: RegisterTensor) -> RegisterTensor:
        if features.dtype not in (SINGLE, DOUBLE):
            raise RungDownError(f"its trees take {features.dtype}, which is not covered")
        ensemble = read_ensemble(node, features.dtype.type)
        sums = RegisterTensor(self.writer.trees(ensemble, features.registers.ravel())[None], SINGLE)
        if ensemble.is_binary:
            is_share = ensemble.transform == "NONE" and bool((ensemble.weight >= 0).all())
            other = self._each(ops.SUBTRACT, DOUBLE, np.array(int(is_share)), sums)
            sums = RegisterTensor(np.hstack([other.registers, sums.registers]), SINGLE)
        if ensemble.transform not in ("NONE", "LOGISTIC", "SOFTMAX"):
            raise RungDownError(f"its trees end in {ensemble.transform}, which is not covered")
        link = {"LOGISTIC": self._sigmoid, "SOFTMAX": self._softmax}.get(ensemble.transform)
        return link(sums) if link else sums


def _over(function: Callable[..., int], *arrays: NDArray[Any]) -> NDArray[np.int64]:
    spread = np.broadcast_arrays(*arrays)
    results = map(function, *(array.ravel().tolist() for array in spread))
    return np.array(list(results), np.int64).reshape(spread[0].shape)
