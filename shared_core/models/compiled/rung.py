"""Compiling a graph, and using the result only once it has matched ONNX Runtime."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shared_core.models.compiled.program import TreeProgram
from shared_core.models.compiled.translation import translate
from shared_core.models.onnx_graph import OnnxGraph
from shared_core.models.onnx_session import Run
from shared_core.stages.ladder.base import RungDownError

CHECKED_ROWS = 128
TOLERANCE = 1e-5

Function = Callable[[NDArray[Any]], NDArray[Any]]


def compile_graph(graph: OnnxGraph, run: Run, examples: NDArray[Any]) -> tuple[TreeProgram, float]:
    """The program, and the seconds that it takes a row. `run` is the graph on ONNX Runtime."""
    program = translate(graph, examples.shape[1])
    (given,) = graph.inputs

    def expected(matrix: NDArray[Any]) -> NDArray[Any]:
        parts = matrix[:, None] if given.shape and given.shape[0] else [matrix]
        return np.concatenate([run({given.name: part}).reshape(len(part), -1) for part in parts])

    matrix = _hard_rows(program, examples)
    try:
        wanted = expected(matrix)
    except Exception as error:
        raise RungDownError(f"it could not be checked against ONNX Runtime: {error}") from None
    tolerance = TOLERANCE * np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
    for rows in (slice(None), slice(8)):  # many rows and few take different ways
        found = program(matrix[rows])
        if found.shape != wanted[rows].shape or not np.allclose(
            found, wanted[rows], 0, tolerance, equal_nan=True
        ):
            raise RungDownError("it does not give the scores that ONNX Runtime does")
    return program, _seconds(program, matrix) / len(matrix)


def _hard_rows(program: TreeProgram, examples: NDArray[Any]) -> NDArray[Any]:
    """The examples, mixed. Where trees read a column as it is: at or by a split, or missing."""
    random = np.random.default_rng(0)
    shape = CHECKED_ROWS, examples.shape[1]
    matrix = np.take_along_axis(examples, random.integers(len(examples), size=shape), 0)
    for column, thresholds in program.thresholds.items():
        with np.errstate(over="ignore"):
            own = random.choice(thresholds, CHECKED_ROWS).astype(matrix.dtype)
        side = random.choice((-np.inf, 0, np.inf), CHECKED_ROWS)
        towards = np.where(side, side, own)
        own = np.nextafter(own, towards.astype(matrix.dtype))
        matrix[:, column] = np.where(random.random(CHECKED_ROWS) < 0.1, np.nan, own)
    return np.ascontiguousarray(matrix)


def _seconds(function: Function, matrix: NDArray[Any]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        function(matrix)
        times.append(time.perf_counter() - start)
    return min(times)
