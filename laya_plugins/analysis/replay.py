"""Replaying a log of traffic through each kind of cache, beside no cache at all."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from shared_core.toolkit.batches import EXACT, INVALID, SIMILAR, BatchDecisions
from shared_core.toolkit.bundles import CacheSection
from shared_core.toolkit.pipelines import Pipeline, run_stages

BUDGETS = (0.001, 0.005, 0.02)
WORTH_HAVING = 0.05
"""A setting is recommended over a simpler one only if it saves this much more of the time."""
STRETCHES = 40

Flags = NDArray[np.bool_]


@dataclass
class Run:
    """One setting's answers to the valid records."""

    name: str
    section: CacheSection
    seconds: float = 0.0
    hits: list[bool] = field(default_factory=list)
    answers: list[tuple[str | None, tuple[str, ...] | None]] = field(default_factory=list)


def settings(own: CacheSection, budgets: Sequence[float], seed: int) -> list[Run]:
    """No cache comes first. Entries never expire, since a log is replayed faster than it came."""
    base = replace(own, mode="similar", bypass="never", ttl_seconds=None, seed=seed)
    if not budgets:
        budgets = [*BUDGETS, *([] if own.max_disagreement == "off" else [own.max_disagreement])]
    return [
        Run("off", replace(base, mode="off")),
        Run("exact", replace(base, mode="exact")),
        Run("fixed thresholds", replace(base, max_disagreement="off")),
        *(
            Run(f"budget {100 * budget:g}%", replace(base, max_disagreement=budget))
            for budget in sorted(set(budgets))
        ),
    ]


def play(pipeline: Pipeline, runs: Sequence[Run], batches: Iterable[list[Any]]) -> Flags:
    """Decide each batch with each setting in turn. Returns which records' inputs are repeated."""
    turns = [(run, pipeline.with_cache(run.section)) for run in runs]
    inputs: list[int] = []
    for records in batches:
        turns.append(turns.pop(0))  # the first to see a batch pays for reading it from memory
        for run, own in turns:
            start = time.perf_counter()
            run_stages(own, batch := own.parser.many(records))
            run.seconds += time.perf_counter() - start
            state = batch.outcome["state"]
            valid = np.flatnonzero(state != INVALID)
            report = BatchDecisions(
                own.reporter, batch, "", slice(0, len(batch)), range(len(batch))
            )
            run.hits += ((state == EXACT) | (state == SIMILAR))[valid].tolist()
            run.answers += [(d.action, d.labels) for d in map(report.__getitem__, valid.tolist())]
        inputs += [hash(row.tobytes()) for row in batch.values[valid][:, pipeline.cache_spec.slots]]
    _, which, counts = np.unique(np.array(inputs, np.int64), False, True, True)
    return counts[which] > 1


def summary(runs: Sequence[Run], repeated: Flags, own: CacheSection) -> dict[str, Any]:
    off, *others = runs
    actions = np.array([action or "(none)" for action, _ in off.answers])
    names, counts = np.unique(actions, return_counts=True)
    kinds = {"frequent": repeated, "long tail": ~repeated}
    classes = {str(name): actions == name for name in names[np.argsort(-counts, kind="stable")]}
    overall, by_traffic, by_action, over_time = [], [], [], {}
    for run in others:
        hits = np.array(run.hits)
        wrong = np.array([a != b for a, b in zip(run.answers, off.answers, strict=True)])

        def shares(rows: Any, hits: Flags = hits, wrong: Flags = wrong) -> dict[str, float]:
            return {"hit_rate": float(hits[rows].mean()), "disagreement": float(wrong[rows].mean())}

        losses = {name: shares(rows) for name, rows in classes.items()}
        overall.append(
            {"setting": run.name}
            | shares(slice(None))
            | {
                "worst_action_loss": max(own["disagreement"] for own in losses.values()),
                "time_saved": 1 - run.seconds / off.seconds,
            }
        )
        by_traffic += [
            {"setting": run.name, "traffic": name, "records": int(rows.sum())} | shares(rows)
            for name, rows in kinds.items()
            if rows.any()
        ]
        by_action += [
            {"setting": run.name, "action": name, "records": int(rows.sum())} | losses[name]
            for name, rows in classes.items()
        ]
        stretches = np.array_split(np.arange(len(hits)), min(STRETCHES, len(hits)))
        over_time[run.name] = [{"records": int(rows[-1]) + 1} | shares(rows) for rows in stretches]
    return {
        "records": len(actions),
        "recommendation": _recommend(others, overall, own),
        "settings": overall,
        "by_traffic": by_traffic,
        "by_action": by_action,
        "over_time": over_time,
    }


def _recommend(runs: Sequence[Run], results: Sequence[dict[str, Any]], own: CacheSection) -> str:
    """The smallest budget that is worth having. How much is bearable is not ours to say."""
    exact, _, *guarded = zip(runs, results, strict=True)
    saved = exact[1]["time_saved"]
    for run, result in guarded:
        budget = float(run.section.max_disagreement)
        is_kept = result["disagreement"] <= budget
        if is_kept and result["time_saved"] >= max(saved, 0) + WORTH_HAVING:
            loss = result["worst_action_loss"]
            advice = (
                f'Set mode = "similar" and max_disagreement = {budget:g}: it saves '
                f"{result['time_saved']:.0%} of the time, and changes "
                f"{result['disagreement']:.3%} of the answers."
            )
            if loss > own.max_action_loss:
                advice += f" One action loses {loss:.0%} of its records: see if that is bearable."
            return advice
    if saved >= WORTH_HAVING:
        return f'Set mode = "exact": it saves {saved:.0%} of the time, and similar hits add little.'
    return (
        'No cache saves much time on this traffic. Set mode = "off", or keep "exact", which steps '
        "aside while it loses."
    )
