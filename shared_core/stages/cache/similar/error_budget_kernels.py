"""The guard's steps: choosing which cases to reuse and to audit, and learning from the model.

Risk is a Bayesian logistic regression on the clues, with a Gaussian belief: `weights` is its mean
and `doubts`, `[CLUES, CLUES]`, its covariance.

Wrong answers are budgeted twice. An *allowance* is spent by predicted risk, so it reacts at once
but is only as good as the prediction. A *balance* is spent by failed audits, so it is slow but
holds whatever the traffic. `account` has both for all answers, and `actions` has both for the
records of each action, and last for those with none.
"""

import math
from typing import Annotated, Any, Final

import numpy as np

from shared_core.native.arrays import Floats, Mask, Matrix, Records, Scores
from shared_core.native.jit import inline, kernel, mix
from shared_core.stages.batch import INVALID, MODEL, SIMILAR, Outcomes
from shared_core.stages.cache.kernels import Misses
from shared_core.stages.cache.similar.vote_kernels import (
    ALONE,
    AUDITED,
    DOUBTFUL,
    NEAREST,
    REUSED,
    Cases,
    Edges,
    has_label,
)

# These three set the promise in `docs/cache.md`.
TILT: Final = 0.02
INCOME: Final = 0.6
"""The share of the budget that is paid in. The rest is left for chance."""
MAX_BALANCE: Final = 50.0

MAX_ALLOWANCE: Final = 4.0
RISK_AN_ALLOWANCE: Final = 5.0
"""A hit may risk this many budgets for each wrong answer that is left in the allowance."""
STAKED_RISK: Final = 40.0
"""A stake times its risk is at most this many budgets, so riskier hits are audited more."""
CAUTION: Final = 0.25
"""How much of the belief's variance is added to its log-odds."""
FORGETTING: Final = 1e-4
"""The share of its certainty that the belief gives up for each case that it learns from."""
NEARLY_SAFE: Final = 4.0
"""A regression fits its tail poorly, so it is recalibrated on cases within this factor of reuse."""
CALIBRATION_MEMORY: Final = 30
BLAME_MEMORY: Final = 200
"""Both in wrong answers."""
RUN: Final = 100

ACCOUNT = np.dtype(
    [
        ("budget", np.float64),
        ("max_action_loss", np.float64),
        ("allowance", np.float64),
        ("balance", np.float64),
        ("blame", np.float64),  # the sum of the actions'
        ("cases", np.int64),
        ("furthest", np.float64),  # in this run of cases
        ("reach", np.float64),  # its mean over recent runs
        ("seen", np.float64),  # wrong ones among recent cases that were nearly safe enough
        ("foreseen", np.float64),  # how many the belief expected
        ("random", np.uint64),
        ("records", np.int64),
        ("audits", np.int64),
        ("caught", np.int64),
        ("wrong", np.float64),  # an unbiased estimate of the wrong answers given
    ]
)
ACTION = np.dtype(
    [
        ("allowance", np.float64),
        ("balance", np.float64),
        ("blame", np.float64),  # how many recent wrong suggestions would have lost this action
        ("records", np.float64),
        ("lost", np.float64),  # an unbiased estimate
    ]
)
Account = Annotated[Records, ACCOUNT, 1]
Actions = Annotated[Records, ACTION, 1]


@inline
def _sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(-logit))


@inline
def _belief(weights: Floats, doubts: Matrix, clue: Floats, pull: Floats) -> tuple[float, float]:
    """The mean and variance of a case's log-odds of being wrong. `pull` gets `doubts @ clue`."""
    mean = variance = 0.0
    for i in range(len(clue)):
        total = 0.0
        for j in range(len(clue)):
            total += doubts[i, j] * clue[j]
        pull[i] = total
        mean += weights[i] * clue[i]
        variance += total * clue[i]
    return mean, max(variance, 1e-12)


