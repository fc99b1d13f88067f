"""What a record's neighbours suggest, and the evidence for that suggestion."""

import math
from typing import Final

from shared_core.native.arrays import Floats32, Mask, Matrix, Scores, Words
from shared_core.native.jit import inline, kernel
from shared_core.stages.batch import NO_ACTION, SIMILAR, Outcomes
from shared_core.stages.cache.guard.cases import (
    BIAS,
    LOG_DISTANCE,
    NO_SUGGESTION,
    REJECTED,
    REUSED,
    SCORES,
    Cases,
    Edges,
    margin_of,
)
from shared_core.stages.cache.kernels import Entries, Misses, copy_entry
from shared_core.stages.cache.similar.index_kernels import Neighbours

# The other columns of `predictors`.
NEAREST_MARGIN: Final = 1  # this and the next two are compressed by asinh
MIN_MARGIN: Final = 2
MEAN_MARGIN: Final = 3
RAW_MEAN_MARGIN: Final = 4  # the mean again, not compressed, so that risk can fall quickly
LOG_MEAN_DISTANCE: Final = 6
INVERSE_NEIGHBOUR_COUNT: Final = 7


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
        case.status, case.is_wrong, case.action = NO_SUGGESTION, 0, NO_ACTION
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
            margin = margin_of(kind, edges, allowed[miss.row], nearest, compared, spread)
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


@kernel
def note_origins(
    entries: Entries, misses: Misses, neighbours: Neighbours, cases: Cases, origins: Words
) -> None:
    """Mark the entry behind each `REUSED` case as used, and write its key to `origins`."""
    for i, miss in enumerate(misses):
        if cases[i].status == REUSED:
            entries[neighbours[i, 0].position].used = True
            origins[miss.row] = entries[neighbours[i, 0].position].low
