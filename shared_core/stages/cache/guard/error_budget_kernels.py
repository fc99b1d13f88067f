"""The guard's steps: choosing which cases to reuse and to audit, and learning from the model.

The *risk model* predicts the chance that a case is wrong. It is a Bayesian logistic regression on
a suggester's predictors, with a Gaussian posterior: `weights` is its mean, and `covariance`
is `[PREDICTOR_COUNT, PREDICTOR_COUNT]`.

Wrong answers are budgeted twice. An *allowance* is reduced by predicted risk, so it reacts at once
but is only as good as the prediction. A *balance* is reduced by failed audits, so it reacts slowly
but holds for any traffic. `account`, one `ACCOUNT`, has both for all answers together. `actions`
has both for the records of each action, and its last element is for records with no action.
"""

import math
from typing import Annotated, Any, Final

import numpy as np

from shared_core.native.arrays import Floats, Mask, Matrix, Records, Scores
from shared_core.native.jit import inline, kernel, mix
from shared_core.stages.batch import INVALID, MODEL, SIMILAR, Outcomes
from shared_core.stages.cache.guard.cases import (
    AUDITED,
    LOG_DISTANCE,
    NO_SUGGESTION,
    REJECTED,
    REUSED,
    Cases,
    Edges,
    has_label,
)
from shared_core.stages.cache.kernels import Misses

# These three constants determine the guarantee in `docs/cache.md`, where `TILT` is lambda.
TILT: Final = 0.02
CREDIT_SHARE: Final = 0.6
"""The share of the budget that each record adds to the account. The rest is a margin for chance."""
MAX_BALANCE: Final = 50.0

MAX_ALLOWANCE: Final = 4.0
RISK_PER_ALLOWANCE: Final = 5.0
"""A hit's risk may be this many times the budget for each wrong answer left in the allowance."""
MAX_STAKED_RISK: Final = 40.0
"""Limits stake x risk to about this many times the budget, so riskier hits are audited more."""
VARIANCE_PENALTY: Final = 0.25
"""The share of the posterior's variance that is added to the log-odds, to err on the safe side."""
FORGETTING_RATE: Final = 1e-4
"""The share of its certainty that the risk model gives up for each case that it learns from."""
CALIBRATION_RANGE: Final = 4.0
"""The risk model is recalibrated on cases whose risk is below this many times the accepted risk.

That is needed because a regression fits its tail poorly.
"""
CALIBRATION_MEMORY: Final = 30
LOSS_MEMORY: Final = 200
"""Both memories are the lengths of moving averages, counted in wrong answers."""
RUN_LENGTH: Final = 100
"""The number of consecutive cases over which the largest neighbour distance is taken."""

ACCOUNT = np.dtype(
    [
        ("budget", np.float64),
        ("max_action_loss", np.float64),
        ("allowance", np.float64),
        ("balance", np.float64),
        ("recent_losses", np.float64),  # the sum over all actions
        ("cases", np.int64),
        ("max_distance", np.float64),  # to a neighbour, in the current run of cases
        ("usual_max_distance", np.float64),  # the mean of that over recent runs
        ("observed_wrong", np.float64),  # among the recent cases used for calibration
        ("predicted_wrong", np.float64),  # how many of those the risk model predicted
        ("random", np.uint64),
        ("records", np.int64),
        ("audits", np.int64),
        ("failed_audits", np.int64),
        ("wrong", np.float64),  # an unbiased estimate of the wrong answers given
    ]
)
ACTION = np.dtype(
    [
        ("allowance", np.float64),
        ("balance", np.float64),
        ("recent_losses", np.float64),  # recent wrong suggestions where this action was right
        ("records", np.float64),
        ("lost", np.float64),  # an unbiased estimate of its records that got another action
    ]
)
Account = Annotated[Records, ACCOUNT, 1]
Actions = Annotated[Records, ACTION, 1]


@inline
def _sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(-logit))


