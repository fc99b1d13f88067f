"""Compiling a graph, and using the result only once it has matched ONNX Runtime."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shared_core.api.settings import Settings
from shared_core.models import gpu_libraries
from shared_core.models.compiled.listing import Listing, ListingBuilder
from shared_core.models.compiled.program import Program
from shared_core.models.compiled.scorer import run_on_matrix
from shared_core.models.compiled.translation import translate
from shared_core.models.onnx_graph import OnnxGraph
from shared_core.models.onnx_session import Run
from shared_core.models.outputs import ModelOutputs
from shared_core.stages.encode.encoder import NumberEncoder
from shared_core.stages.ladder.base import RungDownError, Scorer

CHECKED_ROWS = 256
TOLERANCE = 1e-5

Function = Callable[[NDArray[Any]], NDArray[Any]]


def compile_graph(graph: OnnxGraph, run: Run, examples: NDArray[Any]) -> tuple[Program, float]:
    """Compile a graph and check it. Returns the program and its time per row, in seconds.

    `run` runs the graph on ONNX Runtime, and `examples` is `[rows, width]` of typical inputs.

    Raises:
        RungDownError: The graph cannot be compiled, or the program disagrees with ONNX Runtime.
    """
    listing = translate(graph, examples.shape[1])
    program = Program(listing)
    run_program = run_on_matrix(program)
    matrix = _check(run_program, listing, graph, run, examples)
    return program, _best_seconds(run_program, matrix) / len(matrix)


def compile_for_gpu(
    graph: OnnxGraph,
    run: Run,
    examples: NDArray[Any],
    encoder: NumberEncoder,
    outputs: ModelOutputs,
    settings: Settings,
) -> Scorer:
    """As `compile_graph`, but for the GPU that `settings` names. Returns the whole scorer."""
    listing = translate(graph, examples.shape[1])
    try:
        from shared_core.models.compiled.gpu.scorer import CudaScorer

        scorer = CudaScorer(encoder, listing, outputs, settings)
        _check(scorer.run_on_matrix, listing, graph, run, examples)
    except RungDownError:
        raise
    except Exception as error:
        raise gpu_libraries.start_failure(error) from None
    return scorer


def try_gpu(device: int) -> None:
    """Raise `RungDownError` unless the device can run a program, which only copies its input."""
    try:
        from shared_core.models.compiled.gpu.program import GpuProgram, Workspace

        program = GpuProgram(ListingBuilder(1).finish(False, np.zeros(1, np.int64)), device)
        (workspace := Workspace(program)).reserve(1)
        workspace.run(1)
    except Exception as error:
        raise gpu_libraries.start_failure(error) from None


def _check(
    run_program: Function, listing: Listing, graph: OnnxGraph, run: Run, examples: NDArray[Any]
) -> NDArray[Any]:
    """Raise `RungDownError` unless a program agrees with ONNX Runtime. Returns the rows tried."""
    (graph_input,) = graph.inputs

    def expected(matrix: NDArray[Any]) -> NDArray[Any]:
        parts = matrix[:, None] if graph_input.shape and graph_input.shape[0] else [matrix]
        return np.concatenate(
            [run({graph_input.name: part}).reshape(len(part), -1) for part in parts]
        )

    matrix = _edge_case_rows(listing, examples)
    try:
        expected_scores = expected(matrix)
    except Exception as error:
        raise RungDownError(f"it could not be checked against ONNX Runtime: {error}") from None
    tolerance = TOLERANCE * np.abs(expected_scores[np.isfinite(expected_scores)]).max(initial=1)
    # Large and small batches use different kernels.
    for rows in (slice(None), *(slice(row, row + 1) for row in range(16))):
        scores = run_program(matrix[rows])
        if scores.shape != expected_scores[rows].shape or not np.allclose(
            scores, expected_scores[rows], 0, tolerance, equal_nan=True
        ):
            raise RungDownError("it does not give the scores that ONNX Runtime does", "check")
    return matrix


def _edge_case_rows(listing: Listing, examples: NDArray[Any]) -> NDArray[Any]:
    """Return test rows, made by resampling each column of the examples.

    A column that the trees read directly instead gets values at or next to its thresholds, or NaN.
    """
    random = np.random.default_rng(0)
    shape = CHECKED_ROWS, examples.shape[1]
    matrix = np.take_along_axis(examples, random.integers(len(examples), size=shape), 0)
    for column, thresholds in listing.thresholds.items():
        with np.errstate(over="ignore"):
            values = random.choice(thresholds, CHECKED_ROWS).astype(matrix.dtype)
        side = random.choice((-np.inf, 0, np.inf), CHECKED_ROWS)
        towards = np.where(side, side, values)
        values = np.nextafter(values, towards.astype(matrix.dtype))
        matrix[:, column] = np.where(random.random(CHECKED_ROWS) < 0.1, np.nan, values)
    return np.ascontiguousarray(matrix)


def _best_seconds(function: Function, matrix: NDArray[Any]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        function(matrix)
        times.append(time.perf_counter() - start)
    return min(times)
