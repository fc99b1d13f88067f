"""All that `pack` checks of a draft: the proof, on the sample and on probes, and the accuracy."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from laya_plugins import offline
from laya_plugins.packing import made_up, probes, proof
from laya_plugins.packing.columns import Column
from laya_plugins.packing.sample import Sample
from laya_plugins.packing.source import Answers, Frame, Source
from shared_core.arbiter.arbiter import best_classes
from shared_core.bundle.folder import Folder
from shared_core.bundle.manifest import ModelSection
from shared_core.bundle.reading import read_manifest
from shared_core.parse import scalars
from shared_core.parse.vocabulary import fold
from shared_core.pipeline import Pipeline
from shared_core.settings import RUNGS

log = logging.getLogger("laya_plugins")

NEAR_CHANCE = 0.1
"""Of the way from guessing to being always right."""


class Evidence(NamedTuple):
    records: int
    probes: int
    accuracy: float | None


def ask(source: Source, sample: Sample, columns: Sequence[Column]) -> Answers:
    """The original's answers, with its scores as `[rows, outputs]`."""
    with warnings.catch_warnings(action="ignore"):
        scores, picks = source.answer(sample, columns)
    if scores is not None:
        scores = np.asarray(scores, np.float64).reshape(len(sample.frame), -1)
    return Answers(scores, picks)


def verify(
    draft: Path,
    source: Source,
    sample: Sample,
    columns: Sequence[Column],
    answers: Answers,
    label: str | None,
) -> tuple[Pipeline, Evidence]:
    """Prove the draft against the original, whose `answers` are for the sample; add a self-test."""
    model, frame = read_manifest(Folder(draft)).model, sample.frame

    def original(rows: Frame) -> Answers:
        return proof.as_served(ask(source, sample.with_rows(rows), columns), model)

    made = made_up.records(frame, columns, original)
    if made:  # a load warms the model up on these, and the proof is yet to judge their scores
        anything = np.ones((len(made[0]), len(model.classes)))
        made_up.known_answers(made[0], columns, anything, anything[0] * 1e300, None).write(draft)
    pipelines = _on_each_rung(draft, source)
    expected = proof.as_served(answers, model)
    allowed = None if expected.scores is None else proof.tolerance(expected.scores, model)

    def prove(rows: Frame, answers: Answers, what: str) -> tuple[Any, int]:
        strictly = not source.has_probabilities
        results = [proof.prove(answers, one, rows, allowed, what, strictly) for one in pipelines]
        return results[0]

    scores, ties = prove(frame, expected, "records")
    compared, tried = expected, 0
    for rows, probed in _probes(source, frame, columns, original):
        prove(rows, probed, "records that were varied to test it")
        tried += len(rows)
        if not proof.contradictions(compared, model).any():
            compared = probed
    if made:
        served, _ = prove(*made, "made-up records")
        known = served if made[1].scores is None else made[1].scores
        margin = proof.tolerance(known, model) if allowed is None else allowed
        margin = margin + np.abs(served - known).max(axis=0)
        made_up.known_answers(made[0], columns, known, margin, model.threshold).write(draft)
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
    return pipelines[0], Evidence(len(frame), tried, accuracy)


def _on_each_rung(draft: Path, source: Source) -> list[Pipeline]:
    """As it will be served, and on the CPU rung too if that is not the first."""
    pipelines = [offline.load(draft, rungs=RUNGS, **source.settings)]
    if "cpu" in [rung.name for rung in pipelines[0].ladder.health.rungs[1:]]:
        pipelines.append(offline.load(draft, rungs=["cpu"], **source.settings))
    return pipelines


def _probes(
    source: Source, frame: Frame, columns: Sequence[Column], original: probes.Ask
) -> Iterator[tuple[Frame, Answers]]:
    groups = probes.unusual_values(frame, columns, original)
    if source.split_margin is not None:
        groups = chain(groups, probes.across_splits(frame, columns, original, source.split_margin))
    return (group for group in groups if len(group[0]))


def _warn_of_contradictions(answers: Answers, model: ModelSection, is_sample: bool) -> None:
    if not (rows := proof.contradictions(answers, model)).any():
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