@inline
def _is_out_of_reach(own: Any, distance: float) -> bool:
    """Whether a case is further from its neighbour than the furthest in a run usually is.

    The belief has seen little out there, and that is where traffic first shows that it has moved.
    """
    own.furthest = max(own.furthest, distance) if own.cases % RUN else distance
    own.cases += 1
    if not own.cases % RUN:
        own.reach += (own.furthest - own.reach) / min(own.cases // RUN, 8)
    return own.cases >= RUN and distance > own.reach + 0.01  # type: ignore[no-any-return]


@kernel
def choose(
    account: Account,
    actions: Actions,
    weights: Floats,
    doubts: Matrix,
    pull: Floats,
    cases: Cases,
    clues: Matrix,
) -> None:
    """Of the cases that may be `REUSED`, doubt those that risk too much, and audit some others."""
    own = account[0]
    for at, case in enumerate(cases):
        case.risk = 0
        if case.fate != ALONE and _is_out_of_reach(own, clues[at, NEAREST]):
            case.fate = DOUBTFUL
        if case.fate != REUSED:
            continue
        mean, variance = _belief(weights, doubts, clues[at], pull)
        case.risk = _sigmoid(mean + CAUTION * variance)
        risk = case.risk * (own.seen + 2) / (own.foreseen + 2)

        # A wrong hit takes a record from another action: from each as often as it has been blamed.
        given = case.action % len(actions)
        blame = own.blame - actions[given].blame + 1e-9
        allowance, balance = own.allowance, own.balance
        for index, action in enumerate(actions):
            if index != given and action.blame > 1e-3 * blame:
                left = max(action.allowance, 0.0) ** 2 / MAX_ALLOWANCE  # thriftier as it runs low
                allowance = min(allowance, left * blame / action.blame)
                balance = min(balance, action.balance / 2 * blame / action.blame)
            elif index != given and action.records < 1:  # perhaps hits have hidden them all
                balance = min(balance, action.balance / 2)
        max_risk = own.budget * RISK_AN_ALLOWANCE * allowance
        case.risk *= risk < NEARLY_SAFE * max_risk
        if not risk < max_risk:
            case.fate = DOUBTFUL
            continue

        # The stake is what the balance loses if this case is audited and is wrong.
        stake = max(min(balance, 1 + STAKED_RISK * own.budget / risk), 0.0)
        case.pass_rate = -math.expm1(-TILT * stake) / (math.exp(TILT) - math.exp(-TILT * stake))
        own.random += np.uint64(0x9E3779B97F4A7C15)
        if mix(own.random) / 2.0**64 >= case.pass_rate:
            case.fate = AUDITED
            continue
        own.allowance -= risk
        for index, action in enumerate(actions):
            action.allowance -= (index != given) * risk * action.blame / blame


@kernel
def learn(
    account: Account,
    actions: Actions,
    weights: Floats,
    doubts: Matrix,
    pull: Floats,
    first_doubts: Floats,
    misses: Misses,
    cases: Cases,
    clues: Matrix,
    outcome: Outcomes,
) -> None:
    """Learn from each case that the model answered: one step of Laplace's approximation."""
    for at, case in enumerate(cases):
        if case.fate < DOUBTFUL or not MODEL <= outcome[misses[at].row].state < SIMILAR:
            continue
        mean, variance = _belief(weights, doubts, clues[at], pull)
        surprise = case.is_wrong - _sigmoid(mean)
        if case.risk:
            own = account[0]
            kept = 1 - case.risk / CALIBRATION_MEMORY
            own.seen = own.seen * kept + case.is_wrong
            own.foreseen = own.foreseen * kept + case.risk
        low, high = min(surprise, 0.0), max(surprise, 0.0)
        while (high - low) * variance > 0.01:  # the new mode lies along `pull`; bisect for it
            surprise = (low + high) / 2
            if case.is_wrong - _sigmoid(mean + variance * surprise) > surprise:
                low = surprise
            else:
                high = surprise
        curvature = abs(surprise) * (1 - abs(surprise))
        shrink = curvature / (1 + curvature * variance)
        for i in range(len(weights)):
            weights[i] += surprise * pull[i]
            for j in range(len(weights)):
                doubts[i, j] -= shrink * pull[i] * pull[j]
            doubts[i, i] += FORGETTING * max(first_doubts[i] - doubts[i, i], 0.0)
        if case.is_wrong:
            for action in actions:
                action.blame *= 1 - 1 / BLAME_MEMORY
            actions[case.lost].blame += 1
            account[0].blame = account[0].blame * (1 - 1 / BLAME_MEMORY) + 1


@inline
def _earn(action: Any, share: float) -> None:
    action.records += 1
    action.allowance = min(action.allowance + INCOME * share, MAX_ALLOWANCE)
    action.balance = min(action.balance + share, MAX_BALANCE)


@kernel
def settle(
    account: Account,
    actions: Actions,
    labels: Edges,
    cases: Cases,
    allowed: Mask,
    scores: Scores,
    outcome: Outcomes,
) -> None:
    """Pay in for each record of a batch, and pay out if an audit has failed."""
    own, records = account[0], 0
    for row, result in enumerate(outcome):
        if result.state < INVALID:
            records += 1
            _earn(actions[result.action], own.max_action_loss)
            for label in labels:
                if label.action != result.action and has_label(label, scores, allowed, row):
                    _earn(actions[label.action], own.max_action_loss)
    own.records += records
    own.allowance = min(own.allowance + INCOME * own.budget * records, MAX_ALLOWANCE)
    own.balance = min(own.balance + INCOME * own.budget * records, MAX_BALANCE)

    wrong, unseen = 0, 1.0  # the chance that all the wrong cases had passed unaudited
    for case in cases:
        own.audits += case.fate == AUDITED
        if case.fate >= AUDITED and case.is_wrong:
            wrong, unseen = wrong + 1, unseen * case.pass_rate
            own.caught += case.fate == AUDITED
    if not wrong:
        return
    odds = unseen / (1 - unseen)
    own.wrong += wrong * odds
    own.balance += math.log((1 - unseen * math.exp(TILT * wrong)) / (1 - unseen)) / TILT
    for case in cases:
        if case.fate >= AUDITED and case.is_wrong:
            actions[case.action].records -= odds
            actions[case.lost].records += odds
            actions[case.lost].lost += odds
            actions[case.lost].balance = min(actions[case.lost].balance, MAX_BALANCE) - odds
