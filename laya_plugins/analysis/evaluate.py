"""How well a bundle does on labelled records, and what its rules and gates cost and catch."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from laya_plugins.errors import UsageError
from laya_plugins.io.chunks import chunks
from laya_plugins.io.options import Row
from shared_core.api.errors import show, suggest
from shared_core.toolkit.batches import best_classes
from shared_core.toolkit.bundles import ModelSection
from shared_core.toolkit.pipelines import Pipeline, run_stages
from shared_core.toolkit.records import documents, scalars

BINS = 10


@dataclass
class Replay:
    """A labelled file, decided. Each array has a row for each valid record."""

    truths: list[Any]
    lines: list[int]
    scores: NDArray[np.float32]
    """The model's, for the records that a rule forced too."""
    actions: NDArray[Any]
    fired: dict[str, NDArray[np.bool_]]
    skipped: list[str]


def replay(pipeline: Pipeline, rows: Iterator[Row], label: str) -> Replay:
    policy, names = pipeline.policy, np.array(pipeline.reporter.actions, object)
    result, parts = Replay([], [], np.empty((0, 0), np.float32), names, {}, []), []
    for chunk in chunks(rows):
        batch = pipeline.parser.records([row.record for row in chunk])
        run_stages(pipeline, batch)
        kept = []
        truths = [next(documents.reach(row.record, label), None) for row in chunk]
        if pipeline.manifest.model.kind == "labels":  # an empty cell is a record with none
            truths = [[] if truth == "" else truth for truth in truths]
        for at, row in enumerate(chunk):
            if at in batch.problems or scalars.is_missing(truths[at]):
                why = batch.problems[at].text if at in batch.problems else "it has no label"
                result.skipped.append(f"line {row.line}: {row.problem or why}")
            else:
                kept.append(at)
        pipeline.ladder.score(
            batch, np.array([at for at in kept if np.isnan(batch.scores[at, 0])], np.int64)
        )
        result.truths += [truths[at] for at in kept]
        result.lines += [chunk[at].line for at in kept]
        parts.append(
            [a[kept] for a in (batch.scores, batch.outcome["action"], batch.matched, batch.gates)]
        )
    if not result.truths:
        raise UsageError(f"no record can be evaluated: {[*result.skipped, 'the file has none'][0]}")
    result.scores, actions, *bits = map(np.concatenate, zip(*parts, strict=True))
    result.actions = names[actions]
    rules, gates = (np.unpackbits(b.view(np.uint8), axis=1, bitorder="little") > 0 for b in bits)
    result.fired = {f"rule {r.name}": rules[:, at] for at, r in enumerate(policy.rules) if r.name}
    result.fired |= {
        f"gate[{at}] {g.when}": gates[:, at] for at, g in enumerate(pipeline.manifest.gate)
    }
    return result


def for_classes(
    run: Replay,
    model: ModelSection,
    positive: str | None,
    target_error: float | None,
    review_share: float | None,
) -> dict[str, Any]:
    classes, known = model.classes, [*model.classes, *model.trained_as]
    places = [_class(t, line, known) for t, line in zip(run.truths, run.lines, strict=True)]
    truth = np.array(places) % len(classes)
    scores = np.nan_to_num(run.scores)
    names, predicted = np.array(classes, object), best_classes(model, scores)
    confidence = scores[np.arange(len(scores)), predicted]
    right, answered_right = predicted == truth, run.actions == names[truth]
    answered = np.isin(run.actions, names)
    changed = run.actions != names[predicted]
    pairs = Counter(zip(names[truth], run.actions, strict=True))
    return {
        "model_accuracy": float(right.mean()),
        "accuracy": float(answered_right[answered].mean()) if answered.any() else None,
        "set_aside": float(1 - answered.mean()),
        "confusion": [{"label": t, "action": a, "records": n} for (t, a), n in pairs.most_common()],
        **calibration(confidence, right),
        "rules_and_gates": [
            {
                "name": name,
                "matched": int(at.sum()),
                "caught": int((at & changed & ~right).sum()),
                "cost": int((at & changed & right).sum()),
            }
            for name, at in run.fired.items()
        ],
        "suggested_gate": suggest_gate(
            scores, predicted, truth, classes, positive, target_error, review_share
        ),
    }


def calibration(confidence: NDArray[Any], right: NDArray[np.bool_]) -> dict[str, Any]:
    """Accuracy in bins of confidence, and how far apart the two are on average."""
    numbers = np.minimum((confidence * BINS).astype(int), BINS - 1)
    bins = [
        {
            "confidence": float(confidence[at].mean()),
            "accuracy": float(right[at].mean()),
            "records": int(at.sum()),
        }
        for at in (numbers == number for number in np.unique(numbers))
    ]
    gaps = sum(abs(own["confidence"] - own["accuracy"]) * own["records"] for own in bins)
    return {"calibration_error": gaps / len(right), "calibration": bins}


