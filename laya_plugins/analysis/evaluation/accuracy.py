"""A model's accuracy, for each kind of model, added up a part at a time."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from laya_plugins.analysis.evaluation import confidence
from laya_plugins.analysis.evaluation.labels import class_index, items, label_size
from laya_plugins.analysis.evaluation.scope import OUT_OF_SCOPE
from laya_plugins.analysis.evaluation.sources import Decided
from laya_plugins.errors import UsageError
from shared_core.toolkit.batches import Scores, best_classes
from shared_core.toolkit.bundles import Manifest

MAX_SAMPLED_SCORES = 1_000_000
"""Calibration and the confidence gate use a random sample of records with this many scores."""


class ClassAccuracy:
    """For a single-label classifier. `gate_options` are the last arguments of `suggest_gate`."""

    def __init__(self, manifest: Manifest, *gate_options: Any) -> None:
        self._model, self._gate_options = manifest.model, gate_options
        self._actions = [*manifest.all_actions, None]
        self._pairs: Counter[tuple[int, int]] = Counter()
        self._correct = 0
        self._random = np.random.default_rng(0)
        self._capacity = MAX_SAMPLED_SCORES // len(manifest.model.classes)
        self._parts: list[Scores] = []
        """The sample: rows of scores, each followed by the true class."""
        self._rate = 1.0

    def add(self, part: Decided) -> None:
        known = part.truth >= 0
        truth, scores = part.truth[known], np.nan_to_num(part.batch.scores[known])
        self._pairs.update(zip(truth.tolist(), part.actions[known].tolist(), strict=True))
        self._correct += int((best_classes(self._model, scores) == truth).sum())
        rows = np.column_stack([scores, truth.astype(np.float32)])
        self._parts.append(rows[self._random.random(len(rows)) < self._rate])
        while sum(map(len, self._parts)) > self._capacity:
            self._parts = [rows[self._random.random(len(rows)) < 0.5] for rows in self._parts]
            self._rate /= 2

    def report(self) -> dict[str, Any]:
        classes, count = self._model.classes, self._pairs.total()
        pairs = [(classes[t], self._actions[a], n) for (t, a), n in self._pairs.most_common()]
        answered = sum(n for _, action, n in pairs if action in classes)
        sample = np.concatenate(self._parts)
        scores, truth = sample[:, :-1], sample[:, -1].astype(np.intp)
        predicted = best_classes(self._model, scores)
        gate = self._suggest_gate(scores, predicted, truth)
        for key in ("false_rejects", "false_rejects_by_threshold") if gate else ():
            gate[key] = round(gate[key] * count / len(sample))  # type: ignore[index]
        return {
            "model_accuracy": self._correct / count,
            "accuracy": sum(n for t, a, n in pairs if t == a) / answered if answered else None,
            "set_aside": 1 - answered / count,
            "classes": _by_class(pairs),
            "confusion": [{"label": t, "action": a, "records": n} for t, a, n in pairs],
            **confidence.calibration(scores[np.arange(len(scores)), predicted], predicted == truth),
            "suggested_gate": gate,
        }

    def _suggest_gate(self, scores: Any, predicted: Any, truth: Any) -> dict[str, Any] | None:
        """A router's class for out-of-scope requests is no answer, so its gate must catch that."""
        classes, options = self._model.classes, self._gate_options
        if OUT_OF_SCOPE not in classes:
            return confidence.suggest_gate(scores, predicted, truth, classes, *options)
        in_scope = scores * (predicted != classes.index(OUT_OF_SCOPE))[:, None]
        if gate := confidence.suggest_gate(in_scope, predicted, truth, classes, *options):
            gate["when"] += f" || p.{OUT_OF_SCOPE} >= {float(gate['when'].split()[-1]) or 0.5:g}"
        return gate


def _by_class(pairs: Sequence[tuple[str, str | None, int]]) -> list[dict[str, Any]]:
    """Return each true class's precision and recall, given the counts by label and action."""
    true: Counter[str] = Counter()
    predicted: Counter[str | None] = Counter()
    for label, action, count in pairs:
        true[label] += count
        predicted[action] += count
    right = Counter({label: count for label, action, count in pairs if label == action})
    return [
        {
            "class": name,
            "records": count,
            "precision": right[name] / predicted[name] if predicted[name] else None,
            "recall": right[name] / count,
        }
        for name, count in true.most_common()
    ]


class LabelAccuracy:
    """For a multi-label model: exact-match accuracy, and precision and recall by label."""

    def __init__(self, manifest: Manifest) -> None:
        self._model, self._count, self._exact = manifest.model, 0, 0
        self._sums = np.zeros((3, len(manifest.model.classes)), np.int64)

    def add(self, part: Decided) -> None:
        predicted = part.batch.scores[part.truth >= 0] >= np.array(self._model.label_thresholds)
        truth = np.zeros_like(predicted)
        for row, (cell, place) in enumerate(filter(None, part.labels)):
            truth[row, [class_index(name, place, self._model) for name in items(cell)]] = True
        self._count += len(truth)
        self._exact += int((predicted == truth).all(axis=1).sum())
        self._sums += np.sum([predicted & truth, predicted, truth], axis=1)

    def report(self) -> dict[str, Any]:
        sums = zip(self._model.classes, *self._sums.tolist(), strict=True)
        return {
            "model_accuracy": self._exact / self._count,
            "labels": [
                {"label": name, "precision": both / max(1, chosen), "recall": both / max(1, true)}
                for name, both, chosen, true in sums
            ],
        }


class ScoreAccuracy:
    """For a regression model: its mean absolute and root mean squared errors."""

    def __init__(self, manifest: Manifest) -> None:
        self._size, self._sums = label_size(manifest.model.classes), np.zeros(3)

    def add(self, part: Decided) -> None:
        scores = part.batch.scores[part.truth >= 0, : self._size]
        try:
            cells = [items(cell) for cell, _ in filter(None, part.labels)]
            errors = scores - np.array(cells, float).reshape(scores.shape)
        except (ValueError, TypeError):
            raise UsageError(
                f"each label must be {self._size} number(s), to match the model's output"
            ) from None
        errors = errors[~np.isnan(errors)]
        self._sums += len(errors), np.abs(errors).sum(), (errors**2).sum()

    def report(self) -> dict[str, Any]:
        absolute, squared = (self._sums[1:] / self._sums[0]).tolist()
        return {"mean_absolute_error": absolute, "root_mean_squared_error": squared**0.5}
