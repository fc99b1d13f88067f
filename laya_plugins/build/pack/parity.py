"""Comparing a finished bundle, from raw records, with the model that it was made from."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from laya_plugins.build.pack.source import Frame, Predictions
from laya_plugins.errors import UsageError
from shared_core.api.errors import show
from shared_core.toolkit.batches import MODEL
from shared_core.toolkit.bundles import ModelSection
from shared_core.toolkit.pipelines import Pipeline, run_stages

ROWS_SHOWN = 5
TOLERANCE = 1e-3
TIE = 1e-6
"""Probabilities this close are equal but for rounding, and either class may win."""


class Difference(UsageError):
    """A bundle does not answer as its model does."""


def as_served(answers: Predictions, model: ModelSection) -> Predictions:
    """What a bundle should make of the original's `[rows, outputs]`."""
    if (raw := answers.scores) is None:
        return answers
    if answers.picks is not None and answers.picks.ndim != {"classes": 1, "labels": 2}.get(
        model.kind
    ):
        answers = Predictions(raw)  # the user has said that its outputs are of another kind
    if model.scores == "logits":
        alone = model.kind == "labels" or raw.shape[1] == 1
        raw = special.expit(raw) if alone else special.softmax(raw, axis=1)
    is_second = model.kind == "classes" and raw.shape[1] == 1
    return answers._replace(scores=np.hstack([1 - raw, raw]) if is_second else raw)


def tolerance(expected: NDArray[Any], model: ModelSection) -> NDArray[Any]:
    """For each output. A score has no natural unit, so its tolerance follows the sample's."""
    if model.kind != "scores":
        return np.full(expected.shape[1], TOLERANCE)
    scale = np.nanstd(expected, axis=0) + np.nanmean(np.abs(expected), axis=0) / 100
    return TOLERANCE * np.maximum(scale, 1e-30)  # type: ignore[no-any-return]


def contradictions(expected: Predictions, model: ModelSection) -> NDArray[np.bool_]:
    """The rows on which the original's `predict` is not what its own probabilities favour."""
    scores, picks = expected
    if scores is None or picks is None:
        return np.zeros(len(picks if scores is None else scores), bool)  # type: ignore[arg-type]
    if model.kind == "labels":
        return ((picks != (scores > 0.5)) & (np.abs(scores - 0.5) >= TIE)).any(axis=1)  # type: ignore[no-any-return]
    if model.threshold is not None:
        return picks != scores.argmax(axis=1)  # type: ignore[no-any-return]
    return scores.max(axis=1) - scores[np.arange(len(picks)), picks] >= TIE  # type: ignore[no-any-return]


def prove(
    expected: Predictions,
    pipeline: Pipeline,
    frame: Frame,
    allowed: NDArray[Any] | None = None,
    what: str = "records",
    strictly: bool = False,
) -> tuple[NDArray[np.float32], int]:
    """Raise `Difference` unless each record gets the same answer, and scores within `allowed`.

    `pipeline` has no rules, gates or cache. Returns its scores, and how many ties it settles in
    the other way. Where `predict` contradicts the scores, it must be followed only `strictly`.
    """
    model = pipeline.manifest.model
    run_stages(pipeline, batch := pipeline.parser.many(frame))
    got, same = batch.scores, batch.outcome["state"] == MODEL
    if expected.scores is not None:
        allowed = tolerance(expected.scores, model) if allowed is None else allowed
        slack = allowed + 1e-5 * np.abs(expected.scores) * (model.kind == "scores")
        same &= (np.abs(got - expected.scores) <= slack).all(axis=1)
    ties = 0
    if model.kind != "scores":
        actions = pipeline.manifest.all_actions
        classes = [model.classes.index(name) if name in model.classes else -1 for name in actions]
        decided = (
            got >= 0.5 if model.kind == "labels" else np.take(classes, batch.outcome["action"])
        )
        wanted, is_tie = _wanted(expected, model, strictly)
        differs = (decided != wanted).reshape(len(got), -1)
        same &= ~(differs & ~is_tie.reshape(len(got), -1)).any(axis=1)
        ties = int(differs.any(axis=1).sum())
    if not (rows := np.flatnonzero(~same).tolist()):
        return got, ties

    lines = [f"nothing was written: the bundle differs on {len(rows):,} of {len(frame):,} {what}:"]
    for row in rows[:ROWS_SHOWN]:
        cells = list(frame.iloc[row : row + 1].to_dict("records")[0].items())[:12]
        record = ", ".join(f"{name}={show(value)}" for name, value in cells)
        theirs = _describe(model, *expected.rows(row))
        ours = _describe(model, got[row], None if model.kind == "scores" else decided[row])
        ours = batch.problems[row].text if row in batch.problems else ours
        lines.append(f"  row {row}: {record}\n    original: {theirs}\n    bundle:   {ours}")
    raise Difference("\n".join(lines))


def _wanted(expected: Predictions, model: ModelSection, strictly: bool) -> tuple[Any, Any]:
    """Each row's class or labels, and where that hangs on rounding."""
    scores, picks = expected
    if scores is None:
        return picks, np.zeros_like(picks, bool)
    if model.kind == "labels":
        return scores >= 0.5 if picks is None else picks, np.abs(scores - 0.5) < TIE
    if model.threshold is not None:
        wanted = scores[:, 1] >= model.threshold if picks is None else picks
        return wanted, np.abs(scores[:, 1] - model.threshold) < TIE
    best, top = scores.argmax(axis=1), np.sort(scores, axis=1)
    wanted = (
        best
        if picks is None
        else np.where(contradictions(expected, model) & (not strictly), best, picks)
    )
    return wanted, top[:, -1] - top[:, -2] < TIE


def _describe(model: ModelSection, scores: Any, pick: Any) -> str:
    order: Any = [] if scores is None else np.argsort(-scores)[:3]
    text = ", ".join(f"{model.classes[at]} {scores[at]:.7g}" for at in order)
    if pick is None or model.kind != "classes":
        return text
    return f"{model.classes[pick]} ({text})" if text else model.classes[pick]
