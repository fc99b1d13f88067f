"""Trying rungs, threads and batch sizes, for the most records a second within a latency."""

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
AS_GOOD = 0.95
"""Within this of the best, the simpler choice wins: the difference may be chance."""


def untuned(bundle: Path, settings: Settings) -> Pipeline:
    """With no cache, and with every setting given that a profile could."""
    given = {"rungs": settings.rungs or RUNGS, "threads": threads_for(settings)}
    pipeline = build_pipeline(
        bundle, SharedResources.offline(replace(settings, **given, batch_rows=max(BATCH_ROWS)))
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
    most = threads_for(settings)
    for rung, threads in itertools.product(rungs, sorted({min(2**n, most) for n in range(9)})):
        pipeline = untuned(bundle, replace(settings, rungs=(rung,), threads=threads))
        for size in BATCH_ROWS:
            starts = range(0, max(len(records), 4 * size), size)
            batches = [[records[(at + n) % len(records)] for n in range(size)] for at in starts]

            def send(number: int, own: Pipeline = pipeline, batches: Any = batches) -> None:
                run_stages(own, own.parser.many(batches[number % len(batches)]))

            send(-1)
            tally = load_generator.flat_out(send, 1, seconds)
            p50, p99 = (1e3 * np.quantile(tally.latencies, (0.5, 0.99))).tolist()
            yield Trial(rung, threads, size, p50, p99, size * len(tally.latencies) / tally.seconds)
            if p50 > p99_ms:
                break


def choose(tried: Sequence[Trial], p99_ms: float) -> Trial:
    """The quickest, if none is within the latency."""
    if not (within := [trial for trial in tried if trial.p99_ms <= p99_ms]):
        return min(tried, key=lambda trial: trial.p99_ms)
    best = max(trial.records_a_second for trial in within)
    good = (trial for trial in within if trial.records_a_second >= AS_GOOD * best)
    return min(good, key=lambda trial: (RUNGS.index(trial.rung), trial.threads, trial.batch_rows))
