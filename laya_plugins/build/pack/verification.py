"""The checks that `pack` runs on a draft: parity on the sample and on probes, and accuracy."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from laya_plugins import offline
from laya_plugins.analysis.evaluation.labels import label_key
from laya_plugins.build.pack import parity, probes, synthetic
from laya_plugins.build.pack.columns import InferredColumn
from laya_plugins.build.pack.sample import DataSample
from laya_plugins.build.pack.source import Frame, Predictions, SourceModel
from shared_core.api.rungs import RUNGS
from shared_core.toolkit.batches import best_classes
from shared_core.toolkit.bundles import Folder, ModelSection, read_manifest
from shared_core.toolkit.pipelines import Pipeline

log = logging.getLogger("laya_plugins")

NEAR_CHANCE = 0.1
"""Accuracy is near chance if it is less than this share of the way from guessing to perfect."""


class Verification(NamedTuple):
    """How many sample records and probes were compared, and the accuracy if it is known."""

    records: int
    probes: int
    accuracy: float | None


def run_original(
    source: SourceModel, sample: DataSample, columns: Sequence[InferredColumn]
) -> Predictions:
    """Run the original model, and return its predictions with scores shaped `[rows, outputs]`."""
    with warnings.catch_warnings(action="ignore"):
        scores, predicted = source.predict(sample, columns)
    if scores is not None:
        scores = np.asarray(scores, np.float64).reshape(len(sample.frame), -1)
    return Predictions(scores, predicted)


def verify(
    draft: Path,
    source: SourceModel,
    sample: DataSample,
    columns: Sequence[InferredColumn],
    predictions: Predictions,
    label: str | None,
) -> tuple[Pipeline, Verification]:
    """Run the parity test on the draft, and write its self-test.

    `predictions` are the original's for the sample. Returns the loaded draft and a summary, or
    raises `ParityError` if the bundle's answers differ.
    """
    model, frame = read_manifest(Folder(draft)).model, sample.frame

    def predict_original(rows: Frame) -> Predictions:
        return parity.as_served(run_original(source, sample.with_rows(rows), columns), model)

    self_test_data = synthetic.records(frame, columns, predict_original)
    if self_test_data:
        # Loading warms the model up on the self-test's records. Their scores have not been
        # checked yet, so this first self-test accepts any.
        placeholder = np.ones((len(self_test_data[0]), len(model.classes)))
        synthetic.known_answers(
            self_test_data[0], columns, placeholder, placeholder[0] * 1e300, None
        ).write(draft)
    pipelines = _load_pipelines(draft, source)
    expected = parity.as_served(predictions, model)
    tolerances = None if expected.scores is None else parity.tolerance(expected.scores, model)

    def prove(rows: Frame, predictions: Predictions, description: str) -> tuple[Any, int]:
        follow_predict = not source.has_probabilities
        results = [
            parity.prove(predictions, pipeline, rows, tolerances, description, follow_predict)
            for pipeline in pipelines
        ]
        return results[0]

    scores, ties = prove(frame, expected, "records")
    compared, probe_count = expected, 0
    for rows, probe_predictions in _probes(source, frame, columns, predict_original):
        prove(rows, probe_predictions, "edge-case variants of the records")
        probe_count += len(rows)
        if not parity.contradictions(compared, model).any():
            compared = probe_predictions
    if self_test_data:
        served, _ = prove(*self_test_data, "synthetic records")
        known_scores = served if self_test_data[1].scores is None else self_test_data[1].scores
        self_test_tolerances = (
            parity.tolerance(known_scores, model) if tolerances is None else tolerances
        )
        self_test_tolerances = self_test_tolerances + np.abs(served - known_scores).max(axis=0)
        synthetic.known_answers(
            self_test_data[0], columns, known_scores, self_test_tolerances, model.threshold
        ).write(draft)
    else:
        log.warning(
            "the bundle has no self-test, since no usable synthetic record could be generated"
        )

    if source.has_probabilities:
        _warn_of_contradictions(compared, model, compared is expected)
    if ties:
        log.warning(
            "on %s of %s records two classes differ only by rounding, and the bundle picks a "
            "different one from the model",
            f"{ties:,}",
            f"{len(frame):,}",
        )
    accuracy = _accuracy(model, scores, frame[label]) if label and model.kind == "classes" else None
    return pipelines[0], Verification(len(frame), probe_count, accuracy)


def _load_pipelines(draft: Path, source: SourceModel) -> list[Pipeline]:
    """Load the draft as it will be served, and again on the `cpu` rung if that is not first."""
    pipelines = [offline.load_on_cpu(draft, rungs=RUNGS, **source.settings)]
    if "cpu" in [rung.name for rung in pipelines[0].ladder.breaker.rungs[1:]]:
        pipelines.append(offline.load(draft, rungs=["cpu"], **source.settings))
    return pipelines


def _probes(
    source: SourceModel,
    frame: Frame,
    columns: Sequence[InferredColumn],
    predict_original: probes.Predict,
) -> Iterator[tuple[Frame, Predictions]]:
    groups = probes.unusual_values(frame, columns, predict_original)
    if source.split_margin is not None:
        groups = chain(
            groups, probes.across_splits(frame, columns, predict_original, source.split_margin)
        )
    return (group for group in groups if len(group[0]))


def _warn_of_contradictions(predictions: Predictions, model: ModelSection, is_sample: bool) -> None:
    if not (rows := parity.contradictions(predictions, model)).any():
        return
    outcome = "the bundle follows predict"
    if model.threshold is not None:
        outcome += f", with threshold = {model.threshold:.4g}"
    elif model.kind == "classes":
        outcome = "the bundle follows the probabilities, so its action differs from predict's there"
        outcome += _threshold_hint(*predictions)
    log.warning(
        "the model's predict disagrees with its own probabilities on %s of %s %s; %s",
        f"{rows.sum():,}",
        f"{len(rows):,}",
        "records" if is_sample else "edge-case variants of the records",
        outcome,
    )


def _threshold_hint(scores: Any, predicted: Any) -> str:
    """Return a hint for the warning if one probability threshold would explain `predict`."""
    low, high = scores[predicted == 0, 1].max(initial=0), scores[predicted == 1, 1].min(initial=1)
    if scores.shape[1] != 2 or low >= high:
        return ""
    return f". It seems to have a threshold between {low:.4g} and {high:.4g}: set model.threshold"


def _accuracy(model: ModelSection, scores: Any, labels: Any) -> float | None:
    """Return the accuracy, and warn if it is near chance.

    That reveals what the parity test cannot: the model's inputs differ from those in training.
    """
    names = [*enumerate(model.classes), *enumerate(model.trained_as)]
    positions = {label_key(name): index for index, name in names}
    is_labelled = labels.map(lambda cell: isinstance(cell, str | int | float | np.generic))
    is_labelled = (is_labelled & labels.notna()).to_numpy(bool)
    truth = np.array(
        [positions.get(label_key(cell), -1) for cell in labels[is_labelled].tolist()], int
    )
    if not len(truth) or (truth < 0).mean() > 0.5:
        log.warning(
            "the accuracy is unknown, since the values of %r are not the model's classes; "
            "name the classes with --classes",
            labels.name,
        )
        return None
    is_right = best_classes(model, scores[is_labelled]) == truth
    present = np.unique(truth[truth >= 0])
    balanced = np.mean([is_right[truth == index].mean() for index in present])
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
