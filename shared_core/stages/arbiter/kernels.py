"""Kernels that choose each row's action, in the order that `docs/rules.md` describes."""

import math
import sys
from typing import Annotated, Final

import numpy as np

from shared_core.native.arrays import Bits, Floats, Ints, Mask, Matrix, Records, Scores
from shared_core.native.intrinsics import pick
from shared_core.native.jit import ONE, has_bit, inline, kernel, lowest_bit, set_bit
from shared_core.stages.batch import (
    CONFLICT,
    FALLBACK,
    INVALID,
    LEARNED,
    MODEL,
    NO_ACTION,
    PENDING,
    UNAVAILABLE,
    Outcomes,
)

SUMMARY_SIGNALS: Final = 4
"""The number of signals before the class scores: confidence, margin, logit margin and entropy."""
LARGEST: Final = sys.float_info.max

BAND = np.dtype([("score", np.int64), ("below", np.float64), ("action", np.int64)])


@inline
def _is_scored(scores: Scores, outcome: Outcomes, row: int) -> bool:
    """Return whether a row has scores, and set them to NaN if not. Always resets its confidence."""
    outcome[row].confidence = math.nan
    scored = MODEL <= outcome[row].state <= LEARNED
    if not scored:
        for column in range(scores.shape[1]):
            scores[row, column] = math.nan
    return scored  # type: ignore[no-any-return]


@inline
def _probability(scores: Scores, row: int, column: int) -> float:
    return min(max(float(scores[row, column]), 0.0), 1.0)


@inline
def _entropy_term(probability: float) -> float:
    return -probability * math.log(probability) if probability > 0 else 0.0


@kernel
def select_class(
    actions: Ints,
    threshold: float,
    needs_log_signals: bool,
    scores: Scores,
    allowed: Mask,
    outcome: Outcomes,
    signals: Matrix,
) -> None:
    """Give each scored row its most probable allowed class, without renormalising.

    `actions`, `[classes]`, holds each class's action. `scores` is `[rows, classes]` and `allowed`
    is `[rows, actions]`.

    `signals`, `[rows, 4 + classes]`, receives the inputs of the gates: confidence, margin, logit
    margin, entropy and then each score. It may have no columns, and is then not written. Logit
    margin and entropy need logarithms, so they are computed only if `needs_log_signals` is set.

    `threshold` is NaN, or else the lowest probability at which the second of two classes wins. The
    margins are then measured from the threshold.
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
                signals[row, SUMMARY_SIGNALS + column] = _probability(scores, row, column)
        if needs_log_signals:
            signals[row, 2] = min(math.log(best / second), LARGEST) if best else 0.0
            for column in range(len(actions)):
                signals[row, 3] += _entropy_term(signals[row, SUMMARY_SIGNALS + column])


@kernel
def select_label(
    actions: Ints,
    thresholds: Floats,
    scores: Scores,
    allowed: Mask,
    outcome: Outcomes,
    signals: Matrix,
) -> None:
    """Give each scored row its most probable allowed label that reaches its threshold, if any.

    `thresholds` is `[classes]`, and the other arrays are as in `select_class`. Confidence and the
    margins come from the allowed label whose yes-or-no answer is least certain.
    """
    for row in range(len(outcome)):
        if not _is_scored(scores, outcome, row):
            continue
        best, confidence, margin, logit_margin, entropy = -1.0, 1.0, 1.0, LARGEST, 0.0
        for column, action in enumerate(actions):
            p, threshold = _probability(scores, row, column), thresholds[column]
            entropy += _entropy_term(p) + _entropy_term(1 - p)
            if signals.shape[1]:
                signals[row, SUMMARY_SIGNALS + column] = p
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
def select_band(
    bands: Annotated[Records, BAND, 1],
    scores: Scores,
    allowed: Mask,
    outcome: Outcomes,
    signals: Matrix,
) -> None:
    """Give each scored row the action of the first band that it falls in, if that is allowed.

    `bands` has one `BAND` for each band, in manifest order. The other arrays are as in
    `select_class`, except that only the score columns of `signals` are written.
    """
    for row in range(len(outcome)):
        if not _is_scored(scores, outcome, row):
            continue
        for band in bands:
            if scores[row, band.score] < band.below:
                if allowed[row, band.action]:
                    outcome[row].action = band.action
                break
        for column in range(scores.shape[1] if signals.shape[1] else 0):
            signals[row, SUMMARY_SIGNALS + column] = scores[row, column]


@kernel
def copy_truncated(outcome: Outcomes, signals: Matrix) -> None:
    """Write each row's flag `truncated` to the last column of `signals`."""
    for row in range(len(outcome)):
        signals[row, signals.shape[1] - 1] = outcome[row].truncated


@kernel
def apply_gates_and_fallbacks(
    gate_actions: Ints,
    fallbacks: Ints,
    has_rules_rung: bool,
    picks_one: bool,
    gates: Bits,
    allowed: Mask,
    outcome: Outcomes,
) -> int:
    """Apply the gates and then the fallbacks. Return the number of rows left without an answer.

    `gate_actions`, `[gates]`, holds each gate's action or `NO_ACTION`. `fallbacks` lists the
    fallback actions in order of preference. `allowed` is `[rows, actions]`. `gates`, `[rows,
    words]`, has a bit for each gate that matched, and is cleared for rows that have no model
    scores.
    """
    failures = 0
    for row in range(len(outcome)):
        result = outcome[row]
        scored = MODEL <= result.state <= LEARNED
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
                if allowed[row, action] and (scored or has_rules_rung):
                    result.state, result.action = FALLBACK, action
                    break
        failures += result.state >= INVALID
    return failures


@inline
def _highest_floor(floors: Ints, bits: Bits, row: int) -> int:
    highest = NO_ACTION
    for word in range(bits.shape[1]):
        remaining = bits[row, word]
        while remaining:
            highest = max(highest, floors[word * 64 + lowest_bit(remaining)])
            remaining &= remaining - ONE
    return highest


@kernel
def raise_to_floors(
    by_severity: Ints,
    rule_floors: Ints,
    gate_floors: Ints,
    raised_bit: int,
    matched: Bits,
    gates: Bits,
    allowed: Mask,
    outcome: Outcomes,
) -> int:
    """Apply `at_least`. Return the number of rows without an answer.

    `by_severity` lists the actions, mildest first. `rule_floors` and `gate_floors` have, for each
    bit of `matched` and of `gates`, a position in that list or `NO_ACTION`. A row whose action is
    raised gets `raised_bit` in `gates`.
    """
    failures = 0
    for row, result in enumerate(outcome):
        floor = max(
            _highest_floor(rule_floors, matched, row), _highest_floor(gate_floors, gates, row)
        )
        if floor != NO_ACTION and MODEL <= result.state <= FALLBACK:
            raised = NO_ACTION
            for position in range(len(by_severity) - 1, floor - 1, -1):
                action = by_severity[position]
                if allowed[row, action]:
                    raised = action
                if action == result.action:
                    break
            if raised == NO_ACTION:
                result.state = CONFLICT
            if raised == NO_ACTION or raised != result.action:
                result.action, result.gated = raised, False
                set_bit(gates, row, raised_bit)
        failures += result.state >= INVALID
    return failures
