"""One run of `train`, a step at a time, in the folder that will be its bundle."""

import logging
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from laya_plugins import offline
from laya_plugins.analysis import evaluate
from laya_plugins.build import statistics
from laya_plugins.build.pack import parity, repack, sample, templates
from laya_plugins.build.pack.source import Predictions
from laya_plugins.build.train import features, optimizer, storage, targets
from laya_plugins.build.train.config import NetworkConfig, TrainingConfig, chosen
from laya_plugins.build.train.inputs import NetworkInputs
from laya_plugins.build.train.network import Network
from laya_plugins.build.train.optimizer import LearningCurve, TrainingBatch
from laya_plugins.deploy.export.files import copy_bundle
from laya_plugins.errors import UsageError
from shared_core.toolkit.bundles import Folder
from shared_core.toolkit.models import categories
from shared_core.toolkit.records import fold

log = logging.getLogger("laya_plugins")

ClassWeights = str | Mapping[Any, float] | None

REVIEW = "review"
PROVED_ROWS = 20_000
LABELLED, PAIRED = "the data", "the preferences"
_OUTPUTS = {"score": ["score"], "continuous": ["mean", "variance"]}


class Trainer:
    """Call `begin` or `resume`, then `learn_and_tune`, and then `finish`."""

    network: Network
    _inputs: NetworkInputs

    def __init__(
        self, draft: Path, course: TrainingConfig, data: Any, label: str | None, pairs: Any
    ) -> None:
        self._draft, self._course, self._label = draft, course, str(label)
        self._random = np.random.default_rng(course.seed)
        self._labelled = _table(data, [self._label], LABELLED)
        self._paired = _table(pairs, targets.PAIR, PAIRED)
        self._new: tuple[str, str, dict[str, Any], templates.Features] | None = None
        """What the manifest is written from, unless it is the user's own."""
        self.curves: list[LearningCurve] = []
        self.held_out: tuple[Tensor, Tensor] | None = None
        """Validation inputs, and their labels or else their better actions."""
        self.gate: dict[str, str] | None = None

    def begin(self, name: str, version: str, drop: Sequence[str], **shape: Any) -> None:
        labelled, taken = self._labelled, [self._label]
        if labelled is not None:
            frame, cells = labelled, labelled[self._label]
            shape["head"] = shape["head"] or targets.head_for(cells)
        elif self._paired is not None:
            frame, taken = self._paired, list(targets.PAIR)
            cells = pd.concat([frame[own] for own in taken])
        else:
            raise UsageError("give labelled records, preferences, or a bundle to go on from")
        if not self._course.epochs:
            raise UsageError("epochs: a new model needs at least one")
        if shape["router_top_k"] is None and shape["num_experts"] == 1:
            shape["router_top_k"] = 1
        design = chosen(NetworkConfig(), **shape)
        classes = _OUTPUTS.get(design.head) or targets.classes_in(cells)
        model = {"path": storage.MODEL, "kind": "scores", "classes": classes}
        model |= {"kind": "classes", "scores": "logits"} if design.head == "classes" else {}
        columns = features.choose(frame, taken, drop)
        self._new = name, version, model, [column.feature() for column in columns]
        templates.write(self._draft, *self._new)
        self._inputs = NetworkInputs(self._draft)
        ramps = self._inputs.ramps(self._inputs.of(frame, LABELLED))
        self.network = Network(ramps, chosen(design, outputs=len(classes)))
        if labelled is not None:
            labels = self._labels(labelled)
            features.warn_of_leaks(labelled, columns, labels, self._random)
            if design.head != "classes":
                self.network.target.copy_(torch.tensor([labels.mean(), labels.std()]))

    def resume(self, bundle: Path, name: str | None, version: str | None, **shape: Any) -> None:
        """Its manifest and rules are the user's, and are kept as they are."""
        self.network, width = storage.read(root := Folder(bundle).root)
        self.network.design = design = chosen(self.network.design, **shape)
        copy_bundle(root, self._draft)
        self._inputs = NetworkInputs(self._draft)
        manifest = self._inputs.manifest
        found = self._inputs.width, len(manifest.model.classes), manifest.model.path
        if found != (width, design.outputs, storage.MODEL):
            raise UsageError(f"{bundle}: its model or features are not those that `train` wrote")
        storage.rename(
            self._draft, name or manifest.name, version or repack.next_version(manifest.version)
        )

    def learn_and_tune(self, class_weights: ClassWeights) -> None:
        """Both files are read first, so that no mistake waits for the training to end."""
        labelled, paired = self._labelled, self._paired
        if self.network.design.head != "classes" and (class_weights or paired is not None):
            raise UsageError("class weights and preferences are for the head `classes`")
        if paired is not None:
            pairs = torch.from_numpy(targets.pairs(paired, self._inputs.manifest.model.classes))
            pair_inputs = self._inputs.of(paired, PAIRED)
        if labelled is not None:
            labels = torch.from_numpy(self._labels(labelled))
            self._learn(self._inputs.of(labelled, LABELLED), labels, class_weights)
        if paired is not None:
            self._tune(pair_inputs, pairs)

    def finish(self) -> None:
        """Write the bundle, and prove that it answers as the network does."""
        self.gate = self._suggested_gate()
        if self._new:
            templates.write(self._draft, *self._new, gate=self.gate)
        storage.write(self._draft, self.network, self._inputs.examples())
        categories.stamp(self._draft / storage.MODEL, self._inputs.categories)
        pipeline = offline.load(self._draft, rungs=["cpu"])
        if (frame := self._paired if self._labelled is None else self._labelled) is None:
            return
        frame = frame.iloc[np.sort(self._random.permutation(len(frame))[:PROVED_ROWS])]
        with storage.model_alone(self._draft) as alone:
            expected = self.scores(self._inputs.of(frame, ""))
            parity.prove(Predictions(expected), offline.load(alone, rungs=["cpu"]), frame)
        if self._new or self._labelled is not None:
            statistics.write(self._draft, pipeline, frame, with_rules=False)

    def scores(self, inputs: Tensor) -> Any:
        """As a decision has them."""
        served = self.network.served(optimizer.raw_scores(self.network, inputs))
        return (served.softmax(1) if self.network.design.head == "classes" else served).numpy()

    def _learn(self, inputs: Tensor, labels: Tensor, class_weights: ClassWeights) -> None:
        network, model, weights = self.network, self._inputs.manifest.model, None
        if class_weights:
            found = targets.weights(class_weights, labels.numpy(), model.classes)
            weights = torch.tensor(found).float()
        rows = self._split(inputs, labels * (model.kind == "classes"))
        lesson = TrainingBatch(
            "labels", inputs, optimizer.of_labels(network, labels, weights), *rows
        )
        self.curves.append(optimizer.fit(network, lesson, self._course.epochs))
        optimizer.calibrate(network, lesson, labels)
        self.held_out = inputs[lesson.validation], labels[lesson.validation]

    def _tune(self, inputs: Tensor, pairs: Tensor) -> None:
        has_learned = self._labelled is not None or self._new is None
        loss = optimizer.of_pairs(self.network, inputs, pairs, self._course.anchor * has_learned)
        rate = optimizer.TUNING_RATE if has_learned else optimizer.LEARNING_RATE
        lesson = TrainingBatch("preferences", inputs, loss, *self._split(inputs, pairs[:, 0]), rate)
        self.curves.append(optimizer.fit(self.network, lesson, self._course.epochs))
        self.held_out = self.held_out or (inputs[lesson.validation], pairs[lesson.validation, 0])

    def _labels(self, frame: pd.DataFrame) -> Any:
        cells, model = frame[self._label], self._inputs.manifest.model
        if model.kind == "classes":
            return targets.codes(cells, model.classes)
        return targets.numbers(cells)

    def _split(self, inputs: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        seen, held = targets.split(inputs.numpy(), groups.numpy(), self._course.validation_share)
        return torch.from_numpy(seen), torch.from_numpy(held)

    def _suggested_gate(self) -> dict[str, str] | None:
        share, head = self._course.review_share, self.network.design.head
        if not (self.held_out and share) or head == "score":
            return None
        scores, truth = self.scores(self.held_out[0]), self.held_out[1].numpy()
        manifest = self._inputs.manifest
        classes = manifest.model.classes
        if head == "continuous":
            when = f"score.variance > {np.quantile(scores[:, 1], 1 - share):.4g}"
        else:
            best = scores.argmax(axis=1)
            found = evaluate.suggest_gate(scores, best, truth, classes, None, None, share)
            if not (found and found["review_share"]):
                return None
            when = found["when"]
        if (signal := when.split()[0]) in (own.name for own in manifest.features):
            log.warning("no gate can read the model's %s while a column has that name", signal)
            return None
        return {"when": when, "action": next((c for c in classes if fold(c) == REVIEW), REVIEW)}


def _table(given: Any, names: Sequence[str], what: str) -> pd.DataFrame | None:
    if given is None:
        return None
    return targets.with_columns(sample.open_frame(given, None, sys.maxsize), names, what)
