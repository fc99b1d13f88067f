"""The arbiter stage: the mask, the gates and the fallbacks have the last word."""

from collections.abc import Iterable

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

        self._class_actions = indices(manifest.model.classes)
        self._gate_actions = indices(gate.force for gate in policy.gates)
        self._fallbacks = indices(manifest.fallback_actions)
        self._rules_rung = rules_rung
        self._gates = policy.gate_program
        self._signals = kernels.SUMMARIES + len(self._class_actions) if policy.gates else 0

    def decide(self, batch: Batch) -> None:
        allowed, outcome = batch.allowed, batch.outcome
        signals = np.zeros((len(outcome), self._signals))
        kernels.weigh(self._class_actions, batch.scores, allowed, outcome, signals)
        batch.gates = gates = self._gates.run(batch, signals)
        batch.failures = kernels.choose(
            self._gate_actions, self._fallbacks, self._rules_rung, gates, allowed, outcome
        )
