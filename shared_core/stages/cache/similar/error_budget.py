"""The guard: as many similar hits as a budget of disagreement allows."""

from functools import partial
from typing import Any

import numpy as np

from shared_core.bundle.manifest import CacheSection
from shared_core.stages.cache.base import CacheSpec
from shared_core.stages.cache.similar import error_budget_kernels as kernels
from shared_core.stages.cache.similar import vote_kernels as clues

_PRIOR = {  # each clue's weight on the log-odds of a wrong answer: its mean and variance
    clues.BIAS: (-2.0, 4.0),
    clues.OWN_MARGIN: (-0.5, 0.5),
    clues.LEAST_MARGIN: (-0.5, 0.5),
    clues.MEAN_MARGIN: (-0.5, 0.5),
    clues.WIDE_MARGIN: (0.0, 1.0),
    clues.NEAREST: (0.7, 0.3),
    clues.TYPICAL: (0.3, 0.3),
    clues.SCARCE: (1.0, 1.0),
    clues.DISSENT: (0.5, 1.0),
    clues.GATED: (0.0, 1.0),
}
FIRST_ALLOWANCE = 1.0
FIRST_BALANCE = 4.0
FIRST_ACTION_BALANCE = 15.0


class ErrorBudget:
    """`choose`, `learn` and `settle` are the kernels of those names. Its caller holds a lock."""

    def __init__(
        self,
        section: CacheSection,
        subject: CacheSpec,
        labels: clues.Edges,
        random: np.random.Generator,
    ) -> None:
        self._names = subject.actions
        self._account = account = np.zeros(1, kernels.ACCOUNT)
        account["budget"] = section.max_disagreement
        account["max_action_loss"] = section.max_action_loss
        account["allowance"], account["balance"] = FIRST_ALLOWANCE, FIRST_BALANCE
        account["random"] = random.integers(2**63)
        self._actions = np.zeros(len(self._names) + 1, kernels.ACTION)
        self._actions["allowance"], self._actions["balance"] = FIRST_ALLOWANCE, np.inf
        own = np.flatnonzero(np.isin(self._names, subject.model.own_actions))
        self._actions["balance"][own] = FIRST_ACTION_BALANCE
        weights, doubts = np.array([_PRIOR[clue] for clue in range(clues.CLUES)]).T.copy()
        belief = weights, np.diag(doubts), np.empty(clues.CLUES)
        self.choose = partial(kernels.choose, account, self._actions, *belief)
        self.learn = partial(kernels.learn, account, self._actions, *belief, doubts)
        self.settle = partial(kernels.settle, account, self._actions, labels)

    def stats(self) -> dict[str, Any]:
        own, actions = self._account[0], self._actions
        losses = actions["lost"] / np.maximum(actions["records"], np.maximum(actions["lost"], 1))
        return {
            "audits": int(own["audits"]),
            "failed_audits": int(own["caught"]),
            "max_disagreement": float(own["budget"]),
            "disagreement": float(own["wrong"] / max(own["records"], 1)),
            "action_loss": dict(zip(self._names, losses.tolist(), strict=False)),
        }
