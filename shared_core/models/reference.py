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

LARGEST_GRAPH = 4 * 1024 * 1024
LARGEST_TREES = 64 * 1024
"""Past these, in bytes, even reading the graph would slow each load by more than it is worth."""
TRIES = 3
"""Timings of one record. They use this thread's CPU time, which other processes do not add to."""


def open_run(graph: OnnxGraph, _: str = "") -> Run:
    if len(graph.serialized) > (LARGEST_TREES if graph.has("TreeEnsemble") else LARGEST_GRAPH):
        raise RungDownError(f"{graph.file} is too large to be interpreted in good time")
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
    """That it gives the `expected` scores, on the first example that has any, within the budget."""
    for row in np.arange(len(examples))[:, None]:
        try:
            wanted = expected(examples, row)
        except Exception:
            continue
        if not np.isfinite(wanted).all():
            continue
        try:
            agrees = np.allclose(score(examples, row), wanted, 1e-5, 1e-5)
        except Exception as error:
            raise RungDownError(f"the interpreter fails on the graph: {error}") from None
        if not agrees:
            raise RungDownError("it does not give the scores that ONNX Runtime does")
        for _ in range(TRIES):
            start = thread_time()
            score(examples, row)
            if (taken := 1e3 * (thread_time() - start)) <= budget_ms:
                return
        raise RungDownError(f"one record takes it {taken:.0f} ms, which is over budget_ms")
    raise RungDownError("there is nothing to check it against")
