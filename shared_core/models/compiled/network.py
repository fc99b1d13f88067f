"""`Network`: the program step for dense layers, which is all of a linear model or a small MLP.

Each output is summed over its inputs in order, in any batch, so its value does not depend on the
other rows.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Final

import numpy as np
from numpy.typing import NDArray

from shared_core.models.compiled.layers import Layer
from shared_core.native import vectors
from shared_core.native.arrays import Floats, Floats32, Ints, Matrix, Matrix32, Rows, aligned
from shared_core.native.calls import Call, Scratch, View, round_up
from shared_core.native.jit import inline, linked_kernel
from shared_core.native.vectors import LANES, load, multiply_add, splat
from shared_core.stages.encode.encoder import Placement

TILE_ROWS: Final = 6
"""Rows that share each load of the weights. Their sums fill AVX2's registers for one panel, and
hide the latency of AVX-512's for two.
"""

Panels32 = Annotated[NDArray[np.float32], np.float32, 3]
Panels64 = Annotated[NDArray[np.float64], np.float64, 3]


class Network:
    """Reads the registers `inputs` (None for the whole input), and writes from `first_output`."""

    def __init__(self, layers: Sequence[Layer], inputs: Ints | None, first_output: int) -> None:
        self._dtype, self._inputs = layers[0].weights.dtype, inputs
        self._outputs = first_output, layers[-1].weights.shape[1]
        self._layers = [(*_in_panels(layer), layer.rectifies) for layer in layers]

    def calls(self, scratch: Scratch, source: Placement, registers: View) -> list[Call]:
        """Describe the step. `registers` is `[registers, rows]`."""
        take, gather, dense, scatter = _KERNELS[self._dtype.itemsize]
        rows, inputs = registers.shape[1], self._layers[0][0].shape[1]
        activations = scratch.array(self._dtype, rows, inputs)
        if self._inputs is None:
            calls = [Call(take, *source, activations)]
        else:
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
def _add_products(values: Any, weights: Any, totals: Any) -> Any:
    return (
        multiply_add(values[0], weights, totals[0]),
        multiply_add(values[1], weights, totals[1]),
        multiply_add(values[2], weights, totals[2]),
        multiply_add(values[3], weights, totals[3]),
        multiply_add(values[4], weights, totals[4]),
        multiply_add(values[5], weights, totals[5]),
    )


@inline
def _tiles(
    panels: Any, bias: Any, rectifies: bool, x: Any, out: Any, panel: int, both: bool
) -> None:
    """Compute a panel, or `both` it and the next, for each whole tile of rows."""
    _, inputs, lanes = panels.shape
    for row in range(0, len(x) - TILE_ROWS + 1, TILE_ROWS):
        zeros, tile = splat(out.dtype.type(0)), x[row:]
        first = second = zeros, zeros, zeros, zeros, zeros, zeros
        for k in range(inputs):
            upper = splat(tile[0, k]), splat(tile[1, k]), splat(tile[2, k])
            values = upper + (splat(tile[3, k]), splat(tile[4, k]), splat(tile[5, k]))  # noqa: RUF005
            first = _add_products(values, load(panels, (panel * inputs + k) * lanes), first)
            if both:
                weights = load(panels, ((panel + 1) * inputs + k) * lanes)
                second = _add_products(values, weights, second)
        for offset in range(TILE_ROWS):
            _finish(first[offset], bias, rectifies, out, row + offset, panel * lanes)
            if both:
                _finish(second[offset], bias, rectifies, out, row + offset, (panel + 1) * lanes)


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
    paired = len(panels) // 2 * 2 if vectors.REGISTER_BYTES == LANES else 0
    for panel in range(0, paired, 2):
        _tiles(panels, bias, rectifies, x, out, panel, True)
    for panel in range(paired, len(panels)):
        _tiles(panels, bias, rectifies, x, out, panel, False)
    for row in range(len(x) - len(x) % TILE_ROWS, len(x)):
        _one_row(panels, bias, rectifies, x, out, row)


@inline
def _take(matrix: Matrix, first_column: int, rows: Rows, x: Any) -> None:
    """Copy `matrix[rows, first_column:]` into `x`."""
    for row in range(len(x)):
        source = matrix[rows[row], first_column:]
        for column in range(x.shape[1]):
            x[row, column] = source[column]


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


@linked_kernel
def take32(matrix: Matrix, first_column: int, rows: Rows, x: Matrix32) -> None:
    _take(matrix, first_column, rows, x)


@linked_kernel
def take64(matrix: Matrix, first_column: int, rows: Rows, x: Matrix) -> None:
    _take(matrix, first_column, rows, x)


@linked_kernel
def gather32(inputs: Ints, registers: Matrix, x: Matrix32) -> None:
    _gather(inputs, registers, x)


@linked_kernel
def gather64(inputs: Ints, registers: Matrix, x: Matrix) -> None:
    _gather(inputs, registers, x)


@linked_kernel
def dense32(panels: Panels32, bias: Floats32, rectifies: bool, x: Matrix32, out: Matrix32) -> None:
    _dense(panels, bias, rectifies, x, out)


@linked_kernel
def dense64(panels: Panels64, bias: Floats, rectifies: bool, x: Matrix, out: Matrix) -> None:
    _dense(panels, bias, rectifies, x, out)


@linked_kernel
def scatter32(first_output: int, outputs: int, x: Matrix32, registers: Matrix) -> None:
    _scatter(first_output, outputs, x, registers)


@linked_kernel
def scatter64(first_output: int, outputs: int, x: Matrix, registers: Matrix) -> None:
    _scatter(first_output, outputs, x, registers)


_KERNELS: dict[int, tuple[Any, ...]] = {
    4: (take32, gather32, dense32, scatter32),
    8: (take64, gather64, dense64, scatter64),
}
