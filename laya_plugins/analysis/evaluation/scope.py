"""What a bundle does with requests that belong to none of its classes."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from laya_plugins.errors import UsageError
from laya_plugins.io.chunks import decide_batches, rows_for
from laya_plugins.io.options import ReadOptions
from shared_core.toolkit.batches import INVALID
from shared_core.toolkit.pipelines import Pipeline

OUT_OF_SCOPE = "out_of_scope"
"""The class that `train` gives to such requests, if it has examples of them."""


def out_of_scope_report(
    pipeline: Pipeline, path: Path, options: ReadOptions, gate: dict[str, Any] | None
) -> dict[str, Any]:
    """Decide the records in `path`. `gate` is the one suggested for the records that have labels.

    A record is *routed* if its action is a class, and no gate chose that action.
    """
    classes = np.array(pipeline.manifest.model.classes)
    threshold = float(gate["when"].split()[2]) if gate else 0.0
    routed: Counter[str] = Counter()
    records = unsure = skipped = 0
    for batch in decide_batches(pipeline, rows_for(pipeline, path, options)):
        is_valid = batch.outcome["state"] != INVALID
        outcome, best = batch.outcome[is_valid], classes[batch.scores[is_valid].argmax(axis=1)]
        records, skipped = records + len(outcome), skipped + len(batch) - len(outcome)
        actions = outcome["action"][~outcome["gated"]].tolist()
        routed.update(pipeline.reporter.actions[action] or "" for action in actions)
        unsure += int(((outcome["confidence"] < threshold) | (best == OUT_OF_SCOPE)).sum())
    if not records:
        raise UsageError(f"{path} has no valid record; `laya-plugins decide` says what is wrong")
    del routed[OUT_OF_SCOPE]
    by_class = [(name, n) for name, n in routed.most_common() if name in classes]
    return {
        "records": records,
        "skipped": skipped,
        "set_aside": 1 - sum(count for _, count in by_class) / records,
        "set_aside_by_suggested_gate": unsure / records if gate else None,
        "routed": [{"action": name, "records": count} for name, count in by_class],
    }
