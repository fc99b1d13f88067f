"""What a record's neighbours suggest, and how much there is to say for it.

Each miss of the exact cache has a `CASE`, and a row of `clues`, `[misses, CLUES]`, from which the
guard judges its risk. A *margin* says how far some scores are on the nearest neighbour's side of
the decision: a difference of logits, negative if they are on the other.
"""

import math
from typing import Annotated, Any, Final

import numpy as np

from shared_core.native.arrays import Flags, Floats32, Mask, Matrix, Records, Scores, Words
from shared_core.native.jit import inline, kernel
from shared_core.stages.batch import NO_ACTION, SIMILAR, Outcomes
from shared_core.stages.cache.kernels import Entries, Misses, take
from shared_core.stages.cache.similar.index_kernels import Neighbours

# A case's fate.
ALONE: Final = 0  # it has no neighbour
DOUBTFUL: Final = 1
REUSED: Final = 2
AUDITED: Final = 3
WITHDRAWN: Final = 4  # it would have been reused, but an audit beside it failed

CASE = np.dtype(
    [
        ("fate", np.int64),
        ("action", np.int64),  # the one that the nearest neighbour's scores lead to
        ("lost", np.int64),  # if the model shows that to be wrong: the action that it would lose
        ("is_wrong", np.int64),
        ("risk", np.float64),  # as the belief had it, if that was nearly safe enough; or 0
        ("pass_rate", np.float64),  # its chance of not being audited
    ]
)
Cases = Annotated[Records, CASE, 1]

KINDS = ("classes", "labels", "scores")
CLASSES: Final = 0
LABELS: Final = 1
SCORES: Final = 2

EDGE = np.dtype([("column", np.int64), ("at", np.float64), ("action", np.int64)])
"""A class with its action, a label's threshold, or the end of a band."""
Edges = Annotated[Records, EDGE, 1]

BIAS: Final = 0
OWN_MARGIN: Final = 1  # the nearest neighbour's; these three are squashed by asinh
LEAST_MARGIN: Final = 2
MEAN_MARGIN: Final = 3
WIDE_MARGIN: Final = 4  # the mean again, not squashed, so that risk can fall off fast
NEAREST: Final = 5  # the logarithm of its distance
TYPICAL: Final = 6  # and of the mean distance
SCARCE: Final = 7  # one over the number of neighbours
DISSENT: Final = 8  # whether the least agreeing one leads to another final action
GATED: Final = 9
CLUES: Final = 10
WIDEST: Final = 12.0


@inline
def _log(probability: float) -> float:
    return math.log(max(probability, 1e-9))


