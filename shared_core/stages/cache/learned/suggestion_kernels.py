"""The student's suggestion for a record, the reasons to refuse it, and the evidence for it."""

import math
from typing import Any, Final

import numpy as np

from shared_core.native.arrays import Bits, Links, Mask, Matrix, Matrix32, Scores
from shared_core.native.jit import ONE, count_bits, inline, kernel
from shared_core.stages.batch import LEARNED, NO_ACTION, Outcomes
from shared_core.stages.cache.guard.cases import (
    BIAS,
    LOG_DISTANCE,
    NO_SUGGESTION,
    REJECTED,
    REUSED,
    Cases,
    Edges,
    margin_of,
)
from shared_core.stages.cache.kernels import Misses
from shared_core.stages.cache.learned.feature_kernels import (
    MARKER,
    SKETCH_WORDS,
    Hashes,
    RecordArray,
)
from shared_core.stages.cache.learned.student_kernels import (
    IDENTITY,
    Calibration,
    Uses,
    features_of,
    predict_one,
    to_scores,
    use_slot,
)
from shared_core.stages.cache.polarity import LOW_BITS

# The other columns of `predictors`.
MARGIN: Final = 1
COMPRESSED_MARGIN: Final = 2  # by asinh
NEIGHBOUR_MARGIN: Final = 3  # of the nearest example with the same polarity, compressed
UNSEEN_SHARE: Final = 4  # of the record's features, those that no example has
LOG_FEATURE_COUNT: Final = 6
NEIGHBOUR_GAP: Final = 7  # how much nearer the nearest example of any polarity is

MAX_UNSEEN_SHARE: Final = 0.5
NEAR_COSINE: Final = 0.55
"""An example this near, but of another polarity, may be the same sentence with another meaning."""
MAX_GAP: Final = 0.15
RIVAL_SHARPNESS: Final = 0.6


@inline
def _cosine(distance: int) -> float:
    return math.cos(math.pi * min(distance / (64 * SKETCH_WORDS), 0.5))


@inline
def _used_pairs(bits: np.uint64) -> np.uint64:
    return (bits | bits >> ONE) & np.uint64(LOW_BITS)


@inline
def _nearest(record: Any, examples: RecordArray, sketches: Bits, distances: Links) -> Any:
    """Return the cosine of the nearest example, and the cosine and index of one like `record`.

    That is the nearest with the same negations and numbers and no opposite word, or else -1.
    """
    distances[:] = 0
    for word in range(SKETCH_WORDS):
        bits, stored = record.sketch[word], sketches[word]
        for index in range(len(distances)):
            distances[index] += np.int32(count_bits(bits ^ stored[index]))
    nearest = nearest_alike = 32 * SKETCH_WORDS
    position, bits = -1, record.antonym_bits
    for index, distance in enumerate(distances):
        if distance < nearest_alike and examples[index].group == record.group:
            nearest, other = min(nearest, distance), examples[index].antonym_bits
            opposites = _used_pairs(bits) & _used_pairs(other) & _used_pairs(bits ^ other)
            if examples[index].polarity == record.polarity and not opposites:
                nearest_alike, position = distance, index
    return _cosine(nearest), _cosine(nearest_alike), position


@kernel
def suggest(
    kind: int,
    edges: Edges,
    min_cosine: float,
    link: int,
    weights: Matrix32,
    uses: Uses,
    calibration: Calibration,
    examples: RecordArray,
    sketches: Bits,
    targets: Matrix32,
    distances: Links,
    scratch: Matrix32,
    rung: int,
    max_length: float,
    records: RecordArray,
    features: Hashes,
    misses: Misses,
    allowed: Mask,
    cases: Cases,
    predictors: Matrix,
    suggested: Scores,
    outcome: Outcomes,
    rival_scores: Scores,
) -> int:
    """Give each miss the student's scores in `suggested`, and the state `LEARNED`.

    A case is provisionally marked `REUSED`, unless it is refused. Returns the number of those.
    `distances` has an element for each example. It and `scratch`, `[2, outputs]`, are scratch.
    """
    count, logits, neighbour_scores = 0, scratch[0], scratch[1]
    sharpness, spread = calibration[0].sharpness, math.sqrt(calibration[0].squared_error) + 1e-30
    for i, miss in enumerate(misses):
        case, record, predictor_row, scores = (
            cases[i],
            records[i],
            predictors[i],
            suggested[miss.row],
        )
        case.status, case.is_wrong, case.action = NO_SUGGESTION, 0, NO_ACTION
        unseen, has_new_marker = 0, False
        for feature in features_of(record, features):
            if not uses[use_slot(feature)]:
                unseen, has_new_marker = unseen + 1, has_new_marker or feature & MARKER != 0
        if not (len(distances) and record.count) or unseen > MAX_UNSEEN_SHARE * record.count:
            continue

        predict_one(weights, record, features, logits)
        to_scores(link, sharpness, logits, scores)
        to_scores(link, sharpness * RIVAL_SHARPNESS, logits, rival_scores[miss.row])
        result = outcome[miss.row]
        result.state, result.rung, result.truncated = LEARNED, rung, False
        margin = margin_of(kind, edges, allowed[miss.row], scores, scores, spread)
        nearest, cosine, position = _nearest(record, examples, sketches, distances)
        neighbour_margin = 0.0
        if position >= 0:
            to_scores(link, 1.0, targets[position], neighbour_scores)
            neighbour_margin = margin_of(
                kind, edges, allowed[miss.row], scores, neighbour_scores, spread
            )
        for output in range(len(scores) if link == IDENTITY and position >= 0 else 0):
            rival_scores[miss.row, output] = neighbour_scores[output]

        gap = nearest - cosine
        may_be_reversed = (
            nearest >= NEAR_COSINE and gap > 0 and (gap > MAX_GAP or neighbour_margin <= 0)
        )
        is_refused = (
            has_new_marker or may_be_reversed or cosine < min_cosine or record.length > max_length
        )
        case.status = REJECTED if is_refused else REUSED
        count += not is_refused
        predictor_row[BIAS], predictor_row[NEIGHBOUR_GAP] = 1.0, gap
        predictor_row[MARGIN], predictor_row[COMPRESSED_MARGIN] = margin, math.asinh(margin)
        predictor_row[NEIGHBOUR_MARGIN] = math.asinh(neighbour_margin)
        predictor_row[UNSEEN_SHARE] = unseen / record.count
        predictor_row[LOG_DISTANCE] = math.log(math.sqrt(2 - 2 * nearest) + 0.01)
        predictor_row[LOG_FEATURE_COUNT] = math.log(record.count / 150)
    return count
