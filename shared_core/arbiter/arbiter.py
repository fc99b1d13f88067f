"""The arbiter stage: the mask, the gates and the fallbacks have the last word."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from shared_core.arbiter import kernels
from shared_core.batch import NO_ACTION, Batch
from shared_core.bundle.manifest import Manifest
from shared_core.rules.policy import Policy


class Arbiter:
    def __init__(self, manifest: Manifest, policy: Policy, rules_rung: bool) -> None:
        def indices(names: Iterable[str | None]) -> NDArray[np.int64]:
            actions = manifest.all_actions
            return np.array([actions.index(n) if n else NO_ACTION for n in names], np.int64)

        model = manifest.model
        self._weigh: Callable[..., None]
        if model.kind == "classes":
            self._weigh = partial(kernels.weigh_classes, indices(model.classes))
        elif model.kind == "labels":
            thresholds = np.array(model.each_threshold, np.float64)
            self._weigh = partial(kernels.weigh_labels, indices(model.classes), thresholds)
        else:
            bands = np.zeros(len(model.bands), kernels.BAND)
            bands["score"] = [model.classes.index(b.score or model.classes[0]) for b in model.bands]
            bands["below"] = [np.inf if b.below is None else b.below for b in model.bands]
            bands["action"] = indices(band.action for band in model.bands)
            self._weigh = partial(kernels.weigh_scores, bands)
        self._gates = policy.gate_program
        gates, fallbacks = (
            indices(g.force for g in policy.gates),
            indices(manifest.fallback_actions),
        )
        self._choose = partial(kernels.choose, gates, fallbacks, rules_rung, model.picks_one)

    def decide(self, batch: Batch) -> None:
        self._weigh(batch.scores, batch.allowed, batch.outcome, batch.signals)
        self._gates.run(batch, batch.gates)
        batch.failures = self._choose(batch.gates, batch.allowed, batch.outcome)
