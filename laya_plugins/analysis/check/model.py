"""Checking a bundle on records: that it decides them, its rungs agree, and it is fast enough."""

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
    """Run the checks. `pipeline` must have no cache, and `are_real` is false for synthetic data."""
    run_stages(pipeline, batch := pipeline.parser.many(records))
    state = batch.outcome["state"]
    failed = np.flatnonzero(np.isin(state, (INVALID, CONFLICT, UNAVAILABLE))).tolist()
    of_total = f"of {len(records):,} {'records' if are_real else 'made-up records'}"
    if failed:
        first = at_row(pipeline.reporter.error(batch, failed[0]), failed[0])
        detail = f"{len(failed):,} {of_total} get no answer; the first: {first}"
        yield Finding("error" if are_real else "warning", "records", detail)
    elif unscored := int(np.isnan(batch.scores[:, 0])[state != RULE].sum()):
        yield Finding("warning", "records", f"the model fails on {unscored:,} {of_total}")
    else:
        yield Finding("ok", "records", f"all {of_total} are decided")

    batch = pipeline.parser.many(records[: 4 * COMPARED_ROWS])  # scored without the rules
    pipeline.score_without_rules(batch)
    rows = np.flatnonzero(batch.outcome["state"] == MODEL)[:COMPARED_ROWS]
    if len(rows) and (rungs := pipeline.ladder.breaker.rungs):
        unbatched_scores = {rung.name: _score(rung, batch, rows[:, None]) for rung in rungs}
        yield _check_rungs_agree(unbatched_scores)
        yield _check_batch_independence(rungs, batch, rows, unbatched_scores)
    yield _check_latency(pipeline, records, budget_ms)


def _score(rung: Rung, batch: Batch, row_groups: Any) -> Scores:
    """Score each group of rows in a separate call to the rung. A failed call gives NaN scores."""

    def score_rows(rows: Rows) -> Scores:
        try:
            return rung.score(batch, rows)
        except Exception:
            return np.full((len(rows), batch.scores.shape[1]), np.nan, np.float32)

    return np.concatenate(list(map(score_rows, row_groups)))


def _max_difference(first: Scores, second: Scores) -> float:
    """Return the largest difference between the scores. For scores above 1 it is relative."""
    gaps = np.abs(first - second) / np.maximum(np.abs(first), 1)
    return float(np.nan_to_num(gaps, nan=np.inf).max())


def _check_rungs_agree(unbatched_scores: dict[str, Scores]) -> Finding:
    """Check that every rung gives the same scores as the first."""
    (name, scores), *lower_rungs = unbatched_scores.items()
    gap, worst_rung = max(
        ((_max_difference(scores, rung_scores), n) for n, rung_scores in lower_rungs),
        default=(0.0, ""),
    )
    if gap > TOLERANCE:
        return Finding("error", "rungs", f"{name} and {worst_rung} differ by {gap:.2g}")
    return Finding(
        "ok",
        "rungs",
        f"{', '.join(unbatched_scores)}: the largest difference in scores is {gap:.1g}",
    )


def _check_batch_independence(
    rungs: Any, batch: Batch, rows: Rows, unbatched_scores: dict[str, Scores]
) -> Finding:
    """Check that scores do not depend on the batch, using one reversed batch and then pairs."""
    for rung in rungs:
        together = _score(rung, batch, [np.ascontiguousarray(rows[::-1])])[::-1]
        pairs = _score(rung, batch, np.array_split(rows, (len(rows) + 1) // 2))
        if (
            gap := max(
                _max_difference(unbatched_scores[rung.name], batched)
                for batched in (together, pairs)
            )
        ) > TOLERANCE:
            detail = (
                f"on {rung.name}, other records in the batch change a score by {gap:.2g}; "
                "set batch_rows = 1"
            )
            return Finding("error", "batch-mates", detail)
    return Finding(
        "ok",
        "batch-mates",
        f"other records in a batch do not affect the scores of {len(rows)} records",
    )


def _check_latency(pipeline: Pipeline, records: list[Any], budget_ms: float) -> Finding:
    times, end = [], time.perf_counter() + TIMED_SECONDS
    for record in itertools.islice(itertools.cycle(records), TIMED_RECORDS):
        start = time.perf_counter()
        run_stages(pipeline, pipeline.parser.many([record]))
        times.append(1e3 * (time.perf_counter() - start))
        if start > end:
            break
    p50, p99 = np.quantile(times, (0.5, 0.99))
    detail = f"one record: p50 {p50:.3g} ms, p99 {p99:.3g} ms; budget_ms is {budget_ms:g}"
    # A busy CI machine can raise the p99 but hardly the median, so only the median is an error.
    level: Any = "error" if p50 > budget_ms else "warning" if p99 > budget_ms else "ok"
    return Finding(level, "latency", detail)
