"""`Network`: the program step for dense layers, which is all of a linear model or a small MLP.

Each output is summed over its inputs in order, in any batch, so its value does not depend on the
other rows.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shared_core.native import vectors
from shared_core.native.arrays import Floats, Floats32, Ints, Matrix, Matrix32, aligned
from shared_core.native.calls import Call, Integer, Scratch, View, round_up
from shared_core.native.jit import inline, kernel
from shared_core.native.vectors import LANES, load, multiply_add, splat

TILE_ROWS: Final = 6
"""Rows that share each load of the weights. Their sums fill the registers of AVX2."""

Panels32 = Annotated[NDArray[np.float32], np.float32, 3]
Panels64 = Annotated[NDArray[np.float64], np.float64, 3]


class Layer(NamedTuple):
    """`x @ weights + bias`, followed by a ReLU if `rectifies`."""

    weights: NDArray[Any]
    bias: NDArray[Any] | None = None
    rectifies: bool = False


class Network:
    """Reads the registers `inputs`, and writes those from `first_output` on."""

    def __init__(self, layers: Sequence[Layer], inputs: Ints, first_output: int) -> None:
        self._dtype, self._inputs = layers[0].weights.dtype, inputs
        self._outputs = first_output, layers[-1].weights.shape[1]
        self._layers = [(*_in_panels(layer), layer.rectifies) for layer in layers]

    def calls(self, scratch: Scratch, registers: View, rows: Integer) -> list[Call]:
        """Describe the step. `registers` is `[registers, rows]`."""
        gather, dense, scatter = _KERNELS[self._dtype.itemsize]
        activations = scratch.array(self._dtype, rows, len(self._inputs))
        calls = [Call(gather, self._inputs, registers, activations)]
        for panels, bias, rectifies in self._layers:
            results = scratch.array(self._dtype, rows, len(bias))
            calls.append(Call(dense, panels, bias, rectifies, activations, results))
            activations = results
        return [*calls, Call(scatter, *self._outputs, activations, registers)]


def _in_panels(layer: Layer) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the weights as `[panels, inputs, lanes]`, and the bias, both padded with zeros."""
    (inputs, outputs), dtype = layer.weights.shape, layer.weights.dtype
    lanes = LANES // dtype.itemsize
    padded = np.zeros((inputs + 1, round_up(outputs, lanes)), dtype)
    padded[:inputs, :outputs] = layer.weights
    padded[inputs, :outputs] = 0 if layer.bias is None else layer.bias
    panels = padded[:inputs].reshape(inputs, -1, lanes).transpose(1, 0, 2)
    return aligned(panels), aligned(padded[inputs])


@inline
def _finish(total: Any, bias: Any, rectifies: bool, out: Any, row: int, column: int) -> None:
    zeros = splat(out.dtype.type(0))
    total = total + load(bias, column)
    total = vectors.where(zeros > total, zeros, total) if rectifies else total
    vectors.store(out, row * out.shape[1] + column, total)


@inline
def _several_rows(panels: Any, bias: Any, rectifies: bool, x: Any, out: Any, rows: int) -> None:
    """Compute the first `rows` rows, a multiple of `TILE_ROWS`, one panel at a time."""
    _, inputs, lanes = panels.shape
    for panel in range(len(panels)):
        for row in range(0, rows, TILE_ROWS):
            tile = x[row : row + TILE_ROWS]
            a = b = c = d = e = f = splat(out.dtype.type(0))
            for k in range(inputs):
                weights = load(panels, (panel * inputs + k) * lanes)
                a = multiply_add(splat(tile[0, k]), weights, a)
                b = multiply_add(splat(tile[1, k]), weights, b)
                c = multiply_add(splat(tile[2, k]), weights, c)
                d = multiply_add(splat(tile[3, k]), weights, d)
                e = multiply_add(splat(tile[4, k]), weights, e)
                f = multiply_add(splat(tile[5, k]), weights, f)
            for offset, total in enumerate((a, b, c, d, e, f)):
                _finish(total, bias, rectifies, out, row + offset, panel * lanes)


@inline
def _one_row(panels: Any, bias: Any, rectifies: bool, x: Any, out: Any, row: int) -> None:
    """Compute one row, four panels at a time. The last panel is repeated to make up four."""
    count, inputs, lanes = panels.shape
    for panel in range(0, count, 4):
        last = count - 1
        four = panel, min(panel + 1, last), min(panel + 2, last), min(panel + 3, last)
        a = b = c = d = splat(out.dtype.type(0))
        for k in range(inputs):
            value = splat(x[row, k])
            a = multiply_add(value, load(panels, (four[0] * inputs + k) * lanes), a)
            b = multiply_add(value, load(panels, (four[1] * inputs + k) * lanes), b)
            c = multiply_add(value, load(panels, (four[2] * inputs + k) * lanes), c)
            d = multiply_add(value, load(panels, (four[3] * inputs + k) * lanes), d)
        for offset, total in enumerate((a, b, c, d)):
            _finish(total, bias, rectifies, out, row, four[offset] * lanes)


@inline
def _dense(panels: Any, bias: Any, rectifies: bool, x: Any, out: Any) -> None:
    """Apply a layer to `x`, `[rows, inputs or more]`. `out` is `[rows, len(bias)]`."""
    tiled_rows = len(x) - len(x) % TILE_ROWS
    _several_rows(panels, bias, rectifies, x, out, tiled_rows)
    for row in range(tiled_rows, len(x)):
        _one_row(panels, bias, rectifies, x, out, row)


@inline
def _gather(inputs: Ints, registers: Matrix, x: Any) -> None:
    """Copy the registers `inputs` into the columns of `x`."""
    for start in range(0, len(x), 8):  # a cache line of each register at a time
        for column, register in enumerate(inputs):
            part = registers[np.uint64(register), start : start + 8]
            for row in range(len(part)):
                x[np.uint64(start + row), column] = part[row]


@inline
def _scatter(first_output: int, outputs: int, x: Any, registers: Matrix) -> None:
    """Copy the first `outputs` columns of `x` into the registers from `first_output` on."""
    for column in range(outputs):
        target = registers[first_output + column]
        for row in range(len(x)):
            target[row] = x[row, column]


@kernel
def gather32(inputs: Ints, registers: Matrix, x: Matrix32) -> None:
    _gather(inputs, registers, x)


@kernel
def gather64(inputs: Ints, registers: Matrix, x: Matrix) -> None:
    _gather(inputs, registers, x)


@kernel
def dense32(panels: Panels32, bias: Floats32, rectifies: bool, x: Matrix32, out: Matrix32) -> None:
    _dense(panels, bias, rectifies, x, out)


@kernel
def dense64(panels: Panels64, bias: Floats, rectifies: bool, x: Matrix, out: Matrix) -> None:
    _dense(panels, bias, rectifies, x, out)


@kernel
def scatter32(first_output: int, outputs: int, x: Matrix32, registers: Matrix) -> None:
    _scatter(first_output, outputs, x, registers)


@kernel
def scatter64(first_output: int, outputs: int, x: Matrix, registers: Matrix) -> None:
    _scatter(first_output, outputs, x, registers)


_KERNELS: dict[int, tuple[Any, Any, Any]] = {
    4: (gather32, dense32, scatter32),
    8: (gather64, dense64, scatter64),
}
