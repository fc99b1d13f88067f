"""The arbiter stage: the mask, the gates and the fallbacks have the last word."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from shared_core.bundle.manifest import Manifest, ModelSection
from shared_core.native.arrays import Scores
from shared_core.stages.arbiter import kernels
from shared_core.stages.batch import NO_ACTION, Batch, Outcomes
from shared_core.stages.rules.policy import Policy


def _indices(names: Iterable[str | None], actions: Sequence[str]) -> NDArray[np.int64]:
    return np.array([actions.index(name) if name else NO_ACTION for name in names], np.int64)


def weigher(
    model: ModelSection, actions: Sequence[str], takes_logs: bool = False
) -> Callable[..., None]:
    """The `weigh_` kernel for a kind of model, given all but a batch's arrays."""
    if model.kind == "classes":
        # Scores are FP32, so a probability that equals the threshold is rounded as this is.
        threshold = np.nan if model.threshold is None else float(np.float32(model.threshold))
        classes = _indices(model.classes, actions)
        return partial(kernels.weigh_classes, classes, threshold, takes_logs)
    if model.kind == "labels":
        thresholds = np.array(model.each_threshold, np.float64)
        return partial(kernels.weigh_labels, _indices(model.classes, actions), thresholds)
    bands = np.zeros(len(model.bands), kernels.BAND)
    bands["score"] = [model.classes.index(b.score or model.classes[0]) for b in model.bands]
    bands["below"] = [np.inf if b.below is None else b.below for b in model.bands]
    bands["action"] = _indices((band.action for band in model.bands), actions)
    return partial(kernels.weigh_scores, bands)


def best_classes(model: ModelSection, scores: Scores) -> NDArray[np.intp]:
    """The position of the class that the model picks for each row, before any rule or gate."""
    if model.threshold is None:
        return scores.argmax(axis=1)  # type: ignore[no-any-return]
    return (scores[:, 1] >= np.float32(model.threshold)).astype(np.intp)


class Arbiter:
    def __init__(self, manifest: Manifest, policy: Policy, rules_rung: bool) -> None:
        model, actions = manifest.model, manifest.all_actions
        read = {name for gate in policy.gates for name in gate.when.names()}
        self._weigh = weigher(model, actions, not read.isdisjoint(("logit_margin", "entropy")))
        self._gates = policy.gate_program
        gates = _indices((gate.force for gate in policy.gates), actions)
        fallbacks = _indices(manifest.fallback_actions, actions)
        self._choose = partial(kernels.choose, gates, fallbacks, rules_rung, model.picks_one)

    def decide(self, batch: Batch) -> None:
        batch.failures = self.judge(batch, batch.scores, batch.outcome)

    def judge(self, batch: Batch, scores: Scores, outcome: Outcomes) -> int:
        """Put in `outcome` the actions that `scores` lead to. Returns how many rows have none."""
        self._weigh(scores, batch.allowed, outcome, batch.signals)
        self._gates.run(batch, batch.gates)
        return self._choose(batch.gates, batch.allowed, outcome)
