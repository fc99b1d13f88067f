"""Choosing each row's action, in the order that `docs/rules.md` gives."""

import math
import sys
from typing import Final

from shared_core.arrays import Bits, Ints, Mask, Matrix, Scores
from shared_core.batch import (
    CONFLICT,
    EXACT,
    FALLBACK,
    MODEL,
    NO_ACTION,
    PENDING,
    UNAVAILABLE,
    Outcomes,
)
from shared_core.jit import has_bit, kernel

SUMMARIES: Final = 4
LARGEST: Final = sys.float_info.max


@kernel
def weigh(
    class_actions: Ints,
    scores: Scores,
    allowed: Mask,
    outcome: Outcomes,
    signals: Matrix,
) -> None:
    """Give each scored row its best allowed class, and blank the `scores` of the other rows.

    `class_actions` is each class's action, and `allowed` is `[rows, actions]`. Unless it has no
    columns, `signals` is written for the gates: confidence, margin, logit margin and entropy, then
    each class's probability. Nothing is renormalised.
    """
    for row in range(len(outcome)):
        if outcome[row].state != MODEL and outcome[row].state != EXACT:
            outcome[row].confidence = math.nan
            for column in range(len(class_actions)):
                scores[row, column] = math.nan
            continue
        best = second = 0.0
        for column, action in enumerate(class_actions):
            probability = min(float(scores[row, column]), 1.0)
            if allowed[row, action] and probability > best:
                best, second = probability, best
                outcome[row].action = action
            elif allowed[row, action] and probability > second:
                second = probability
        outcome[row].confidence = best
        if signals.shape[1]:
            entropy = 0.0
            for column in range(len(class_actions)):
                probability = min(max(float(scores[row, column]), 0.0), 1.0)
                signals[row, SUMMARIES + column] = probability
                if probability > 0:
                    entropy -= probability * math.log(probability)
            signals[row, 0] = best
            signals[row, 1] = best - second
            signals[row, 2] = min(math.log(best / second), LARGEST) if best else 0.0
            signals[row, 3] = entropy


@kernel
def choose(
    gate_actions: Ints,
    fallbacks: Ints,
    rules_rung: bool,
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
        scored = result.state == MODEL or result.state == EXACT
        if scored:
            for gate, action in enumerate(gate_actions):
                if action != NO_ACTION and has_bit(gates, row, gate) and allowed[row, action]:
                    result.action, result.gated = action, True
                    break
        else:
            for word in range(gates.shape[1]):
                gates[row, word] = 0
        if result.action == NO_ACTION and (scored or result.state == PENDING):
            result.state = CONFLICT
            for action in range(allowed.shape[1]):
                if allowed[row, action] and not scored:
                    result.state = UNAVAILABLE
            for action in fallbacks:
                if allowed[row, action] and (scored or rules_rung):
                    result.state, result.action = FALLBACK, action
                    break
        failures += result.action == NO_ACTION
    return failures
