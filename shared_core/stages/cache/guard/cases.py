"""A suggestion's record, and the kernels that screen, apply and check suggestions.

Each miss of the exact cache has a `CASE` and a row of `predictors`, `[misses, PREDICTOR_COUNT]`,
from which the guard estimates its risk. A *margin* says how far some scores are on the suggestion's
side of the decision boundary. It is a difference of logits, and is negative on the other side.
"""

import math
from typing import Annotated, Any, Final

import numpy as np

from shared_core.native.arrays import Flags, Floats32, Mask, Matrix, Records, Scores
from shared_core.native.jit import inline, kernel
from shared_core.stages.batch import LEARNED, NO_ACTION, SIMILAR, Outcomes
from shared_core.stages.cache.kernels import Misses

# The statuses of a case.
NO_SUGGESTION: Final = 0
REJECTED: Final = 1
REUSED: Final = 2
AUDITED: Final = 3
WITHDRAWN: Final = 4  # it would have been reused, but an audit in the same step failed

CASE = np.dtype(
    [
        ("status", np.int64),
        ("action", np.int64),  # the action that the suggested scores lead to
        ("true_action", np.int64),  # if the model shows that to be wrong: the right action
        ("is_wrong", np.int64),
        ("risk", np.float64),  # the predicted risk if the case is used for calibration, or 0
        ("pass_rate", np.float64),  # its chance of not being audited
    ]
)
Cases = Annotated[Records, CASE, 1]

KINDS = ("classes", "labels", "scores")
CLASSES: Final = 0
LABELS: Final = 1
SCORES: Final = 2

EDGE = np.dtype([("column", np.int64), ("threshold", np.float64), ("action", np.int64)])
"""A decision boundary: a class with its action, a label's threshold, or the end of a band."""
Edges = Annotated[Records, EDGE, 1]

# The columns of `predictors` that every suggester fills. It chooses what the others hold.
BIAS: Final = 0
LOG_DISTANCE: Final = 5  # to the nearest record that the model has scored
DISSENT: Final = 8  # whether the rival scores lead to another final action
GATED: Final = 9  # whether a gate chose the final action
PREDICTOR_COUNT: Final = 10

MAX_MARGIN: Final = 12.0


@inline
def _log(probability: float) -> float:
    return math.log(max(probability, 1e-9))


@inline
def margin_of(
    kind: int, edges: Edges, allowed: Flags, suggested: Floats32, compared: Floats32, spread: float
) -> float:
    """Return the margin of the scores `compared`, relative to the decision of `suggested`.

    A model of kind "scores" has no natural unit, so its margin is in multiples of `spread`.
    """
    margin = MAX_MARGIN
    if kind == CLASSES:
        best, rival = -1, 0.0
        for edge in edges:
            if allowed[edge.action] and (best < 0 or suggested[edge.column] > suggested[best]):
                best = edge.column
        for edge in edges:
            if allowed[edge.action] and edge.column != best:
                rival = max(rival, compared[edge.column])
        margin = _log(compared[best]) - _log(rival)
    for edge in edges[: 0 if kind == CLASSES else len(edges)]:
        value, side = compared[edge.column], 1 if suggested[edge.column] >= edge.threshold else -1
        if kind == SCORES:
            margin = min(margin, side * (value - edge.threshold) / spread)
        elif allowed[edge.action]:
            odds = _log(value * (1 - edge.threshold)) - _log(edge.threshold * (1 - value))
            margin = min(margin, side * odds)
    return min(max(margin, -MAX_MARGIN), MAX_MARGIN)


@inline
def has_label(edge: Any, scores: Scores, allowed: Mask, row: int) -> bool:
    """Return whether a row's score reaches a label's threshold, and the rules allow the label."""
    return bool(scores[row, edge.column] >= edge.threshold and allowed[row, edge.action])


@kernel
def screen(
    labels: Edges,
    never_reuse: Flags,
    min_confidence: float,
    needs_agreement: bool,
    misses: Misses,
    allowed: Mask,
    suggested: Scores,
    outcome: Outcomes,
    rival_outcome: Outcomes,
    cases: Cases,
    predictors: Matrix,
) -> int:
    """Reject the cases whose final action, now in `outcome`, may not come from a suggestion.

    `allowed`, `suggested` and both outcomes are indexed by batch row, `cases` and `predictors` by
    miss, and `never_reuse` by action. Returns the number of cases that are still `REUSED`.
    """
    count = 0
    for i, miss in enumerate(misses):
        case, result = cases[i], outcome[miss.row]
        if case.status == NO_SUGGESTION:
            continue
        case.action = result.action
        dissents = rival_outcome[miss.row].action != result.action
        predictors[i, DISSENT], predictors[i, GATED] = dissents, result.gated
        is_barred = result.action != NO_ACTION and never_reuse[result.action]
        for label in labels:
            is_barred |= never_reuse[label.action] and has_label(
                label, suggested, allowed, miss.row
            )
        is_unsure = result.confidence < min_confidence or (dissents and needs_agreement)
        if is_barred or is_unsure or not SIMILAR <= result.state <= LEARNED:
            case.status = REJECTED
        count += case.status == REUSED
    return count


@kernel
def apply_hits(
    misses: Misses,
    cases: Cases,
    suggested: Scores,
    suggested_outcome: Outcomes,
    scores: Scores,
    outcome: Outcomes,
) -> int:
    """Answer the `REUSED` cases with their suggested scores, and return their number.

    `cases` is indexed by miss, and the arrays after it by batch row.
    """
    count = 0
    for i, miss in enumerate(misses):
        if cases[i].status == REUSED:
            count += 1
            result, suggestion = outcome[miss.row], suggested_outcome[miss.row]
            result.state, result.rung = suggestion.state, suggestion.rung
            result.truncated = suggestion.truncated
            for column in range(scores.shape[1]):
                scores[miss.row, column] = suggested[miss.row, column]
    return count


@kernel
def compare(
    labels: Edges,
    misses: Misses,
    allowed: Mask,
    suggested: Scores,
    scores: Scores,
    outcome: Outcomes,
    cases: Cases,
) -> int:
    """Mark as wrong the suggestions that differ from the final `outcome`.

    `cases` is indexed by miss. `allowed`, `suggested`, `scores` and `outcome` are indexed by batch
    row. Returns the number of failed audits.
    """
    failed_audits = 0
    for i, miss in enumerate(misses):
        case, row = cases[i], miss.row
        if case.status == NO_SUGGESTION or case.status == REUSED:
            continue
        case.true_action = outcome[row].action
        case.is_wrong = case.true_action != case.action
        for label in labels:
            model_has_label = has_label(label, scores, allowed, row)
            if model_has_label != has_label(label, suggested, allowed, row):
                case.is_wrong, case.true_action = (
                    1,
                    label.action if model_has_label else case.true_action,
                )
        failed_audits += case.is_wrong and case.status == AUDITED
    return failed_audits
