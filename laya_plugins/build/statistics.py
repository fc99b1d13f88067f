"""Writing `stats.json`, which summarises records for the similarity cache and drift detection.

The file contains no individual record.
"""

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

EFFECT_SAMPLE_ROWS = 200
QUANTILE_LEVELS = np.linspace(0.01, 0.99, 99)
"""There is no minimum or maximum, which would each reveal one record's value."""


def write(folder: Path, pipeline: Pipeline, records: Any, with_rules: bool) -> int:
    """Write `stats.json` in `folder`, and return the number of records that it summarises.

    Records that get no answer are left out. If that is all of them, no file is written.
    """
    run_stages(pipeline, decided := pipeline.parser.many(records))
    batch = decided.copy(np.flatnonzero(decided.outcome["state"] <= FALLBACK))
    if not len(batch):
        return 0
    random = np.random.default_rng(0)
    sample = batch.copy(np.sort(random.permutation(len(batch))[:EFFECT_SAMPLE_ROWS]))
    baseline_scores, features = _scores(pipeline, sample), {}
    for field in pipeline.all_fields:
        effect = 0.0
        if field.in_model:
            change = np.abs(_scores(pipeline, _shuffled(sample, field, random)) - baseline_scores)
            effect = float(np.nan_to_num(change).max(axis=1).mean())
        if field.in_model or field.listed or field.type in ("number", "bool"):
            features[field.name] = FeatureStatistics(effect, **_describe(batch, field))
    counts = Counter(pipeline.reporter.actions[code] for code in batch.outcome["action"].tolist())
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
    """Return a copy of `batch` with one field's values shuffled among the rows."""
    order, shuffled, index = random.permutation(len(batch)), copy.copy(batch), field.index
    shuffled.values = batch.values.copy()
    shuffled.values[:, field.slots] = batch.values[order, field.slots]
    if field.is_window:
        return shuffled
    pairs = zip(batch.cells, order.tolist(), strict=False)
    shuffled.cells = [
        (*cells[:index], batch.cells[row][index], *cells[index + 1 :]) for cells, row in pairs
    ]
    return shuffled


def _scores(pipeline: Pipeline, parsed: Batch) -> NDArray[np.float32]:
    """Return the model's scores for every row, ignoring the rules. Unscored rows are NaN."""
    batch = pipeline.parser.fresh_copy(parsed)
    pipeline.score_without_rules(batch, np.arange(len(batch)))
    batch.scores[batch.outcome["state"] == PENDING] = np.nan
    return batch.scores


def _describe(batch: Batch, field: Field) -> dict[str, Any]:
    if field.type == "text":
        return {"length_quantiles": _quantiles(list(map(len, field.strings_in(batch))))}
    numbers = batch.values[:, field.slots]
    present = numbers[~np.isnan(numbers).any(axis=1)]
    summary: dict[str, Any] = {"missing": 1 - len(present) / len(numbers)}
    if not len(present):
        return summary
    if field.type == "vector":
        return summary | {
            "mean": present.mean(axis=0).tolist(),
            "std": present.std(axis=0).tolist(),
        }
    if field.type in ("number", "time"):
        return summary | {"quantiles": _quantiles(present)}
    names = ["false", "true"] if field.type == "bool" else list(map(str, field.listed))
    counts = np.bincount(present[present >= 0].astype(int), minlength=len(names))
    return summary | {"shares": dict(zip(names, (counts / len(present)).tolist(), strict=False))}


def _quantiles(numbers: Any) -> Any:
    return np.quantile(numbers, QUANTILE_LEVELS).tolist()
