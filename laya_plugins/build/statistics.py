"""Writing `stats.json`: a summary of some records, for similarity and drift. It holds no row."""

import copy
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from shared_core.toolkit.batches import FALLBACK, PENDING, Batch
from shared_core.toolkit.bundles import FeatureStatistics, Statistics, statistics
from shared_core.toolkit.pipelines import Pipeline, run_stages
from shared_core.toolkit.records import Field

EFFECT_ROWS = 200
LEVELS = np.linspace(0.01, 0.99, 99)  # not the extremes, which are each one record's own value


def write(folder: Path, pipeline: Pipeline, records: Any, with_rules: bool) -> int:
    """Returns how many of the records were answered, and so are summarised."""
    run_stages(pipeline, decided := pipeline.parser.many(records))
    batch = decided.copy(np.flatnonzero(decided.outcome["state"] <= FALLBACK))
    if not len(batch):
        return 0
    random = np.random.default_rng(0)
    some = batch.copy(np.sort(random.permutation(len(batch))[:EFFECT_ROWS]))
    before, features = _scores(pipeline, some), {}
    for field in pipeline.fields:
        effect = 0.0
        if field.in_model:
            change = np.abs(_scores(pipeline, _shuffled(some, field, random)) - before)
            effect = float(np.nan_to_num(change).max(axis=1).mean())
        if field.in_model or field.listed or field.type in ("number", "bool"):
            features[field.name] = FeatureStatistics(effect, **_describe(batch, field))
    counts = Counter(pipeline.reporter.actions[at] for at in batch.outcome["action"].tolist())
    actions = {action: count / len(batch) for action, count in counts.items() if action}
    draft = folder / f".{statistics.FILE}"
    draft.write_bytes(
        msgspec.json.encode(
            Statistics(statistics.FORMAT, len(batch), actions, features, with_rules)
        )
    )
    draft.replace(folder / statistics.FILE)
    return len(batch)


def _shuffled(batch: Batch, field: Field, random: np.random.Generator) -> Batch:
    order, other, at = random.permutation(len(batch)), copy.copy(batch), field.index
    other.values = batch.values.copy()
    other.values[:, field.slots] = batch.values[order, field.slots]
    pairs = zip(batch.cells, order.tolist(), strict=False)
    other.cells = [(*own[:at], batch.cells[row][at], *own[at + 1 :]) for own, row in pairs]
    return other


def _scores(pipeline: Pipeline, parsed: Batch) -> NDArray[np.float32]:
    """The model's, whatever the rules say."""
    batch = pipeline.parser.again(parsed)
    pipeline.ladder.score(batch, np.arange(len(batch)))
    batch.scores[batch.outcome["state"] == PENDING] = np.nan
    return batch.scores


def _describe(batch: Batch, field: Field) -> dict[str, Any]:
    if field.type == "text":
        return {"length_quantiles": _quantiles(list(map(len, field.strings_in(batch))))}
    numbers = batch.values[:, field.slots]
    known = numbers[~np.isnan(numbers).any(axis=1)]
    summary: dict[str, Any] = {"missing": 1 - len(known) / len(numbers)}
    if not len(known):
        return summary
    if field.type == "vector":
        return summary | {"mean": known.mean(axis=0).tolist(), "std": known.std(axis=0).tolist()}
    if field.type in ("number", "time"):
        return summary | {"quantiles": _quantiles(known)}
    names = ["false", "true"] if field.type == "bool" else list(map(str, field.listed))
    counts = np.bincount(known[known >= 0].astype(int), minlength=len(names))
    return summary | {"shares": dict(zip(names, (counts / len(known)).tolist(), strict=False))}


def _quantiles(numbers: Any) -> Any:
    return np.quantile(numbers, LEVELS).tolist()
