"""All that `pack` checks of a draft: the proof, on the sample and on probes, and the accuracy."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from laya_plugins import offline
from laya_plugins.build.pack import parity, probes, synthetic
from laya_plugins.build.pack.columns import InferredColumn
from laya_plugins.build.pack.sample import DataSample
from laya_plugins.build.pack.source import Frame, Predictions, Source
from shared_core.api.rungs import RUNGS
from shared_core.toolkit.batches import best_classes
from shared_core.toolkit.bundles import Folder, ModelSection, read_manifest
from shared_core.toolkit.pipelines import Pipeline
from shared_core.toolkit.records import fold, scalars

log = logging.getLogger("laya_plugins")

NEAR_CHANCE = 0.1
"""Of the way from guessing to being always right."""


class Verification(NamedTuple):
    records: int
    probes: int
    accuracy: float | None


def ask(source: Source, sample: DataSample, columns: Sequence[InferredColumn]) -> Predictions:
    """The original's answers, with its scores as `[rows, outputs]`."""
    with warnings.catch_warnings(action="ignore"):
        scores, picks = source.answer(sample, columns)
    if scores is not None:
        scores = np.asarray(scores, np.float64).reshape(len(sample.frame), -1)
    return Predictions(scores, picks)


def verify(
    draft: Path,
    source: Source,
    sample: DataSample,
    columns: Sequence[InferredColumn],
    answers: Predictions,
    label: str | None,
) -> tuple[Pipeline, Verification]:
    """Prove the draft against the original, whose `answers` are for the sample; add a self-test."""
    model, frame = read_manifest(Folder(draft)).model, sample.frame

    def original(rows: Frame) -> Predictions:
        return parity.as_served(ask(source, sample.with_rows(rows), columns), model)

    made = synthetic.records(frame, columns, original)
    if made:  # a load warms the model up on these, and the proof is yet to judge their scores
        anything = np.ones((len(made[0]), len(model.classes)))
        synthetic.known_answers(made[0], columns, anything, anything[0] * 1e300, None).write(draft)
    pipelines = _on_each_rung(draft, source)
    expected = parity.as_served(answers, model)
    allowed = None if expected.scores is None else parity.tolerance(expected.scores, model)

    def prove(rows: Frame, answers: Predictions, what: str) -> tuple[Any, int]:
        strictly = not source.has_probabilities
        results = [parity.prove(answers, one, rows, allowed, what, strictly) for one in pipelines]
        return results[0]

    scores, ties = prove(frame, expected, "records")
    compared, tried = expected, 0
    for rows, probed in _probes(source, frame, columns, original):
        prove(rows, probed, "records that were varied to test it")
        tried += len(rows)
        if not parity.contradictions(compared, model).any():
            compared = probed
    if made:
        served, _ = prove(*made, "made-up records")
        known = served if made[1].scores is None else made[1].scores
        margin = parity.tolerance(known, model) if allowed is None else allowed
        margin = margin + np.abs(served - known).max(axis=0)
        synthetic.known_answers(made[0], columns, known, margin, model.threshold).write(draft)
    else:
        log.warning("the bundle has no self-test, since no record could be made up for it")

    if source.has_probabilities:
        _warn_of_contradictions(compared, model, compared is expected)
    if ties:
        log.warning(
            "on %s of %s records two classes tie but for rounding, and the bundle picks the other",
            f"{ties:,}",
            f"{len(frame):,}",
        )
    accuracy = _accuracy(model, scores, frame[label]) if label and model.kind == "classes" else None
    return pipelines[0], Verification(len(frame), tried, accuracy)


def _on_each_rung(draft: Path, source: Source) -> list[Pipeline]:
    """As it will be served, and on the CPU rung too if that is not the first."""
    pipelines = [offline.load(draft, rungs=RUNGS, **source.settings)]
    if "cpu" in [rung.name for rung in pipelines[0].ladder.breaker.rungs[1:]]:
        pipelines.append(offline.load(draft, rungs=["cpu"], **source.settings))
    return pipelines


def _probes(
    source: Source, frame: Frame, columns: Sequence[InferredColumn], original: probes.Ask
) -> Iterator[tuple[Frame, Predictions]]:
    groups = probes.unusual_values(frame, columns, original)
    if source.split_margin is not None:
        groups = chain(groups, probes.across_splits(frame, columns, original, source.split_margin))
    return (group for group in groups if len(group[0]))


def _warn_of_contradictions(answers: Predictions, model: ModelSection, is_sample: bool) -> None:
    if not (rows := parity.contradictions(answers, model)).any():
        return
    outcome = "the bundle follows predict"
    if model.threshold is not None:
        outcome += f", with threshold = {model.threshold:.4g}"
    elif model.kind == "classes":
        outcome = "the bundle follows the probabilities, so its action differs from predict's there"
        outcome += _hidden_threshold(*answers)
    log.warning(
        "the model's predict disagrees with its own probabilities on %s of %s %s; %s",
        f"{rows.sum():,}",
        f"{len(rows):,}",
        "records" if is_sample else "records that were varied to test it",
        outcome,
    )


def _hidden_threshold(scores: Any, picks: Any) -> str:
    low, high = scores[picks == 0, 1].max(initial=0), scores[picks == 1, 1].min(initial=1)
    if scores.shape[1] != 2 or low >= high:
        return ""
    return f". It seems to have a threshold between {low:.4g} and {high:.4g}: set model.threshold"


def _accuracy(model: ModelSection, scores: Any, labels: Any) -> float | None:
    """It shows what no proof can: that the model is given other inputs than in training."""

    def key(name: Any) -> str:
        text = fold(str(name) if isinstance(name, bool | np.bool_ | str) else scalars.to_name(name))
        return {"false": "0", "true": "1"}.get(text, text)

    names = [*enumerate(model.classes), *enumerate(model.trained_as)]
    positions = {key(name): at for at, name in names}
    is_labelled = labels.map(lambda cell: isinstance(cell, str | int | float | np.generic))
    is_labelled = (is_labelled & labels.notna()).to_numpy(bool)
    truth = np.array([positions.get(key(cell), -1) for cell in labels[is_labelled].tolist()], int)
    if not len(truth) or (truth < 0).mean() > 0.5:
        log.warning(
            "the accuracy is unknown, since the values of %r are not the model's classes; "
            "name those with --classes",
            labels.name,
        )
        return None
    is_right = best_classes(model, scores[is_labelled]) == truth
    present = np.unique(truth[truth >= 0])
    balanced = np.mean([is_right[truth == at].mean() for at in present])
    chance = 1 / len(present)
    noise = np.sqrt(chance * (1 - chance) / len(truth))
    if len(present) > 1 and balanced < chance + max(NEAR_CHANCE * (1 - chance), 2 * noise):
        log.warning(
            "the accuracy, %.1f%%, is near chance (%.1f%% averaged over the classes, where "
            "guessing gets %.1f%%); check that the columns, and any encoder, are those of training",
            100 * is_right.mean(),
            100 * balanced,
            100 * chance,
        )
    return float(is_right.mean())
