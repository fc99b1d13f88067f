"""Replaying a traffic log with several cache settings, and comparing each with no cache."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from shared_core.toolkit.batches import EXACT, INVALID, LEARNED, BatchDecisions
from shared_core.toolkit.bundles import CacheSection
from shared_core.toolkit.pipelines import Pipeline, run_stages

BUDGETS = (0.001, 0.005, 0.02)
MIN_EXTRA_SAVING = 0.05
"""A setting is recommended over a simpler one only if it saves this extra share of the time."""
TIME_INTERVALS = 40

BoolArray = NDArray[np.bool_]


@dataclass
class CacheRun:
    """One cache setting, with its time, hits and answers on the valid records."""

    name: str
    section: CacheSection
    seconds: float = 0.0
    hits: list[bool] = field(default_factory=list)
    answers: list[tuple[str | None, tuple[str, ...] | None]] = field(default_factory=list)


def plan_runs(
    section: CacheSection, budgets: Sequence[float], seed: int, reads_text: bool = False
) -> list[CacheRun]:
    """Return an empty run for each setting to compare, starting with the cache off.

    Entries never expire, because a log is replayed faster than its traffic arrived. On tables
    a student does no better than similar hits, so it is tried only if the bundle has one.
    """
    base = replace(section, mode="similar", bypass="never", ttl_seconds=None, seed=seed)
    if not budgets:
        budgets = [
            *BUDGETS,
            *([] if section.max_disagreement == "off" else [section.max_disagreement]),
        ]
    budgets = sorted(set(budgets))
    learned = replace(base, encoder=None, tokenizer=None, min_observations=None, max_disagreement=0)
    return [
        CacheRun("off", replace(base, mode="off")),
        CacheRun("exact", replace(base, mode="exact")),
        CacheRun("fixed thresholds", replace(base, max_disagreement="off")),
        *(
            CacheRun(f"budget {100 * budget:g}%", replace(base, max_disagreement=budget))
            for budget in budgets
        ),
        *(
            CacheRun(
                f"learned {100 * budget:g}%",
                replace(learned, mode="learned", max_disagreement=budget),
            )
            for budget in (budgets if reads_text or section.mode == "learned" else ())
        ),
    ]


def play(pipeline: Pipeline, runs: Sequence[CacheRun], batches: Iterable[list[Any]]) -> BoolArray:
    """Decide each batch with each cache setting, and store the results in `runs`.

    Returns, for each valid record, whether its model input occurs more than once in the log.
    """
    rotation = [(run, pipeline.with_cache(run.section)) for run in runs]
    input_hashes: list[int] = []
    for records in batches:
        # Rotate the order, because the first run to see a batch pays for the CPU cache misses.
        rotation.append(rotation.pop(0))
        for run, cached_pipeline in rotation:
            start = time.perf_counter()
            run_stages(cached_pipeline, batch := cached_pipeline.parser.many(records))
            run.seconds += time.perf_counter() - start
            state = batch.outcome["state"]
            valid = np.flatnonzero(state != INVALID)
            report = BatchDecisions(cached_pipeline.reporter, batch, "", 0, range(len(batch)))
            run.hits += ((state >= EXACT) & (state <= LEARNED))[valid].tolist()
            run.answers += [(d.action, d.labels) for d in map(report.__getitem__, valid.tolist())]
        input_hashes += [
            hash(row.tobytes()) for row in batch.values[valid][:, pipeline.cache_spec.slots]
        ]
    _, inverse, counts = np.unique(np.array(input_hashes, np.int64), False, True, True)
    return counts[inverse] > 1


def summary(runs: Sequence[CacheRun], repeated: BoolArray, section: CacheSection) -> dict[str, Any]:
    """Compare each run with the first, which has no cache, and return the report of `replay`."""
    uncached, *cached_runs = runs
    actions = np.array([action or "(none)" for action, _ in uncached.answers])
    names, counts = np.unique(actions, return_counts=True)
    rows_by_traffic = {"frequent": repeated, "long tail": ~repeated}
    rows_by_action = {
        str(name): actions == name for name in names[np.argsort(-counts, kind="stable")]
    }
    overall, by_traffic, by_action, over_time = [], [], [], {}
    for run in cached_runs:
        hits = np.array(run.hits)
        changed = np.array([a != b for a, b in zip(run.answers, uncached.answers, strict=True)])

        def shares(
            rows: Any, hits: BoolArray = hits, changed: BoolArray = changed
        ) -> dict[str, float]:
            return {
                "hit_rate": float(hits[rows].mean()),
                "disagreement": float(changed[rows].mean()),
            }

        losses = {name: shares(rows) for name, rows in rows_by_action.items()}
        overall.append(
            {"setting": run.name}
            | shares(slice(None))
            | {
                "worst_action_loss": max(loss["disagreement"] for loss in losses.values()),
                "time_saved": 1 - run.seconds / uncached.seconds,
            }
        )
        by_traffic += [
            {"setting": run.name, "traffic": name, "records": int(rows.sum())} | shares(rows)
            for name, rows in rows_by_traffic.items()
            if rows.any()
        ]
        by_action += [
            {"setting": run.name, "action": name, "records": int(rows.sum())} | losses[name]
            for name, rows in rows_by_action.items()
        ]
        intervals = np.array_split(np.arange(len(hits)), min(TIME_INTERVALS, len(hits)))
        over_time[run.name] = [{"records": int(rows[-1]) + 1} | shares(rows) for rows in intervals]
    return {
        "records": len(actions),
        "recommendation": _recommend(cached_runs, overall, section),
        "settings": overall,
        "by_traffic": by_traffic,
        "by_action": by_action,
        "over_time": over_time,
    }


def _recommend(
    runs: Sequence[CacheRun], results: Sequence[dict[str, Any]], section: CacheSection
) -> str:
    """Recommend the smallest budget that saves enough time, and the mode that saves most at it.

    Only the user can accept more risk.
    """
    exact, _, *guarded = zip(runs, results, strict=True)
    saved = exact[1]["time_saved"]
    guarded.sort(key=lambda pair: (pair[0].section.max_disagreement, -pair[1]["time_saved"]))
    for run, result in guarded:
        budget = float(run.section.max_disagreement)
        is_within_budget = result["disagreement"] <= budget
        if is_within_budget and result["time_saved"] >= max(saved, 0) + MIN_EXTRA_SAVING:
            loss = result["worst_action_loss"]
            advice = (
                f'Set mode = "{run.section.mode}" and max_disagreement = {budget:g}: it saves '
                f"{result['time_saved']:.0%} of the time, and changes "
                f"{result['disagreement']:.3%} of the answers."
            )
            if loss > section.max_action_loss:
                advice += (
                    f" One action loses {loss:.0%} of its records: check that this is acceptable."
                )
            return advice
    if saved >= MIN_EXTRA_SAVING:
        return f'Set mode = "exact": it saves {saved:.0%} of the time, and other modes add little.'
    return (
        'No cache saves much time on this traffic. Set mode = "off", or keep "exact", which is '
        "bypassed automatically while it costs more time than it saves."
    )
