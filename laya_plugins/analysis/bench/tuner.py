"""Finding the rung, thread count and batch size with the best throughput within a p99 limit."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from laya_plugins.analysis.bench import load_generator
from shared_core.api.rungs import RUNGS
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
NEAR_BEST_SHARE = 0.95
"""A simpler choice wins if it reaches this share of the best throughput: the gap may be noise."""


def untuned(bundle: Path, settings: Settings) -> Pipeline:
    """Load a bundle with no cache, and with settings that override any hardware profile."""
    overrides = {"rungs": settings.rungs or RUNGS, "threads": threads_for(settings)}
    pipeline = build_pipeline(
        bundle, SharedResources.offline(replace(settings, **overrides, batch_rows=max(BATCH_ROWS)))
    )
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
        for size in BATCH_ROWS:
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


def choose(results: Sequence[Trial], p99_ms: float) -> Trial:
    """Return the highest-throughput trial within `p99_ms`, or else the one with the lowest p99."""
    if not (within := [trial for trial in results if trial.p99_ms <= p99_ms]):
        return min(results, key=lambda trial: trial.p99_ms)
    best = max(trial.records_a_second for trial in within)
    near_best = (trial for trial in within if trial.records_a_second >= NEAR_BEST_SHARE * best)
    return min(
        near_best, key=lambda trial: (RUNGS.index(trial.rung), trial.threads, trial.batch_rows)
    )
