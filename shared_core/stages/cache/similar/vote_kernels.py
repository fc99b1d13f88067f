"""What a record's neighbours suggest, and the evidence for that suggestion.

Each miss of the exact cache has a `CASE` and a row of `predictors`, `[misses, PREDICTOR_COUNT]`,
from which the guard estimates its risk. A *margin* says how far some scores are on the nearest
neighbour's side of the decision boundary. It is a difference of logits, and is negative on the
other side.
"""

import math
from typing import Annotated, Any, Final

import numpy as np

from shared_core.native.arrays import Flags, Floats32, Mask, Matrix, Records, Scores, Words
from shared_core.native.jit import inline, kernel
from shared_core.stages.batch import NO_ACTION, SIMILAR, Outcomes
from shared_core.stages.cache.kernels import Entries, Misses, copy_entry
from shared_core.stages.cache.similar.index_kernels import Neighbours

# The statuses of a case.
NO_NEIGHBOUR: Final = 0
REJECTED: Final = 1
REUSED: Final = 2
AUDITED: Final = 3
WITHDRAWN: Final = 4  # it would have been reused, but an audit in the same step failed

CASE = np.dtype(
    [
        ("status", np.int64),
        ("action", np.int64),  # the action that the nearest neighbour's scores lead to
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

# The columns of `predictors`.
BIAS: Final = 0
NEAREST_MARGIN: Final = 1  # this and the next two are compressed by asinh
MIN_MARGIN: Final = 2
MEAN_MARGIN: Final = 3
RAW_MEAN_MARGIN: Final = 4  # the mean again, not compressed, so that risk can fall quickly
LOG_DISTANCE: Final = 5  # to the nearest neighbour
LOG_MEAN_DISTANCE: Final = 6
INVERSE_NEIGHBOUR_COUNT: Final = 7
DISSENT: Final = 8  # whether the neighbour that agrees least leads to another final action
GATED: Final = 9  # whether a gate chose the final action
PREDICTOR_COUNT: Final = 10

MAX_MARGIN: Final = 12.0


@inline
def _log(probability: float) -> float:
    return math.log(max(probability, 1e-9))


@inline
def _margin(
    kind: int, edges: Edges, allowed: Flags, nearest: Floats32, compared: Floats32, spread: float
) -> float:
    """Return the margin of the scores `compared`, relative to the decision of `nearest`.

    A model of kind "scores" has no natural unit, so its margin is in multiples of `spread`.
    """
    margin = MAX_MARGIN
    if kind == CLASSES:
        best, rival = -1, 0.0
        for edge in edges:
            if allowed[edge.action] and (best < 0 or nearest[edge.column] > nearest[best]):
                best = edge.column
        for edge in edges:
            if allowed[edge.action] and edge.column != best:
                rival = max(rival, compared[edge.column])
        margin = _log(compared[best]) - _log(rival)
    for edge in edges[: 0 if kind == CLASSES else len(edges)]:
        value, side = compared[edge.column], 1 if nearest[edge.column] >= edge.threshold else -1
        if kind == SCORES:
            margin = min(margin, side * (value - edge.threshold) / spread)
        elif allowed[edge.action]:
            odds = _log(value * (1 - edge.threshold)) - _log(edge.threshold * (1 - value))
            margin = min(margin, side * odds)
    return min(max(margin, -MAX_MARGIN), MAX_MARGIN)


@inline
def _difference(first: Floats32, second: Floats32) -> float:
    largest = 1e-30
    for column in range(len(first)):
        largest = max(largest, abs(first[column] - second[column]))
    return largest


@kernel
def suggest(
    kind: int,
    edges: Edges,
    min_cosine: float,
    min_observations: int,
    entries: Entries,
    scores: Scores,
    misses: Misses,
    neighbours: Neighbours,
    allowed: Mask,
    suggested: Scores,
    rival_scores: Scores,
    outcome: Outcomes,
    cases: Cases,
    predictors: Matrix,
) -> int:
    """Give each miss its nearest neighbour's scores in `suggested`, and the state `SIMILAR`.

    `rival_scores` gets the scores of the neighbour that agrees least. Both are `[batch rows,
    classes]`, and `neighbours` is `[misses, count]`. A case is provisionally marked `REUSED` if its
    nearest `min_observations` neighbours all reach `min_cosine` and agree. Returns the number of
    those.
    """
    count = 0
    for i, miss in enumerate(misses):
        case, near, predictor_row = cases[i], neighbours[i], predictors[i]
        case.status, case.is_wrong, case.action = NO_NEIGHBOUR, 0, NO_ACTION
        if near[0].position < 0:
            continue
        copy_entry(entries, scores, near[0].position, suggested, outcome, miss.row, SIMILAR)
        nearest, spread = scores[near[0].position], 1e-30
        for rank in range(len(near) if kind == SCORES else 0):
            if near[rank].position >= 0:
                spread = max(spread, _difference(nearest, scores[near[rank].position]))

        neighbour_count = agreeing = rival = 0
        min_margin, margin_sum, distance_sum = math.inf, 0.0, 0.0
        for rank, neighbour in enumerate(near):
            if neighbour.position < 0 or (rank and neighbour.cosine < min_cosine):
                break
            compared = scores[neighbour.position]
            margin = _margin(kind, edges, allowed[miss.row], nearest, compared, spread)
            agreeing += agreeing == rank and margin >= 0 and neighbour.cosine >= min_cosine
            if rank == 0:
                predictor_row[NEAREST_MARGIN] = math.asinh(margin)
            neighbour_count, margin_sum, distance_sum = (
                neighbour_count + 1,
                margin_sum + margin,
                distance_sum + neighbour.distance,
            )
            margin -= 1e-3 * _difference(nearest, compared) / max(spread, 1)  # breaks ties
            if margin < min_margin:
                min_margin, rival = margin, neighbour.position
        for column in range(scores.shape[1]):
            rival_scores[miss.row, column] = scores[rival, column]
        case.status = REUSED if agreeing >= min_observations else REJECTED
        (
            predictor_row[BIAS],
            predictor_row[INVERSE_NEIGHBOUR_COUNT],
            predictor_row[RAW_MEAN_MARGIN],
        ) = 1.0, 1 / neighbour_count, margin_sum / neighbour_count / 4
        predictor_row[MIN_MARGIN], predictor_row[MEAN_MARGIN] = (
            math.asinh(min_margin),
            math.asinh(margin_sum / neighbour_count),
        )
        predictor_row[LOG_DISTANCE] = math.log(near[0].distance + 0.01) + 1
        predictor_row[LOG_MEAN_DISTANCE] = math.log(distance_sum / neighbour_count + 0.01) + 1
        count += case.status == REUSED
    return count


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
    """Reject the cases whose final action, now in `outcome`, may not come from a similar hit.

    `allowed`, `suggested` and both outcomes are indexed by batch row, `cases` and `predictors` by
    miss, and `never_reuse` by action. Returns the number of cases that are still `REUSED`.
    """
    count = 0
    for i, miss in enumerate(misses):
        case, result = cases[i], outcome[miss.row]
        if case.status == NO_NEIGHBOUR:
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
        if is_barred or is_unsure or result.state != SIMILAR:
            case.status = REJECTED
        count += case.status == REUSED
    return count


@kernel
def apply_hits(
    entries: Entries,
    misses: Misses,
    neighbours: Neighbours,
    cases: Cases,
    suggested: Scores,
    suggested_outcome: Outcomes,
    scores: Scores,
    outcome: Outcomes,
    origins: Words,
) -> int:
    """Answer the `REUSED` cases with their suggested scores, and return their number.

    `neighbours` and `cases` are indexed by miss, and the arrays after them by batch row.
    """
    count = 0
    for i, miss in enumerate(misses):
        if cases[i].status == REUSED:
            count += 1
            entries[neighbours[i, 0].position].used = True
            origins[miss.row] = entries[neighbours[i, 0].position].low
            result = outcome[miss.row]
            result.state, result.rung = SIMILAR, suggested_outcome[miss.row].rung
            result.truncated = suggested_outcome[miss.row].truncated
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
        if case.status == NO_NEIGHBOUR or case.status == REUSED:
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
