"""Linked calls, against calling the same kernels from Python."""

import gc
import time

import numpy as np
import pytest

from shared_core.native.arrays import Floats, Matrix
from shared_core.native.calls import Call, Clock, Integer, Memory, Real, View
from shared_core.native.jit import kernel
from shared_core.native.linker import link


@kernel
def scale_rows(weights: Floats, shift: float, negates: bool, skipped: int, matrix: Matrix) -> int:
    for row in matrix[skipped:]:
        for column, weight in enumerate(weights):
            row[column] = (row[column] * weight + shift) * (-1 if negates else 1)
    return len(matrix) - skipped


def test_a_linked_function_gives_what_the_kernels_give_one_by_one():
    memory, rows, shift = Memory(), Integer(), Real()
    view = View(memory, np.float64, (rows, 3))
    first = Call(scale_rows, np.array([1.0, 2.0, 3.0]), shift, True, 2, view)
    second = Call(scale_rows, np.array([5.0, 6.0, 7.0]), 0.25, False, 0, view.first(first))
    skipped = Call(scale_rows, np.zeros(3), 0.0, False, 0, view, when=rows < 5)
    function = link([first, second, skipped], [memory, rows, shift], [first * 2, skipped], rows)
    del first, second, skipped  # the function must keep their arrays alive
    gc.collect()

    actual, expected = (np.arange(21.0).reshape(7, 3) for _ in range(2))
    count = scale_rows(np.array([1.0, 2.0, 3.0]), 0.5, True, 2, expected)
    scale_rows(np.array([5.0, 6.0, 7.0]), 0.25, False, 0, expected[:count])
    assert function(actual, 7, 0.5) == (2 * count, 0)
    assert np.array_equal(actual, expected)


def test_a_clock_reads_perf_counter():
    function = link([clock := Clock()], [], [clock])
    before, (reading,), after = time.perf_counter(), function(), time.perf_counter()
    assert before <= reading <= after


@pytest.mark.parametrize("weights", [np.ones(3, np.float32), np.ones((3, 1)), np.ones(6)[::2]])
def test_an_argument_of_the_wrong_type_is_refused_when_linking(weights):
    with pytest.raises(TypeError, match="a kernel takes array"):
        link([Call(scale_rows, weights, 0.0, False, 0, np.ones((1, 3)))], [])