@inline
def _log_odds(
    weights: Floats, covariance: Matrix, predictor_row: Floats, direction: Floats
) -> tuple[float, float]:
    """Return the mean and variance of a case's log-odds of being wrong.

    Also writes `covariance @ predictor_row` into `direction`.
    """
    mean = variance = 0.0
    for i in range(len(predictor_row)):
        total = 0.0
        for j in range(len(predictor_row)):
            total += covariance[i, j] * predictor_row[j]
        direction[i] = total
        mean += weights[i] * predictor_row[i]
        variance += total * predictor_row[i]
    return mean, max(variance, 1e-12)


@inline
def _is_distance_outlier(overall: Any, distance: float) -> bool:
    """Record a case's distance to its neighbour, and return whether it is an outlier.

    An outlier is further away than the furthest case of a run usually is. The risk model has seen
    few such cases, and they are the first sign of drift.
    """
    overall.max_distance = (
        max(overall.max_distance, distance) if overall.cases % RUN_LENGTH else distance
    )
    overall.cases += 1
    if not overall.cases % RUN_LENGTH:
        overall.usual_max_distance += (overall.max_distance - overall.usual_max_distance) / min(
            overall.cases // RUN_LENGTH, 8
        )
    return overall.cases >= RUN_LENGTH and distance > overall.usual_max_distance + 0.01  # type: ignore[no-any-return]


@kernel
def choose(
    account: Account,
    actions: Actions,
    weights: Floats,
    covariance: Matrix,
    direction: Floats,
    caution: float,
    cases: Cases,
    predictors: Matrix,
) -> None:
    """Of the cases marked `REUSED`, reject those that are too risky and pick some others to audit.

    `predictors` is `[cases, PREDICTOR_COUNT]`. `direction`, `[PREDICTOR_COUNT]`, is scratch.
    `caution` multiplies each predicted risk.
    """
    overall = account[0]
    for i, case in enumerate(cases):
        case.risk = 0
        if case.status != NO_SUGGESTION and _is_distance_outlier(
            overall, predictors[i, LOG_DISTANCE]
        ):
            case.status = REJECTED
        if case.status != REUSED:
            continue
        mean, variance = _log_odds(weights, covariance, predictors[i], direction)
        case.risk = _sigmoid(mean + VARIANCE_PENALTY * variance)
        risk = caution * case.risk * (overall.observed_wrong + 2) / (overall.predicted_wrong + 2)

        # A wrong hit takes a record from another action. Each action's share of that risk is its
        # share of the recent losses.
        suggested = case.action % len(actions)
        other_losses = overall.recent_losses - actions[suggested].recent_losses + 1e-9
        allowance, balance = overall.allowance, overall.balance
        for index, action in enumerate(actions):
            if index != suggested and action.recent_losses > 1e-3 * other_losses:
                # Squared, so that an allowance is spent more slowly as it runs low.
                spendable = max(action.allowance, 0.0) ** 2 / MAX_ALLOWANCE
                allowance = min(allowance, spendable * other_losses / action.recent_losses)
                balance = min(balance, action.balance / 2 * other_losses / action.recent_losses)
            elif index != suggested and action.records < 1:
                # This action has not been seen, perhaps because wrong hits took all its records.
                balance = min(balance, action.balance / 2)
        max_risk = overall.budget * RISK_PER_ALLOWANCE * allowance
        case.risk *= risk < CALIBRATION_RANGE * max_risk
        if not risk < max_risk:
            case.status = REJECTED
            continue

        # The stake is what the balance loses if this case is audited and is wrong.
        stake = max(min(balance, 1 + MAX_STAKED_RISK * overall.budget / risk), 0.0)
        case.pass_rate = -math.expm1(-TILT * stake) / (math.exp(TILT) - math.exp(-TILT * stake))
        overall.random += np.uint64(0x9E3779B97F4A7C15)
        if mix(overall.random) / 2.0**64 >= case.pass_rate:
            case.status = AUDITED
            continue
        overall.allowance -= risk
        for index, action in enumerate(actions):
            action.allowance -= (index != suggested) * risk * action.recent_losses / other_losses


