"""Building an ONNX graph in FP64, with the operators of Python's arithmetic."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

OPSETS = {"": 17, "ai.onnx.ml": 3}
INPUT = "features"
FLOAT, DOUBLE, INT64 = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT64

ADDED_IN_ORDER = 8
"""NumPy adds up fewer numbers than this from left to right. So do we, to round as it does."""

BLURRED_MARGIN = 1e-3
"""As a share of the gap between two of the sample's values."""

_TREES = "TreeEnsembleRegressor"
_EXACT = {"Add", "Sub", "Mul", "Div", "Sqrt", "Abs", "Floor", "Max", "Min", "ReduceMax", "Less"}
_EXACT |= {"Equal", "Where", "Cast", "Gather", "Concat", "LabelEncoder"}


class Unconvertible(Exception):
    """A model, or a part of one, has no exact form in ONNX. The text says which."""


class Builder:
    """A graph from one matrix, `INPUT`, to its scores."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[onnx.TensorProto] = []
        self._deferred: dict[str, Callable[[], Tensor]] = {}
        self._numbers = itertools.count()

    def add(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """One operator, and the name of its output. An input that is an array is a constant."""
        names = [self._name(given) for given in inputs]
        output = f"{op}_{next(self._numbers)}"
        self._nodes.append(helper.make_node(op, names, [output], **attributes))
        return output

    def defer(self, make: Callable[[], "Tensor"], width: int) -> "Tensor":
        """A function of `INPUT` alone, which `finish` builds once the layout of that is known."""
        self._deferred[name := f"input_{next(self._numbers)}"] = make
        return Tensor(self, name, width)

    def embed(self, model: onnx.ModelProto, tensor: "Tensor", width: int) -> "Tensor":
        """The last output of another graph, with `tensor` as its input."""
        graph = onnx.compose.add_prefix(model, f"part{next(self._numbers)}/").graph
        kind = graph.input[0].type.tensor_type.elem_type
        self._nodes.append(helper.make_node("Cast", [tensor.name], [graph.input[0].name], to=kind))
        self._nodes += graph.node
        self._weights += graph.initializer
        output = self.add("Reshape", graph.output[-1].name, np.array([-1, width]))
        return Tensor(self, self.add("Cast", output, to=DOUBLE), width)

    def split_margin(self) -> float | None:
        """How near to a split the graph so far must go the original's way; `None` without trees.

        That is 0, unless a tree or a vote reads a number whose last bits depend on the library
        that works it out, such as a matrix product. The original's own threshold is then blurred.
        """
        if not any(node.op_type == _TREES for node in self._nodes):
            return None
        inexact, tests = set[str](), set[str]()
        for node in self._nodes:
            is_step = node.op_type == _TREES or (node.op_type == "Cast" and node.input[0] in tests)
            if is_step and node.input[0] in inexact:
                return BLURRED_MARGIN
            if node.op_type not in _EXACT or inexact.intersection(node.input):
                inexact.update(node.output)
            tests.update(node.output if node.op_type in ("Less", "Equal") else ())
        return 0.0

    def finish(self, output: "Tensor", width: int) -> onnx.ModelProto:
        body, self._nodes = self._nodes, []
        for name, make in self._deferred.items():
            made = make()
            self._nodes.append(helper.make_node("Identity", [made.name], [name]))
        last = helper.make_node("Cast", [output.name], ["scores"], to=FLOAT)
        nodes, needed = [], {"scores"}
        for node in reversed([*self._nodes, *body, last]):
            if needed.intersection(node.output):
                nodes.append(node)
                inner = (n for attribute in node.attribute for n in attribute.g.node)
                needed.update(node.input, *(n.input for n in inner))
        inputs = [helper.make_tensor_value_info(INPUT, DOUBLE, ["rows", width])]
        outputs = [helper.make_tensor_value_info("scores", FLOAT, ["rows", "scores"])]
        weights = [weight for weight in self._weights if weight.name in needed]
        graph = helper.make_graph(nodes[::-1], "model", inputs, outputs, weights)
        opsets = [helper.make_opsetid(*pair) for pair in OPSETS.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8)

    def _name(self, value: Any) -> str:
        if isinstance(value, str | Tensor):
            return value if isinstance(value, str) else value.name
        name = f"constant_{next(self._numbers)}"
        self._weights.append(numpy_helper.from_array(np.asarray(value), name))
        return name


@dataclass(frozen=True, eq=False)
class Tensor:
    """`[rows, width]` of FP64, or of truth values. Numbers and 1-D arrays broadcast over rows."""

    builder: Builder
    name: str
    width: int

    __array_ufunc__ = None  # so that `array * tensor` is ours to work out

    def apply(self, op: str, *operands: "Operand", **attributes: Any) -> "Tensor":
        """An element-wise operator of ONNX, with this as its first input."""
        return self._element_wise(op, self, *operands, **attributes)

    def __add__(self, other: "Operand") -> "Tensor":
        return self.apply("Add", other)

    def __sub__(self, other: "Operand") -> "Tensor":
        return self.apply("Sub", other)

    def __mul__(self, other: "Operand") -> "Tensor":
        return self.apply("Mul", other)

    def __truediv__(self, other: "Operand") -> "Tensor":
        return self.apply("Div", other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: ArrayLike) -> "Tensor":
        return self._element_wise("Sub", other, self)

    def __rtruediv__(self, other: ArrayLike) -> "Tensor":
        return self._element_wise("Div", other, self)

    def __neg__(self) -> "Tensor":
        return self * -1

    def __abs__(self) -> "Tensor":
        return self.apply("Abs")

    def __lt__(self, other: "Operand") -> "Tensor":
        return self.apply("Less", other)

    def __gt__(self, other: "Operand") -> "Tensor":
        return self._element_wise("Less", other, self)

    def __matmul__(self, weights: ArrayLike) -> "Tensor":
        matrix = np.asarray(weights, np.float64)
        return Tensor(self.builder, self.builder.add("MatMul", self, matrix), matrix.shape[1])

    def __getitem__(self, columns: Any) -> "Tensor":
        """Some columns. A single one stays a matrix."""
        chosen = np.atleast_1d(np.arange(self.width)[columns])
        if np.array_equal(chosen, np.arange(self.width)):
            return self
        return Tensor(self.builder, self.builder.add("Gather", self, chosen, axis=1), len(chosen))

    def equals(self, other: "Operand") -> "Tensor":
        return self.apply("Equal", other)

    def where(self, yes: "Operand", no: "Operand") -> "Tensor":
        """Of truth values: `yes` where they hold, and `no` elsewhere."""
        return self.apply("Where", yes, no)

    def as_number(self) -> "Tensor":
        """Of truth values: 1 or 0."""
        return self.apply("Cast", to=DOUBLE)

    def if_missing(self, instead: "Operand", otherwise: "Operand | None" = None) -> "Tensor":
        return self.equals(self).where(self if otherwise is None else otherwise, instead)

    def constant(self, values: ArrayLike) -> "Tensor":
        """The same `values` for each of its rows."""
        return self[0].if_missing(values, values)

    def clip(self, low: "Operand", high: "Operand") -> "Tensor":
        return self.apply("Max", low).apply("Min", high)

    def single(self, columns: ArrayLike = True) -> "Tensor":
        """Rounded to FP32, in `columns`. FP32's arithmetic is FP64's, rounded after each step."""
        if not np.any(columns):
            return self
        rounded = self.apply("Cast", to=FLOAT).apply("Cast", to=DOUBLE)
        return rounded if np.all(columns) else (self.constant(columns) > 0).where(rounded, self)

    def sum(self) -> "Tensor":
        if self.width >= ADDED_IN_ORDER:
            return self @ np.ones((self.width, 1))
        return total([self[column] for column in range(self.width)])

    def max(self) -> "Tensor":
        return Tensor(self.builder, self.builder.add("ReduceMax", self, axes=[1]), 1)

    def sigmoid(self) -> "Tensor":
        """ONNX Runtime's own has no relative precision near 0, which shares of a sum need."""
        return 1 / (1 + (-self).apply("Exp"))

    def softmax(self) -> "Tensor":
        return self.apply("Softmax")

    def look_up(self, table: ArrayLike) -> "Tensor":
        """The elements of a 1-D `table` at these positions, which may count from its end."""
        name = self.builder.add("Gather", np.asarray(table, float), self.apply("Cast", to=INT64))
        return Tensor(self.builder, name, self.width)

    def piecewise(self, edges: Sequence[Any], *tables: Sequence[Any]) -> list["Tensor"]:
        """From each table, the entry after as many as the value has reached of its sorted edges.

        `edges` and each table have an array for each column, and a table's is longer by one. This
        is a binary search, of all the columns at once. NaN gets the last entry.
        """
        size = 1 << max(map(len, edges)).bit_length()
        starts = np.arange(len(edges)) * size
        padded = [np.pad(np.append(row, np.inf), (0, size - len(row) - 1), "edge") for row in edges]
        place, step = self.constant(starts), size
        while step := step // 2:
            is_before = self < (place + (step - 1)).look_up(np.concatenate(padded))
            place = is_before.where(place, place + step)
        return [
            place.look_up(
                np.concatenate([np.pad(row, (0, size - len(row)), "edge") for row in rows])
            )
            for rows in tables
        ]

    def interpolate(self, xs: Any, ys: Any) -> "Tensor":
        """As `numpy.interp`, with points for each column."""
        xs, ys = ([np.asarray(row, np.float64) for row in rows] for rows in (xs, ys))
        slopes = [
            np.append(np.diff(y) / np.where(np.diff(x) > 0, np.diff(x), np.inf), 0)
            for x, y in zip(xs, ys, strict=True)
        ]
        inside = self.clip([x[0] for x in xs], [x[-1] for x in xs])
        x0, y0, slope = inside.piecewise([x[1:] for x in xs], xs, ys, slopes)
        return (self < [x[0] for x in xs]).where([y[0] for y in ys], slope * (inside - x0) + y0)

    def _element_wise(self, op: str, *operands: "Operand", **attributes: Any) -> "Tensor":
        inputs = [x if isinstance(x, Tensor) else np.asarray(x, np.float64) for x in operands]
        width = max(x.width if isinstance(x, Tensor) else x.size for x in inputs)
        return Tensor(self.builder, self.builder.add(op, *inputs, **attributes), width)


Operand = Tensor | ArrayLike


def join(tensors: Sequence[Tensor]) -> Tensor:
    """Side by side."""
    if len(tensors) == 1:
        return tensors[0]
    builder = tensors[0].builder
    return Tensor(builder, builder.add("Concat", *tensors, axis=1), sum(t.width for t in tensors))


def total(tensors: Sequence[Tensor]) -> Tensor:
    """Their sum, from the first to the last."""
    return sum(tensors[1:], tensors[0])