@inline
def _margin(
    kind: int, edges: Edges, allowed: Flags, own: Floats32, other: Floats32, spread: float
) -> float:
    """The margin of `other`. For scores, which have no natural unit, it is in `spread`s."""
    margin = WIDEST
    if kind == CLASSES:
        best, rival = -1, 0.0
        for edge in edges:
            if allowed[edge.action] and (best < 0 or own[edge.column] > own[best]):
                best = edge.column
        for edge in edges:
            if allowed[edge.action] and edge.column != best:
                rival = max(rival, other[edge.column])
        margin = _log(other[best]) - _log(rival)
    for edge in edges[: 0 if kind == CLASSES else len(edges)]:
        value, side = other[edge.column], 1 if own[edge.column] >= edge.at else -1
        if kind == SCORES:
            margin = min(margin, side * (value - edge.at) / spread)
        elif allowed[edge.action]:
            odds = _log(value * (1 - edge.at)) - _log(edge.at * (1 - value))
            margin = min(margin, side * odds)
    return min(max(margin, -WIDEST), WIDEST)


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
    rivals: Scores,
    outcome: Outcomes,
    cases: Cases,
    clues: Matrix,
) -> int:
    """Give each miss its nearest neighbour's scores in `suggested`, and the state `SIMILAR`.

    `rivals` gets those of the neighbour that agrees least. A case is `REUSED`, for now, if its
    nearest `min_observations` neighbours all reach `min_cosine` and agree. Counts those.
    """
    count = 0
    for at, miss in enumerate(misses):
        case, near, clue = cases[at], neighbours[at], clues[at]
        case.fate, case.is_wrong, case.action = ALONE, 0, NO_ACTION
        if near[0].place < 0:
            continue
        take(entries, scores, near[0].place, suggested, outcome, miss.row, SIMILAR)
        own, spread = scores[near[0].place], 1e-30
        for rank in range(len(near) if kind == SCORES else 0):
            if near[rank].place >= 0:
                spread = max(spread, _difference(own, scores[near[rank].place]))

        found = agreeing = rival = 0
        least, total, distances = math.inf, 0.0, 0.0
        for rank, neighbour in enumerate(near):
            if neighbour.place < 0 or (rank and neighbour.cosine < min_cosine):
                break
            other = scores[neighbour.place]
            margin = _margin(kind, edges, allowed[miss.row], own, other, spread)
            agreeing += agreeing == rank and margin >= 0 and neighbour.cosine >= min_cosine
            if rank == 0:
                clue[OWN_MARGIN] = math.asinh(margin)
            found, total, distances = found + 1, total + margin, distances + neighbour.distance
            margin -= 1e-3 * _difference(own, other) / max(spread, 1)  # to settle a tie
            if margin < least:
                least, rival = margin, neighbour.place
        for column in range(scores.shape[1]):
            rivals[miss.row, column] = scores[rival, column]
        case.fate = REUSED if agreeing >= min_observations else DOUBTFUL
        clue[BIAS], clue[SCARCE], clue[WIDE_MARGIN] = 1.0, 1 / found, total / found / 4
        clue[LEAST_MARGIN], clue[MEAN_MARGIN] = math.asinh(least), math.asinh(total / found)
        clue[NEAREST] = math.log(near[0].distance + 0.01) + 1
        clue[TYPICAL] = math.log(distances / found + 0.01) + 1
        count += case.fate == REUSED
    return count


@inline
def has_label(edge: Any, scores: Scores, allowed: Mask, row: int) -> bool:
    return bool(scores[row, edge.column] >= edge.at and allowed[row, edge.action])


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
    clues: Matrix,
) -> int:
    """Doubt the cases whose final action, now in `outcome`, may not come from a similar record.

    Counts those that are still `REUSED`.
    """
    count = 0
    for at, miss in enumerate(misses):
        case, result = cases[at], outcome[miss.row]
        if case.fate == ALONE:
            continue
        case.action = result.action
        dissents = rival_outcome[miss.row].action != result.action
        clues[at, DISSENT], clues[at, GATED] = dissents, result.gated
        is_barred = result.action != NO_ACTION and never_reuse[result.action]
        for label in labels:
            is_barred |= never_reuse[label.action] and has_label(
                label, suggested, allowed, miss.row
            )
        is_unsure = result.confidence < min_confidence or (dissents and needs_agreement)
        if is_barred or is_unsure or result.state != SIMILAR:
            case.fate = DOUBTFUL
        count += case.fate == REUSED
    return count


@kernel
def adopt(
    entries: Entries,
    misses: Misses,
    neighbours: Neighbours,
    cases: Cases,
    suggested: Scores,
    trial: Outcomes,
    scores: Scores,
    outcome: Outcomes,
    origins: Words,
) -> int:
    """Answer the cases that are `REUSED`, and count them."""
    count = 0
    for at, miss in enumerate(misses):
        if cases[at].fate == REUSED:
            count += 1
            entries[neighbours[at, 0].place].used = True
            origins[miss.row] = entries[neighbours[at, 0].place].low
            result = outcome[miss.row]
            result.state, result.rung = SIMILAR, trial[miss.row].rung
            result.truncated = trial[miss.row].truncated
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
    """Mark the suggestions that differ from the final `outcome`. Counts those that were audited."""
    caught = 0
    for at, miss in enumerate(misses):
        case, row = cases[at], miss.row
        if case.fate == ALONE or case.fate == REUSED:
            continue
        case.lost = outcome[row].action
        case.is_wrong = case.lost != case.action
        for label in labels:
            has = has_label(label, scores, allowed, row)
            if has != has_label(label, suggested, allowed, row):
                case.is_wrong, case.lost = 1, label.action if has else case.lost
        caught += case.is_wrong and case.fate == AUDITED
    return caught
