"""Trying a bundle on records: do they fit, do its rungs agree, and is it quick enough."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from laya_plugins.analysis.check import Finding
from shared_core.api.errors import at_row
from shared_core.toolkit.batches import (
    CONFLICT,
    INVALID,
    MODEL,
    RULE,
    UNAVAILABLE,
    Batch,
    Rows,
    Scores,
)
from shared_core.toolkit.models import Rung
from shared_core.toolkit.pipelines import Pipeline, run_stages

TOLERANCE = 1e-5
COMPARED_ROWS = 128
TIMED_RECORDS = 500
TIMED_SECONDS = 5


def findings(
    pipeline: Pipeline, records: list[Any], are_real: bool, budget_ms: float
) -> Iterator[Finding]:
    """`pipeline` has no cache."""
    run_stages(pipeline, batch := pipeline.parser.many(records))
    state = batch.outcome["state"]
    failed = np.flatnonzero(np.isin(state, (INVALID, CONFLICT, UNAVAILABLE))).tolist()
    share = f"of {len(records):,} {'records' if are_real else 'made-up records'}"
    if failed:
        first = at_row(pipeline.reporter.error(batch, failed[0]), failed[0])
        detail = f"{len(failed):,} {share} get no answer; the first: {first}"
        yield Finding("error" if are_real else "warning", "records", detail)
    elif unscored := int(np.isnan(batch.scores[:, 0])[state != RULE].sum()):
        yield Finding("warning", "records", f"the model fails on {unscored:,} {share}")
    else:
        yield Finding("ok", "records", f"all {share} are decided")

    batch = pipeline.parser.many(records[: 4 * COMPARED_ROWS])  # whatever the rules make of them
    pipeline.ladder.score(batch, np.flatnonzero(batch.outcome["state"] != INVALID))
    rows = np.flatnonzero(batch.outcome["state"] == MODEL)[:COMPARED_ROWS]
    if len(rows) and (rungs := pipeline.ladder.breaker.rungs):
        alone = {rung.name: _score(rung, batch, rows[:, None]) for rung in rungs}
        yield _agreement(alone)
        yield _independence(rungs, batch, rows, alone)
    yield _latency(pipeline, records, budget_ms)


def _score(rung: Rung, batch: Batch, parts: Any) -> Scores:
    """NaN where it fails."""

    def one(rows: Rows) -> Scores:
        try:
            return rung.score(batch, rows)
        except Exception:
            return np.full((len(rows), batch.scores.shape[1]), np.nan, np.float32)

    return np.concatenate(list(map(one, parts)))


def _gap(first: Scores, second: Scores) -> float:
    """Relative, for scores above 1."""
    gaps = np.abs(first - second) / np.maximum(np.abs(first), 1)
    return float(np.nan_to_num(gaps, nan=np.inf).max())


def _agreement(alone: dict[str, Scores]) -> Finding:
    (name, scores), *others = alone.items()
    gap, other = max(((_gap(scores, own), n) for n, own in others), default=(0.0, ""))
    if gap > TOLERANCE:
        return Finding("error", "rungs", f"{name} and {other} differ by {gap:.2g}")
    return Finding("ok", "rungs", f"{', '.join(alone)}: the same to {gap:.1g}")


def _independence(rungs: Any, batch: Batch, rows: Rows, alone: dict[str, Scores]) -> Finding:
    """Together, in the other order, and in pairs."""
    for rung in rungs:
        together = _score(rung, batch, [np.ascontiguousarray(rows[::-1])])[::-1]
        pairs = _score(rung, batch, np.array_split(rows, (len(rows) + 1) // 2))
        if (gap := max(_gap(alone[rung.name], own) for own in (together, pairs))) > TOLERANCE:
            detail = f"on {rung.name}, other records move a score by {gap:.2g}; set batch_rows = 1"
            return Finding("error", "batch-mates", detail)
    return Finding("ok", "batch-mates", f"no effect, on {len(rows)} records")


def _latency(pipeline: Pipeline, records: list[Any], budget_ms: float) -> Finding:
    times, end = [], time.perf_counter() + TIMED_SECONDS
    for record in itertools.islice(itertools.cycle(records), TIMED_RECORDS):
        start = time.perf_counter()
        run_stages(pipeline, pipeline.parser.many([record]))
        times.append(1e3 * (time.perf_counter() - start))
        if start > end:
            break
    p50, p99 = np.quantile(times, (0.5, 0.99))
    detail = f"one record: p50 {p50:.3g} ms, p99 {p99:.3g} ms; the budget is {budget_ms:g}"
    # A busy CI machine can stretch the tail, but hardly the median.
    level: Any = "error" if p50 > budget_ms else "warning" if p99 > budget_ms else "ok"
    return Finding(level, "latency", detail)
