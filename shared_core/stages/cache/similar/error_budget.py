"""The guard, which accepts as many similar hits as the disagreement budget allows."""

from functools import partial
from typing import Any

import numpy as np

from shared_core.bundle.manifest import CacheSection
from shared_core.stages.cache.base import CacheSpec
from shared_core.stages.cache.similar import error_budget_kernels as kernels
from shared_core.stages.cache.similar import vote_kernels

_PRIOR = {  # mean and variance of each predictor's weight on the log-odds of a wrong answer
    vote_kernels.BIAS: (-2.0, 4.0),
    vote_kernels.NEAREST_MARGIN: (-0.5, 0.5),
    vote_kernels.MIN_MARGIN: (-0.5, 0.5),
    vote_kernels.MEAN_MARGIN: (-0.5, 0.5),
    vote_kernels.RAW_MEAN_MARGIN: (0.0, 1.0),
    vote_kernels.LOG_DISTANCE: (0.7, 0.3),
    vote_kernels.LOG_MEAN_DISTANCE: (0.3, 0.3),
    vote_kernels.INVERSE_NEIGHBOUR_COUNT: (1.0, 1.0),
    vote_kernels.DISSENT: (0.5, 1.0),
    vote_kernels.GATED: (0.0, 1.0),
}
INITIAL_ALLOWANCE = 1.0
INITIAL_BALANCE = 4.0
INITIAL_ACTION_BALANCE = 15.0


class ErrorBudget:
    """Holds the guard's state. The caller must hold a lock.

    `choose`, `learn` and `settle` are the kernels of those names, bound to that state.
    """

    def __init__(
        self,
        section: CacheSection,
        spec: CacheSpec,
        labels: vote_kernels.Edges,
        random: np.random.Generator,
    ) -> None:
        self._action_names = spec.actions
        self._account = account = np.zeros(1, kernels.ACCOUNT)
        account["budget"] = section.max_disagreement
        account["max_action_loss"] = section.max_action_loss
        account["allowance"], account["balance"] = INITIAL_ALLOWANCE, INITIAL_BALANCE
        account["random"] = random.integers(2**63)
        self._actions = np.zeros(len(self._action_names) + 1, kernels.ACTION)
        self._actions["allowance"], self._actions["balance"] = INITIAL_ALLOWANCE, np.inf
        model_actions = np.flatnonzero(np.isin(self._action_names, spec.model.output_actions))
        self._actions["balance"][model_actions] = INITIAL_ACTION_BALANCE
        weights, variances = np.array(
            [_PRIOR[column] for column in range(vote_kernels.PREDICTOR_COUNT)]
        ).T.copy()
        risk_model = weights, np.diag(variances), np.empty(vote_kernels.PREDICTOR_COUNT)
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