@kernel
def learn(
    account: Account,
    actions: Actions,
    weights: Floats,
    covariance: Matrix,
    direction: Floats,
    prior_variances: Floats,
    misses: Misses,
    cases: Cases,
    predictors: Matrix,
    outcome: Outcomes,
) -> None:
    """Update the risk model with each case that the model scored, by one Laplace approximation.

    `misses`, `cases` and the rows of `predictors` correspond. `outcome` has an element for each row
    of the batch. `prior_variances` and the scratch `direction` are `[PREDICTOR_COUNT]`.
    """
    for case_index, case in enumerate(cases):
        if case.status < REJECTED or not MODEL <= outcome[misses[case_index].row].state < SIMILAR:
            continue
        mean, variance = _log_odds(weights, covariance, predictors[case_index], direction)
        residual = case.is_wrong - _sigmoid(mean)
        if case.risk:
            overall = account[0]
            decay = 1 - case.risk / CALIBRATION_MEMORY
            overall.observed_wrong = overall.observed_wrong * decay + case.is_wrong
            overall.predicted_wrong = overall.predicted_wrong * decay + case.risk
        low, high = min(residual, 0.0), max(residual, 0.0)
        # The posterior's new mode lies along `direction`, and bisection finds it.
        while (high - low) * variance > 0.01:
            residual = (low + high) / 2
            if case.is_wrong - _sigmoid(mean + variance * residual) > residual:
                low = residual
            else:
                high = residual
        curvature = abs(residual) * (1 - abs(residual))
        shrink = curvature / (1 + curvature * variance)
        for i in range(len(weights)):
            weights[i] += residual * direction[i]
            for j in range(len(weights)):
                covariance[i, j] -= shrink * direction[i] * direction[j]
            covariance[i, i] += FORGETTING_RATE * max(prior_variances[i] - covariance[i, i], 0.0)
        if case.is_wrong:
            for action in actions:
                action.recent_losses *= 1 - 1 / LOSS_MEMORY
            actions[case.true_action].recent_losses += 1
            account[0].recent_losses = account[0].recent_losses * (1 - 1 / LOSS_MEMORY) + 1


@inline
def _credit(action: Any, share: float) -> None:
    action.records += 1
    action.allowance = min(action.allowance + CREDIT_SHARE * share, MAX_ALLOWANCE)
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
    """Credit the accounts for each record of a batch, and debit them if an audit failed.

    `allowed` is `[rows, actions]`, `scores` is `[rows, classes]`, and `outcome` has the final
    actions. `cases` has an element for each miss.
    """
    overall, records = account[0], 0
    for row, result in enumerate(outcome):
        if result.state < INVALID:
            records += 1
            _credit(actions[result.action], overall.max_action_loss)
            for label in labels:
                if label.action != result.action and has_label(label, scores, allowed, row):
                    _credit(actions[label.action], overall.max_action_loss)
    overall.records += records
    overall.allowance = min(
        overall.allowance + CREDIT_SHARE * overall.budget * records, MAX_ALLOWANCE
    )
    overall.balance = min(overall.balance + CREDIT_SHARE * overall.budget * records, MAX_BALANCE)

    wrong, escape_chance = 0, 1.0  # the chance that no wrong case would have been audited
    for case in cases:
        overall.audits += case.status == AUDITED
        if case.status >= AUDITED and case.is_wrong:
            wrong, escape_chance = wrong + 1, escape_chance * case.pass_rate
            overall.failed_audits += case.status == AUDITED
    if not wrong:
        return
    odds = escape_chance / (1 - escape_chance)
    overall.wrong += wrong * odds
    overall.balance += (
        math.log((1 - escape_chance * math.exp(TILT * wrong)) / (1 - escape_chance)) / TILT
    )
    for case in cases:
        if case.status >= AUDITED and case.is_wrong:
            actions[case.action].records -= odds
            actions[case.true_action].records += odds
            actions[case.true_action].lost += odds
            actions[case.true_action].balance = (
                min(actions[case.true_action].balance, MAX_BALANCE) - odds
            )
