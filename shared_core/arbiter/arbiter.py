"""The arbiter stage: the mask, the gates and the fallbacks have the last word."""

from collections.abc import Iterable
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

        gates, fallbacks = [gate.force for gate in policy.gates], manifest.fallback_actions
        self._weigh = partial(kernels.weigh, indices(manifest.model.classes))
        self._gates = policy.gate_program
        self._choose = partial(kernels.choose, indices(gates), indices(fallbacks), rules_rung)

    def decide(self, batch: Batch) -> None:
        self._weigh(batch.scores, batch.allowed, batch.outcome, batch.signals)
        self._gates.run(batch, batch.gates)
        batch.failures = self._choose(batch.gates, batch.allowed, batch.outcome)
