"""Finding the batch size from which the GPU is faster than the CPU."""

import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import Final

import numpy as np

from shared_core.native.arrays import Rows, Scores
from shared_core.stages.batch import Batch
from shared_core.stages.ladder.base import RungDownError
from shared_core.stages.ladder.rung import ProbeSample, Rung

NEVER: Final = sys.maxsize
"""The `min_rows` of a GPU that is slower at every size."""
WINNING_RATIO = 0.8
"""The GPU wins below this share of the CPU's time, since its batches also cost more around it."""
MAX_CALL_SECONDS = 0.1
"""Past this, fixed costs no longer matter, so larger batches are not tried."""
REPEATS = 3
TOLERANCE = 1e-2
"""Loose enough for FP16. The self-test has already compared small batches more strictly."""


def first_winning_size(times: Sequence[tuple[int, float, float]]) -> int:
    """Return the size from which the GPU always wins, given rising `(rows, GPU's, CPU's)` times."""
    size = NEVER
    for rows, gpu_time, cpu_time in reversed(times):
        if gpu_time >= WINNING_RATIO * cpu_time:
            break
        size = rows
    return size


def measure_min_rows(
    gpu: Rung, cpu: Rung, examples: Batch, clock: Callable[[], float] = time.perf_counter
) -> int:
    """Time both rungs on batches that double in size, and return where the GPU starts to win.

    Raises:
        RungDownError: The GPU fails on one of the batches, or gives other scores than the CPU.
    """

    def timed(rung: Rung, rows: Rows) -> tuple[float, Scores]:
        best = math.inf
        for _ in range(REPEATS):
            start, scores = clock(), rung.score(examples, rows)
            best = min(best, clock() - start)
        return best, scores

    probes = (ProbeSample(examples, row) for row in np.arange(len(examples))[:, None])
    usable = np.concatenate([probe.rows for probe in probes if not cpu.check_sample(probe)])
    times: list[tuple[int, float, float]] = []
    for size in sorted({min(2**n, gpu.max_rows) for n in range(gpu.max_rows.bit_length() + 1)}):
        rows = np.resize(usable, size)
        try:
            (gpu_time, gpu_scores), (cpu_time, cpu_scores) = timed(gpu, rows), timed(cpu, rows)
        except Exception as error:
            raise RungDownError(f"a batch of {size:,} failed ({error})", "check") from None
        if not np.allclose(gpu_scores, cpu_scores, TOLERANCE, TOLERANCE):
            raise RungDownError(f"its scores for a batch of {size:,} are not the CPU's", "check")
        times.append((size, gpu_time, cpu_time))
        if max(gpu_time, cpu_time) > MAX_CALL_SECONDS:
            break
    return first_winning_size(times)
