"""The steps of one `train` run, which build the bundle in a draft folder."""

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
from laya_plugins.analysis.evaluation.confidence import suggest_gate
from laya_plugins.build import statistics
from laya_plugins.build.pack import parity, repack, sample, templates
from laya_plugins.build.pack.reasons import layout
from laya_plugins.build.pack.source import Predictions
from laya_plugins.build.train import features, optimizer, storage, targets
from laya_plugins.build.train.config import NetworkConfig, TrainingConfig, with_overrides
from laya_plugins.build.train.inputs import NetworkInputs
from laya_plugins.build.train.network import Network
from laya_plugins.build.train.optimizer import LearningCurve, TrainingPhase
from laya_plugins.deploy.export.files import copy_bundle
from laya_plugins.errors import UsageError
from shared_core.toolkit.bundles import Folder
from shared_core.toolkit.models import categories
from shared_core.toolkit.records import fold

log = logging.getLogger("laya_plugins")

ClassWeights = str | Mapping[Any, float] | None

REVIEW = "review"
PARITY_ROWS = 20_000
LABELLED, PAIRED = "the data", "the preferences"
_OUTPUTS = {"score": ["score"], "continuous": ["mean", "variance"]}


class Trainer:
    """One training run. Call `start_new` or `resume`, then `learn_and_tune`, then `finish`."""

    network: Network
    _inputs: NetworkInputs

    def __init__(
        self, draft: Path, config: TrainingConfig, data: Any, label: str | None, pairs: Any
    ) -> None:
        self._draft, self._config, self._label = draft, config, str(label)
        self._random = np.random.default_rng(config.seed)
        self._labelled = _table(data, [self._label], LABELLED)
        self._preferences = _table(pairs, targets.PAIR, PAIRED)
        self._new_manifest: tuple[str, str, dict[str, Any], templates.Features] | None = None
        """A new manifest's name, version, model and features. `None` if one is being reused."""
        self.curves: list[LearningCurve] = []
        self.held_out: tuple[Tensor, Tensor] | None = None
        """The validation inputs with their labels, or with their better actions if unlabelled."""
        self.gate: dict[str, str] | None = None

    def start_new(self, name: str, version: str, drop: Sequence[str], **architecture: Any) -> None:
        """Choose the features, write a new manifest, and create an untrained network."""
        labelled, target_columns = self._labelled, [self._label]
        if labelled is not None:
            frame, cells = labelled, labelled[self._label]
            architecture["head"] = architecture["head"] or targets.head_for(cells)
        elif self._preferences is not None:
            frame, target_columns = self._preferences, list(targets.PAIR)
            cells = pd.concat([frame[column] for column in target_columns])
        else:
            raise UsageError("give labelled records, preferences, or a bundle to continue from")
        if not self._config.epochs:
            raise UsageError("epochs: a new model needs at least one")
        if architecture["router_top_k"] is None and architecture["num_experts"] == 1:
            architecture["router_top_k"] = 1
        network_config = with_overrides(NetworkConfig(), **architecture)
        classes = _OUTPUTS.get(network_config.head) or targets.classes_in(cells)
        model = {"path": storage.MODEL, "kind": "scores", "classes": classes}
        model |= {"kind": "classes", "scores": "logits"} if network_config.head == "classes" else {}
        columns = features.choose(frame, target_columns, drop)
        self._new_manifest = name, version, model, [column.feature() for column in columns]
        templates.write(self._draft, *self._new_manifest)
        self._inputs = NetworkInputs(self._draft)
        ramps = self._inputs.ramps(self._inputs.encode(frame, LABELLED))
        self.network = Network(ramps, with_overrides(network_config, outputs=len(classes)))
        if labelled is not None:
            labels = self._labels(labelled)
            features.warn_of_leaks(labelled, columns, labels, self._random)
            if network_config.head != "classes":
                self.network.target.copy_(torch.tensor([labels.mean(), labels.std()]))

    def resume(
        self, bundle: Path, name: str | None, version: str | None, **architecture: Any
    ) -> None:
        """Load the network from `bundle`, and copy its manifest and rules to the draft."""
        self.network, width = storage.read(root := Folder(bundle).root)
        self.network.config = network_config = with_overrides(self.network.config, **architecture)
        copy_bundle(root, self._draft)
        self._inputs = NetworkInputs(self._draft)
        manifest = self._inputs.manifest
        actual = self._inputs.width, len(manifest.model.classes), manifest.model.path
        if actual != (width, network_config.outputs, storage.MODEL):
            raise UsageError(f"{bundle}: its model or features have changed since `train` wrote it")
        storage.rename(
            self._draft, name or manifest.name, version or repack.next_version(manifest.version)
        )

    def learn_and_tune(self, class_weights: ClassWeights) -> None:
        """Train on the labels, and then on the preferences.

        Both tables are encoded first, so that a mistake in either is reported before training
        starts.
        """
        labelled, paired = self._labelled, self._preferences
        if self.network.config.head != "classes" and (class_weights or paired is not None):
            raise UsageError(
                "class weights and preferences can only be used with the head `classes`"
            )
        if paired is not None:
            pairs = torch.from_numpy(targets.pairs(paired, self._inputs.manifest.model.classes))
            pair_inputs = self._inputs.encode(paired, PAIRED)
        if labelled is not None:
            labels = torch.from_numpy(self._labels(labelled))
            self._fit_labels(self._inputs.encode(labelled, LABELLED), labels, class_weights)
        if paired is not None:
            self._fit_preferences(pair_inputs, pairs)

    def finish(self) -> None:
        """Write the bundle, and check that it gives the same scores as the network."""
        self.gate = self._suggested_gate()
        if self._new_manifest:
            templates.write(self._draft, *self._new_manifest, gate=self.gate)
        storage.write(self._draft, self.network, self._inputs.examples())
        categories.stamp(self._draft / storage.MODEL, self._inputs.categories)
        pipeline = offline.load(self._draft, rungs=["cpu"])
        layout.write(self._draft, pipeline, None, None)
        if (frame := self._preferences if self._labelled is None else self._labelled) is None:
            return
        frame = frame.iloc[np.sort(self._random.permutation(len(frame))[:PARITY_ROWS])]
        with storage.model_only_copy(self._draft) as model_only:
            expected = self.scores(self._inputs.encode(frame, ""))
            model = offline.load(model_only, rungs=["cpu"])
            parity.prove(Predictions(expected), model, frame)
        if self._new_manifest or self._labelled is not None:
            # The data has the windows' values, which a sample of its records would not give again.
            reads_windows = any(f.is_window and f.in_model for f in pipeline.all_fields)
            statistics.write(self._draft, model if reads_windows else pipeline, frame, False)

    def scores(self, inputs: Tensor) -> Any:
        """Return the scores as a decision reports them. A classifier's are probabilities."""
        outputs = self.network.to_outputs(optimizer.raw_scores(self.network, inputs))
        return (outputs.softmax(1) if self.network.config.head == "classes" else outputs).numpy()

    def _fit_labels(self, inputs: Tensor, labels: Tensor, class_weights: ClassWeights) -> None:
        network, model, weights = self.network, self._inputs.manifest.model, None
        if class_weights:
            weight_values = targets.weights(class_weights, labels.numpy(), model.classes)
            weights = torch.tensor(weight_values).float()
        rows = self._split(inputs, labels * (model.kind == "classes"))
        phase = TrainingPhase(
            "labels", inputs, optimizer.label_loss(network, labels, weights), *rows
        )
        self.curves.append(optimizer.fit(network, phase, self._config.epochs))
        optimizer.calibrate(network, phase, labels)
        self.held_out = inputs[phase.validation], labels[phase.validation]

    def _fit_preferences(self, inputs: Tensor, pairs: Tensor) -> None:
        has_learned = self._labelled is not None or self._new_manifest is None
        loss = optimizer.preference_loss(
            self.network, inputs, pairs, self._config.anchor * has_learned
        )
        rate = optimizer.TUNING_RATE if has_learned else optimizer.LEARNING_RATE
        phase = TrainingPhase("preferences", inputs, loss, *self._split(inputs, pairs[:, 0]), rate)
        self.curves.append(optimizer.fit(self.network, phase, self._config.epochs))
        self.held_out = self.held_out or (inputs[phase.validation], pairs[phase.validation, 0])

    def _labels(self, frame: pd.DataFrame) -> Any:
        cells, model = frame[self._label], self._inputs.manifest.model
        if model.kind == "classes":
            return targets.codes(cells, model.classes)
        return targets.numbers(cells)

    def _split(self, inputs: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        training, validation = targets.split(
            inputs.numpy(), groups.numpy(), self._config.validation_share
        )
        return torch.from_numpy(training), torch.from_numpy(validation)

    def _suggested_gate(self) -> dict[str, str] | None:
        share, head = self._config.review_share, self.network.config.head
        if not (self.held_out and share) or head == "score":
            return None
        scores, truth = self.scores(self.held_out[0]), self.held_out[1].numpy()
        manifest = self._inputs.manifest
        classes = manifest.model.classes
        if head == "continuous":
            when = f"score.variance > {np.quantile(scores[:, 1], 1 - share):.4g}"
        else:
            best = scores.argmax(axis=1)
            suggestion = suggest_gate(
                scores, best, truth, classes, None, self._config.target_error, share
            )
            if not (suggestion and suggestion["review_share"]):
                return None
            when = suggestion["when"]
        if (signal := when.split()[0]) in (feature.name for feature in manifest.features):
            log.warning("no gate can read the model's %s while a column has that name", signal)
            return None
        return {"when": when, "action": next((c for c in classes if fold(c) == REVIEW), REVIEW)}


def _table(data: Any, names: Sequence[str], source: str) -> pd.DataFrame | None:
    if data is None:
        return None
    return targets.with_columns(sample.to_frame(data, None, sys.maxsize), names, source)
