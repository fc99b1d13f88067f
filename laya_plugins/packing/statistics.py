"""A summary of the sample, for similarity and for drift checks. It holds no row."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from laya_plugins.packing.columns import Column
from laya_plugins.packing.source import Frame
from shared_core.bundle.statistics import FILE, FORMAT
from shared_core.decision import Decisions
from shared_core.runtime import Runtime

EFFECT_ROWS = 200
LEVELS = np.linspace(0.01, 0.99, 99)  # not the extremes, which are each one record's own value


def write(
    folder: Path, runtime: Runtime, frame: Frame, columns: Sequence[Column], decisions: Decisions
) -> None:
    random = np.random.default_rng(0)
    chosen = np.sort(random.permutation(len(frame))[:EFFECT_ROWS])
    some, before = frame.iloc[chosen], decisions.probabilities[chosen]
    features = {}
    for column in (column for column in columns if column.in_model):
        shuffled = some.assign(
            **{column.name: some[column.name].to_numpy()[random.permutation(len(some))]}
        )
        change = np.abs(runtime.decide_many(shuffled, errors="keep").probabilities - before)
        features[column.name] = _describe(column, frame) | {
            "effect": float(np.nan_to_num(change).max(axis=1).mean())
        }
    actions = {
        action: count / len(frame) for action, count in Counter(decisions.actions).items() if action
    }
    summary = {"format": FORMAT, "rows": len(frame), "actions": actions, "features": features}
    (folder / FILE).write_text(json.dumps(summary, ensure_ascii=False), encoding="utf-8")


def _describe(column: Column, frame: Frame) -> dict[str, Any]:
    if column.type == "text":
        return {"length_quantiles": _quantiles(frame[column.name].fillna("").map(len).to_numpy())}
    numbers = column.numbers(frame)
    known = numbers[~np.isnan(numbers).any(axis=1)]
    summary: dict[str, Any] = {"missing": 1 - len(known) / len(numbers)}
    if not len(known):
        return summary
    if column.type == "vector":
        return summary | {"mean": known.mean(axis=0).tolist(), "std": known.std(axis=0).tolist()}
    if column.type == "number":
        return summary | {"quantiles": _quantiles(known)}
    names = list(map(str, column.listed)) if column.type == "category" else ["false", "true"]
    counts = np.bincount(known[known >= 0].astype(int), minlength=len(names))
    return summary | {"shares": dict(zip(names, (counts / len(known)).tolist(), strict=True))}


def _quantiles(numbers: NDArray[Any]) -> Any:
    return np.quantile(numbers, LEVELS).tolist()
