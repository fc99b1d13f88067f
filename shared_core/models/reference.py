"""The `reference` rung: ONNX's own interpreter, in NumPy, which shares no code with the others."""

import warnings
from time import thread_time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shared_core.models.onnx_graph import OnnxGraph
from shared_core.models.onnx_session import Run
from shared_core.stages.batch import Batch
from shared_core.stages.ladder.base import RungDownError, Scorer

MAX_GRAPH_BYTES = 4 * 1024 * 1024
MAX_TREE_GRAPH_BYTES = 64 * 1024
"""Size limits in bytes. Parsing a larger graph would slow each load by more than it is worth."""
TIMING_ATTEMPTS = 3
"""How often one record is timed. Timings use thread CPU time, so other processes do not count."""


def open_run(graph: OnnxGraph, _: str = "") -> Run:
    """Return a function that interprets the graph, or raise `RungDownError` if it is unsuitable."""
    if len(graph.serialized) > (
        MAX_TREE_GRAPH_BYTES if graph.has("TreeEnsemble") else MAX_GRAPH_BYTES
    ):
        raise RungDownError(f"{graph.file} is too large for the interpreter to run quickly")
    if graph.has("Loop"):
        raise RungDownError(f"{graph.file} has a loop, and the interpreter could not be stopped")
    try:
        from onnx.reference import ReferenceEvaluator

        with warnings.catch_warnings(action="ignore"):
            evaluator = ReferenceEvaluator(graph.serialized)
    except Exception as error:
        raise RungDownError(f"the interpreter cannot read {graph.file}: {error}") from None
    outputs = [graph.output]

    def run(inputs: dict[str, NDArray[Any]]) -> NDArray[Any]:
        with np.errstate(all="ignore"):
            return np.asarray(evaluator.run(outputs, inputs)[0])  # type: ignore[index]

    return run


def check(score: Scorer, expected: Scorer, examples: Batch, budget_ms: float) -> None:
    """Raise `RungDownError` unless `score` matches `expected` and runs within `budget_ms`.

    The check uses the first example for which `expected` gives finite scores.
    """
    for row in np.arange(len(examples))[:, None]:
        try:
            expected_scores = expected(examples, row)
        except Exception:
            continue
        if not np.isfinite(expected_scores).all():
            continue
        try:
            agrees = np.allclose(score(examples, row), expected_scores, 1e-5, 1e-5)
        except Exception as error:
            raise RungDownError(f"the interpreter fails on the graph: {error}") from None
        if not agrees:
            raise RungDownError("it does not give the scores that ONNX Runtime does")
        for _ in range(TIMING_ATTEMPTS):
            start = thread_time()
            score(examples, row)
            if (elapsed_ms := 1e3 * (thread_time() - start)) <= budget_ms:
                return
        raise RungDownError(f"one record takes it {elapsed_ms:.0f} ms, which is over budget_ms")
    raise RungDownError("ONNX Runtime scored none of the examples, so this rung cannot be checked")
