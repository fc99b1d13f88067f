"""The parity test, which compares a bundle's answers on raw records with the original model's."""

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
"""Probabilities this close may differ only by rounding, so either class is accepted."""


class ParityError(UsageError):
    """A bundle's answers differ from those of the original model."""


def as_served(predictions: Predictions, model: ModelSection) -> Predictions:
    """Convert the original's raw `[rows, outputs]` to the scores that the bundle should give."""
    if (raw := predictions.scores) is None:
        return predictions
    if predictions.predicted is not None and predictions.predicted.ndim != {
        "classes": 1,
        "labels": 2,
    }.get(model.kind):
        predictions = Predictions(raw)  # the user overrode the model's kind
    if model.scores == "logits":
        are_independent = model.kind == "labels" or raw.shape[1] == 1
        raw = special.expit(raw) if are_independent else special.softmax(raw, axis=1)
    is_positive_class_only = model.kind == "classes" and raw.shape[1] == 1
    return predictions._replace(scores=np.hstack([1 - raw, raw]) if is_positive_class_only else raw)


def tolerance(expected: NDArray[Any], model: ModelSection) -> NDArray[Any]:
    """Return the largest accepted difference for each output.

    Regression scores have no fixed scale, so their tolerance is relative to the sample's scores.
    """
    if model.kind != "scores":
        return np.full(expected.shape[1], TOLERANCE)
    scale = np.nanstd(expected, axis=0) + np.nanmean(np.abs(expected), axis=0) / 100
    return TOLERANCE * np.maximum(scale, 1e-30)  # type: ignore[no-any-return]


def contradictions(expected: Predictions, model: ModelSection) -> NDArray[np.bool_]:
    """Return a mask of the rows where the original's `predict` and probabilities disagree."""
    scores, predicted = expected
    if scores is None or predicted is None:
        return np.zeros(len(predicted if scores is None else scores), bool)  # type: ignore[arg-type]
    if model.kind == "labels":
        return ((predicted != (scores > 0.5)) & (np.abs(scores - 0.5) >= TIE)).any(axis=1)  # type: ignore[no-any-return]
    if model.threshold is not None:
        return predicted != scores.argmax(axis=1)  # type: ignore[no-any-return]
    return scores.max(axis=1) - scores[np.arange(len(predicted)), predicted] >= TIE  # type: ignore[no-any-return]


def prove(
    expected: Predictions,
    pipeline: Pipeline,
    frame: Frame,
    tolerances: NDArray[Any] | None = None,
    description: str = "records",
    follow_predict: bool = False,
) -> tuple[NDArray[np.float32], int]:
    """Raise `ParityError` unless each record gets the expected answer and scores.

    `pipeline` must have no rules, gates or cache. `tolerances` holds the largest accepted
    difference for each output, and `description` names the records in the error message. Where the
    original's `predict` contradicts its scores, the bundle must follow the scores, unless
    `follow_predict` is set, or the model has a threshold or is multi-label.

    Returns the bundle's scores, and the number of ties that it breaks differently.
    """
    model = pipeline.manifest.model
    run_stages(pipeline, batch := pipeline.parser.many(frame))
    served, matches = batch.scores, batch.outcome["state"] == MODEL
    if expected.scores is not None:
        tolerances = tolerance(expected.scores, model) if tolerances is None else tolerances
        max_error = tolerances + 1e-5 * np.abs(expected.scores) * (model.kind == "scores")
        matches &= (np.abs(served - expected.scores) <= max_error).all(axis=1)
    ties = 0
    if model.kind != "scores":
        actions = pipeline.manifest.all_actions
        classes = [model.classes.index(name) if name in model.classes else -1 for name in actions]
        decided = (
            served >= 0.5 if model.kind == "labels" else np.take(classes, batch.outcome["action"])
        )
        expected_answers, is_tie = _expected_answers(expected, model, follow_predict)
        differs = (decided != expected_answers).reshape(len(served), -1)
        matches &= ~(differs & ~is_tie.reshape(len(served), -1)).any(axis=1)
        ties = int(differs.any(axis=1).sum())
    if not (rows := np.flatnonzero(~matches).tolist()):
        return served, ties

    lines = [
        f"nothing was written: the bundle differs on {len(rows):,} of {len(frame):,} {description}:"
    ]
    for row in rows[:ROWS_SHOWN]:
        cells = list(frame.iloc[row : row + 1].to_dict("records")[0].items())[:12]
        record = ", ".join(f"{name}={show(value)}" for name, value in cells)
        original_text = _format_answer(model, *expected.rows(row))
        bundle_text = _format_answer(
            model, served[row], None if model.kind == "scores" else decided[row]
        )
        bundle_text = batch.problems[row].text if row in batch.problems else bundle_text
        lines.append(
            f"  row {row}: {record}\n    original: {original_text}\n    bundle:   {bundle_text}"
        )
    raise ParityError("\n".join(lines))


def _expected_answers(
    expected: Predictions, model: ModelSection, follow_predict: bool
) -> tuple[Any, Any]:
    """Return each row's expected class or labels, and a mask of where rounding could change it."""
    scores, predicted = expected
    if scores is None:
        return predicted, np.zeros_like(predicted, bool)
    if model.kind == "labels":
        return scores >= 0.5 if predicted is None else predicted, np.abs(scores - 0.5) < TIE
    if model.threshold is not None:
        answers = scores[:, 1] >= model.threshold if predicted is None else predicted
        return answers, np.abs(scores[:, 1] - model.threshold) < TIE
    best, sorted_scores = scores.argmax(axis=1), np.sort(scores, axis=1)
    answers = (
        best
        if predicted is None
        else np.where(contradictions(expected, model) & (not follow_predict), best, predicted)
    )
    return answers, sorted_scores[:, -1] - sorted_scores[:, -2] < TIE


def _format_answer(model: ModelSection, scores: Any, answer: Any) -> str:
    order: Any = [] if scores is None else np.argsort(-scores)[:3]
    text = ", ".join(f"{model.classes[index]} {scores[index]:.7g}" for index in order)
    if answer is None or model.kind != "classes":
        return text
    return f"{model.classes[answer]} ({text})" if text else model.classes[answer]