def suggest_gate(
    scores: NDArray[Any],
    predicted: NDArray[Any],
    truth: NDArray[Any],
    classes: Sequence[str],
    positive: str | None,
    target_error: float | None,
    review_share: float | None,
) -> dict[str, Any] | None:
    """The gate `confidence < t` that reviews least for an error rate, or most within a share."""
    confidence = scores[np.arange(len(scores)), predicted]
    order = np.argsort(confidence, kind="stable")
    cuts = np.unique(np.floor(confidence.astype(float) * 1e4) / 1e4)
    reviewed = np.searchsorted(confidence[order], cuts)
    wrong_from = np.cumsum((predicted != truth)[order][::-1])[::-1]
    errors = wrong_from[reviewed] / (len(truth) - reviewed)
    if target_error is not None:
        fitting = np.flatnonzero(errors <= target_error)[:1]
    else:
        fitting = np.flatnonzero(
            reviewed <= (0.05 if review_share is None else review_share) * len(truth)
        )[-1:]
    if not len(fitting):
        return None
    at = fitting[0]
    if positive is not None and positive not in classes:
        raise UsageError(f"--positive: {positive!r} is not a class; {suggest(positive, classes)}")
    counts = np.bincount(truth, minlength=len(classes))
    wanted = (
        classes.index(positive)
        if positive
        else int(np.where(counts > 0, counts, len(truth) + 1).argmin())
    )
    is_positive, sure = truth == wanted, confidence >= cuts[at]
    # A positive is caught if it is rejected or reviewed. The ungated model can only reject more.
    caught = int((is_positive & ((predicted == wanted) | ~sure)).sum())
    lowest = np.sort(scores[is_positive, wanted])[-caught] if caught else np.inf
    return {
        "when": f"confidence < {cuts[at]:g}",
        "review_share": float(reviewed[at] / len(truth)),
        "error_rate": float(errors[at]),
        "positive": classes[wanted],
        "catch_rate": caught / max(1, int(is_positive.sum())),
        "false_rejects": int((~is_positive & (predicted == wanted) & sure).sum()),
        "false_rejects_by_threshold": int((~is_positive & (scores[:, wanted] >= lowest)).sum()),
    }


def for_labels(run: Replay, classes: Sequence[str], thresholds: Sequence[float]) -> dict[str, Any]:
    truth = np.zeros(run.scores.shape, bool)
    for row, (cell, line) in enumerate(zip(run.truths, run.lines, strict=True)):
        truth[row, [_class(name, line, classes) for name in _items(cell)]] = True
    given = run.scores >= np.array(thresholds)
    both = (given & truth).sum(axis=0)
    return {
        "model_accuracy": float((given == truth).all(axis=1).mean()),
        "labels": [
            {
                "label": name,
                "precision": both[at] / max(1, given[:, at].sum()),
                "recall": both[at] / max(1, truth[:, at].sum()),
            }
            for at, name in enumerate(classes)
        ],
        "rules_and_gates": [
            {"name": name, "matched": int(at.sum())} for name, at in run.fired.items()
        ],
    }


def label_size(classes: Sequence[str]) -> int:
    """How many of a model's scores a label gives: a variance has no right answer."""
    return 1 if list(classes) == ["mean", "variance"] else len(classes)


def for_scores(run: Replay, classes: Sequence[str]) -> dict[str, Any]:
    scores = run.scores[:, : label_size(classes)]
    try:
        truth = np.array([_items(cell) for cell in run.truths], float).reshape(scores.shape)
    except (ValueError, TypeError):
        raise UsageError(
            f"each label must be {scores.shape[1]} number(s), as the model gives"
        ) from None
    errors = scores - truth
    return {
        "mean_absolute_error": float(np.nanmean(np.abs(errors))),
        "root_mean_squared_error": float(np.sqrt(np.nanmean(errors**2))),
        "rules_and_gates": [
            {"name": name, "matched": int(at.sum())} for name, at in run.fired.items()
        ],
    }


def _items(cell: Any) -> list[Any]:
    """A list, or in a CSV file its items with `|` or `;` between them."""
    if not isinstance(cell, str):
        return cell if isinstance(cell, list) else [cell]
    try:
        return list(json.loads(cell)) if cell.startswith("[") else re.split(r"[|;]", cell)
    except ValueError:
        return [cell]


def _class(cell: Any, line: int, classes: Sequence[str]) -> int:
    text = str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
    if text in classes:
        return classes.index(text)
    folded = [name.casefold() for name in classes]
    if text.strip().casefold() not in folded:
        raise UsageError(
            f"line {line}: the label {show(cell)} is not a class; {suggest(text, classes)}"
        )
    return folded.index(text.strip().casefold())
