"""Choosing each row's action, in the order that `docs/rules.md` gives."""

import math
import sys
from typing import Annotated, Final

import numpy as np

from shared_core.native.arrays import Bits, Floats, Ints, Mask, Matrix, Records, Scores
from shared_core.native.intrinsics import pick
from shared_core.native.jit import has_bit, inline, kernel
from shared_core.stages.batch import (
    CONFLICT,
    FALLBACK,
    INVALID,
    MODEL,
    NO_ACTION,
    PENDING,
    SIMILAR,
    UNAVAILABLE,
    Outcomes,
)

SUMMARIES: Final = 4
LARGEST: Final = sys.float_info.max

BAND = np.dtype([("score", np.int64), ("below", np.float64), ("action", np.int64)])


@inline
def _is_scored(scores: Scores, outcome: Outcomes, row: int) -> bool:
    """Whether the model answered a row. If it did not, the row's scores are blanked."""
    outcome[row].confidence = math.nan
    scored = MODEL <= outcome[row].state <= SIMILAR
    if not scored:
        for column in range(scores.shape[1]):
            scores[row, column] = math.nan
    return scored  # type: ignore[no-any-return]


@inline
def _probability(scores: Scores, row: int, column: int) -> float:
    return min(max(float(scores[row, column]), 0.0), 1.0)


@inline
def _surprise(probability: float) -> float:
    return -probability * math.log(probability) if probability > 0 else 0.0


@kernel
def weigh_classes(
    actions: Ints,
    threshold: float,
    takes_logs: bool,
    scores: Scores,
    allowed: Mask,
    outcome: Outcomes,
    signals: Matrix,
) -> None:
    """Give each scored row its best allowed class. Nothing is renormalised.

    `actions` is each class's action, and `allowed` is `[rows, actions]`. Unless it has no columns,
    `signals` is written for the gates: confidence, margin, logit margin, entropy, and each score.
    The two that need logarithms are left out unless it `takes_logs`.

    `threshold` is NaN, or else the probability from which the second of two classes wins. The
    margins are then measured from it.
    """
    for row in range(len(outcome)):
        if not _is_scored(scores, outcome, row):
            continue
        best, second, choice = 0.0, 0.0, NO_ACTION
        for column, action in enumerate(actions):
            probability = _probability(scores, row, column)
            probability = pick(allowed[row, action], probability, 0.0)
            choice = pick(probability > best, action, choice)
            best, second = max(best, probability), max(second, min(best, probability))
        confidence, margin = best, best - second
        if not math.isnan(threshold) and allowed[row, actions[0]] and allowed[row, actions[1]]:
            p = _probability(scores, row, 1)
            winner = 1 if p >= threshold else 0
            choice, confidence = actions[winner], _probability(scores, row, winner)
            margin, above, below = abs(p - threshold), p * (1 - threshold), threshold * (1 - p)
            best, second = max(above, below), min(above, below)
        outcome[row].action, outcome[row].confidence = choice, confidence
        if signals.shape[1]:
            signals[row, 0], signals[row, 1], signals[row, 3] = confidence, margin, 0.0
            for column in range(len(actions)):
                signals[row, SUMMARIES + column] = _probability(scores, row, column)
        if takes_logs:
            signals[row, 2] = min(math.log(best / second), LARGEST) if best else 0.0
            for column in range(len(actions)):
                signals[row, 3] += _surprise(signals[row, SUMMARIES + column])


@kernel
def weigh_labels(
    actions: Ints,
    thresholds: Floats,
    scores: Scores,
    allowed: Mask,
    outcome: Outcomes,
    signals: Matrix,
) -> None:
    """As `weigh_classes`, with the best allowed label that reaches its threshold, if any does.

    Confidence and the margins are those of the allowed label that is least sure of its yes or no.
    """
    for row in range(len(outcome)):
        if not _is_scored(scores, outcome, row):
            continue
        best, confidence, margin, logit_margin, entropy = -1.0, 1.0, 1.0, LARGEST, 0.0
        for column, action in enumerate(actions):
            p, threshold = _probability(scores, row, column), thresholds[column]
            entropy += _surprise(p) + _surprise(1 - p)
            if signals.shape[1]:
                signals[row, SUMMARIES + column] = p
            if allowed[row, action]:
                if p >= threshold and p > best:
                    best, outcome[row].action = p, action
                confidence = min(confidence, p if p >= threshold else 1 - p)
                margin = min(margin, abs(p - threshold))
                odds = 1.0 if p == threshold else p * (1 - threshold) / (threshold * (1 - p))
                logit_margin = min(logit_margin, abs(math.log(odds)))
        outcome[row].confidence = confidence
        if signals.shape[1]:
            signals[row, 0], signals[row, 1] = confidence, margin
            signals[row, 2], signals[row, 3] = logit_margin, entropy


@kernel
def weigh_scores(
    bands: Annotated[Records, BAND, 1],
    scores: Scores,
    allowed: Mask,
    outcome: Outcomes,
    signals: Matrix,
) -> None:
    """Give each scored row the action of its first band, if that is allowed."""
    for row in range(len(outcome)):
        if not _is_scored(scores, outcome, row):
            continue
        for band in bands:
            if scores[row, band.score] < band.below:
                if allowed[row, band.action]:
                    outcome[row].action = band.action
                break
        for column in range(signals.shape[1] - SUMMARIES):
            signals[row, SUMMARIES + column] = scores[row, column]


@kernel
def choose(
    gate_actions: Ints,
    fallbacks: Ints,
    rules_rung: bool,
    picks_one: bool,
    gates: Bits,
    allowed: Mask,
    outcome: Outcomes,
) -> int:
    """Let gates, then fallbacks, have their say. Returns how many rows are left without an answer.

    `gate_actions` is each gate's action or `NO_ACTION`, and `gates`, `[rows, words]`, has a bit for
    each that matched. Those of a row that the model did not answer are cleared.
    """
    failures = 0
    for row in range(len(outcome)):
        result = outcome[row]
        scored = MODEL <= result.state <= SIMILAR
        if scored:
            for gate, action in enumerate(gate_actions):
                if action != NO_ACTION and has_bit(gates, row, gate) and allowed[row, action]:
                    result.action, result.gated = action, True
                    break
        else:
            for word in range(gates.shape[1]):
                gates[row, word] = 0
        if result.action == NO_ACTION and (picks_one if scored else result.state == PENDING):
            result.state = CONFLICT if picks_one else UNAVAILABLE
            for action in range(allowed.shape[1]):
                if allowed[row, action] and not scored:
                    result.state = UNAVAILABLE
            for action in fallbacks:
                if allowed[row, action] and (scored or rules_rung):
                    result.state, result.action = FALLBACK, action
                    break
        failures += result.state >= INVALID
    return failures
