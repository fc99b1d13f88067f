"""Finding the rung, thread count and batch size with the best throughput within a p99 limit."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from laya_plugins.analysis.bench import load_generator
from shared_core.api.rungs import CUDA, RUNGS
from shared_core.api.settings import Settings
from shared_core.toolkit.pipelines import (
    Pipeline,
    SharedResources,
    Trial,
    build_pipeline,
    run_stages,
    threads_for,
)

BATCH_ROWS = (1, 8, 32, 128, 256, 1024)
GPU_BATCH_ROWS = (*BATCH_ROWS, 4096, 16_384)
"""Where there is a GPU, every rung is tried on these, to find the size from which the GPU wins."""
NEAR_BEST_SHARE = 0.95
"""A simpler choice wins if it reaches this share of the best throughput: the gap may be noise."""


def untuned(bundle: Path, settings: Settings) -> Pipeline:
    """Load a bundle with no cache, and with settings that override any hardware profile."""
    overrides = {"rungs": settings.rungs or RUNGS, "threads": threads_for(settings)}
    settings = replace(settings, **overrides, batch_rows=max(GPU_BATCH_ROWS), cuda_min_rows=1)
    pipeline = build_pipeline(bundle, SharedResources.offline(settings))
    return pipeline.without_cache()


def trials(
    bundle: Path,
    settings: Settings,
    rungs: Sequence[str],
    records: list[Any],
    p99_ms: float,
    seconds: float,
) -> Iterator[Trial]:
    """Time each combination of rung, thread count and batch size, for `seconds` each.

    Larger batches are skipped once the median latency is above `p99_ms`.
    """
    max_threads = threads_for(settings)
    for rung, threads in itertools.product(
        rungs, sorted({min(2**n, max_threads) for n in range(9)})
    ):
        pipeline = untuned(bundle, replace(settings, rungs=(rung,), threads=threads))
        for size in GPU_BATCH_ROWS if CUDA in rungs else BATCH_ROWS:
            starts = range(0, max(len(records), 4 * size), size)
            batches = [
                [records[(start + n) % len(records)] for n in range(size)] for start in starts
            ]

            def send(
                number: int, trial_pipeline: Pipeline = pipeline, batches: Any = batches
            ) -> None:
                run_stages(
                    trial_pipeline, trial_pipeline.parser.many(batches[number % len(batches)])
                )

            send(-1)
            tally = load_generator.run_closed_loop(send, 1, seconds)
            p50, p99 = (1e3 * np.quantile(tally.latencies, (0.5, 0.99))).tolist()
            yield Trial(rung, threads, size, p50, p99, size * len(tally.latencies) / tally.seconds)
            if p50 > p99_ms:
                break


def choose(results: Sequence[Trial], p99_ms: float) -> tuple[Trial, str]:
    """Return the highest-throughput trial within `p99_ms`, or else the one with the lowest p99.

    Of trials that are nearly as fast, it takes the highest rung, the fewest threads and then the
    largest batch. The second result says why, in a few sentences.
    """
    if not (within := [trial for trial in results if trial.p99_ms <= p99_ms]):
        choice = min(results, key=lambda trial: trial.p99_ms)
        lowest = f"this one had the lowest, {choice.p99_ms:.3g} ms"
        return choice, f"No trial had a p99 within {p99_ms:g} ms, and {lowest}."
    best = max(within, key=lambda trial: trial.records_a_second)
    near_best = (t for t in within if t.records_a_second >= NEAR_BEST_SHARE * best.records_a_second)
    choice = min(near_best, key=lambda t: (RUNGS.index(t.rung), t.threads, -t.batch_rows))
    rate = f"{choice.records_a_second:,.0f} records a second"
    candidates = f"the {len(within)} trials with a p99 within {p99_ms:g} ms"
    reason = (
        f"It had the highest throughput, {rate}, of {candidates}."
        if choice is best
        else f"Of {candidates}, it reached {rate}, which is within {1 - NEAR_BEST_SHARE:.0%} of "
        f"the best, {describe(best)}. Such a tie goes to the higher rung, to fewer threads, and "
        "then to the larger batch."
    )
    return choice, reason + _why_no_larger_batch(choice, results, p99_ms)


def describe(trial: Trial) -> str:
    """Name a trial's configuration."""
    return f"{trial.rung} with {trial.threads} thread(s) and batches of {trial.batch_rows:,}"


def _why_no_larger_batch(choice: Trial, results: Sequence[Trial], p99_ms: float) -> str:
    for trial in results:
        is_alike = (trial.rung, trial.threads) == (choice.rung, choice.threads)
        if is_alike and trial.batch_rows > choice.batch_rows:
            return f" Batches of {trial.batch_rows:,} " + (
                f"had a p99 of {trial.p99_ms:.3g} ms, which is over the limit."
                if trial.p99_ms > p99_ms
                else f"were slower, at {trial.records_a_second:,.0f} records a second."
            )
    return ""
