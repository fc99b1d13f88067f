"""The guard, which accepts as many suggestions as the disagreement budget allows."""

from functools import partial
from typing import Any

import numpy as np

from shared_core.bundle.manifest import CacheSection
from shared_core.stages.cache.base import CacheSpec
from shared_core.stages.cache.guard import error_budget_kernels as kernels
from shared_core.stages.cache.guard.cases import PREDICTOR_COUNT, Edges
from shared_core.stages.cache.guard.suggester import Prior

INITIAL_ALLOWANCE = 1.0


class ErrorBudget:
    """Holds the guard's state. The caller must hold a lock.

    `choose`, `learn` and `settle` are the kernels of those names, bound to that state.
    """

    def __init__(
        self,
        section: CacheSection,
        spec: CacheSpec,
        labels: Edges,
        prior: Prior,
        random: np.random.Generator,
    ) -> None:
        self._action_names = spec.actions
        self._account = account = np.zeros(1, kernels.ACCOUNT)
        account["budget"] = section.max_disagreement
        account["max_action_loss"] = section.max_action_loss
        account["allowance"], account["balance"] = INITIAL_ALLOWANCE, prior.balance
        account["random"] = random.integers(2**63)
        self._actions = np.zeros(len(self._action_names) + 1, kernels.ACTION)
        self._actions["allowance"], self._actions["balance"] = INITIAL_ALLOWANCE, np.inf
        model_actions = np.flatnonzero(np.isin(self._action_names, spec.model.output_actions))
        self._actions["balance"][model_actions] = prior.action_balance
        weights, variances = np.array(
            [prior.weights[column] for column in range(PREDICTOR_COUNT)]
        ).T.copy()
        risk_model = weights, np.diag(variances), np.empty(PREDICTOR_COUNT)
        self.choose = partial(kernels.choose, account, self._actions, *risk_model)
        self.learn = partial(kernels.learn, account, self._actions, *risk_model, variances)
        self.settle = partial(kernels.settle, account, self._actions, labels)

    def stats(self) -> dict[str, Any]:
        account, actions = self._account[0], self._actions
        losses = actions["lost"] / np.maximum(actions["records"], np.maximum(actions["lost"], 1))
        return {
            "audits": int(account["audits"]),
            "failed_audits": int(account["failed_audits"]),
            "max_disagreement": float(account["budget"]),
            "disagreement": float(account["wrong"] / max(account["records"], 1)),
            "action_loss": dict(zip(self._action_names, losses.tolist(), strict=False)),
        }
