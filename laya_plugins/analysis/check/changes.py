"""Which decisions a new bundle changes, and what changed them."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from laya_plugins.io.chunks import records_of
from laya_plugins.io.options import Row
from shared_core.api.decision import Decision
from shared_core.toolkit.batches import INVALID, MODEL, Batch, BatchDecisions, KnownScores
from shared_core.toolkit.pipelines import Pipeline, differ, run_stages

LINES_SHOWN = 5


def changes(old: Pipeline, new: Pipeline, chunks: Iterable[list[Row]]) -> dict[str, Any]:
    """Each record is also decided by the new rules and gates on the old model's scores."""
    counts: Counter[tuple[str, str, str]] = Counter()
    lines: dict[tuple[str, str, str], list[int]] = {}
    total = 0
    for chunk in chunks:
        records = records_of(chunk)
        (before, was_valid), (after, is_valid) = (_decide(own, records) for own in (old, new))
        between = _with_old_scores(old, new, records) or before
        for at, row in enumerate(chunk):
            if not _differ(before[at], after[at]):
                continue
            by_rules, by_model = _differ(before[at], between[at]), _differ(between[at], after[at])
            cause = "both" if by_rules and by_model else "rules" if by_rules else "model"
            cause = cause if was_valid[at] == is_valid[at] else "schema"
            key = _name(before[at]), _name(after[at]), cause
            counts[key] += 1
            if len(own := lines.setdefault(key, [])) < LINES_SHOWN:
                own.append(row.line)
        total += len(chunk)
    return {
        "records": total,
        "changed": counts.total(),
        "changed_share": counts.total() / max(total, 1),
        "changes": [
            dict(zip(("from", "to", "cause"), key, strict=True))
            | {"records": count, "first_lines": lines[key]}
            for key, count in counts.most_common()
        ],
    }


def _name(decision: Decision) -> str:
    if decision.error:
        return decision.error.split()[0]
    names = dict.fromkeys(filter(None, [decision.action, *(decision.labels or ())]))
    return " + ".join(names) or ("a score" if decision.scores else "none")


def _differ(old: Decision, new: Decision) -> bool:
    return _name(old) != _name(new) or differ(old, new)


def _answers(pipeline: Pipeline, batch: Batch) -> list[Decision]:
    return list(
        BatchDecisions(pipeline.reporter, batch, "", slice(0, len(batch)), range(len(batch)))
    )


def _decide(pipeline: Pipeline, records: list[Any]) -> tuple[list[Decision], list[bool]]:
    run_stages(pipeline, batch := pipeline.parser.many(records))
    return _answers(pipeline, batch), (batch.outcome["state"] != INVALID).tolist()


def _with_old_scores(old: Pipeline, new: Pipeline, records: list[Any]) -> list[Decision] | None:
    """`None` if the two models' outputs are not the same things."""
    ours, theirs = old.manifest.model, new.manifest.model
    if (ours.kind, set(ours.classes)) != (theirs.kind, set(theirs.classes)):
        return None
    scored, batch = old.parser.many(records), new.parser.many(records)
    old.ladder.score(scored, np.flatnonzero(scored.outcome["state"] != INVALID))
    scores = scored.scores[:, list(map(ours.classes.index, theirs.classes))]
    # The windows see these records a second time, as retries, and so give the same totals.
    run_stages(new.replace(cache=KnownScores(scores, scored.outcome["state"] == MODEL)), batch)
    return _answers(new, batch)
