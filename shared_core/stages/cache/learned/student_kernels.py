"""Ridge regression on hashed features, fitted one example at a time.

`weights` is `[buckets, outputs]`, and is the sum over the examples of their features times their
`duals`, `[examples, outputs]`. A step of stochastic dual coordinate ascent (Shalev-Shwartz and
Zhang, 2013) sets one example's duals to their best value, so there is no learning rate, and an
example is forgotten exactly by subtracting its part.
"""

import math
from typing import Annotated, Any, Final

import numpy as np
from numpy.typing import NDArray

from shared_core.native.arrays import Floats32, Ints, Matrix32
from shared_core.native.jit import inline, kernel
from shared_core.stages.cache.learned.feature_kernels import (
    FLAG_BITS,
    MARKER,
    Hashes,
    RecordArray,
    value_of,
)

RIDGE: Final = 0.1
USE_SLOTS: Final = 1 << 22
MARKER_SLOTS: Final = 1 << 18

Uses = Annotated[NDArray[np.uint16], np.uint16, 1]
"""`[USE_SLOTS + MARKER_SLOTS]`: how many examples have each feature, by its hash."""

# How logits become scores.
SOFTMAX: Final = 0
SIGMOID: Final = 1
IDENTITY: Final = 2


@inline
def features_of(record: Any, features: Hashes) -> Hashes:
    return features[record.start : record.start + record.count]


@inline
def use_slot(feature: np.uint32) -> int:
    key = np.int64(feature >> FLAG_BITS)
    return USE_SLOTS + (key & (MARKER_SLOTS - 1)) if feature & MARKER else key & (USE_SLOTS - 1)  # type: ignore[return-value]


@inline
def _weights_of(weights: Matrix32, feature: np.uint32) -> Any:
    return weights[np.int64(feature >> FLAG_BITS) & (len(weights) - 1)]


@inline
def predict_one(weights: Matrix32, record: Any, features: Hashes, out: Floats32) -> None:
    out[:] = 0
    for feature in features_of(record, features):
        row, value = _weights_of(weights, feature), value_of(feature) * np.float32(record.scale)
        for output in range(len(out)):
            out[output] += value * row[output]


@inline
def _add_to_weights(weights: Matrix32, record: Any, features: Hashes, change: Floats32) -> None:
    for feature in features_of(record, features):
        row, value = _weights_of(weights, feature), value_of(feature) * np.float32(record.scale)
        for output in range(len(change)):
            row[output] += value * change[output]


@inline
def to_scores(link: int, sharpness: float, logits: Floats32, out: Floats32) -> None:
    """Write the scores for `logits` times `sharpness`. `out` may be `logits`."""
    largest, total = logits[0], 0.0
    for logit in logits:
        largest = max(largest, logit)
    for output in range(len(out)):
        if link == SOFTMAX:
            out[output] = math.exp(sharpness * (logits[output] - largest))
            total += out[output]
        elif link == SIGMOID:
            out[output] = 1 / (1 + math.exp(-sharpness * logits[output]))
        else:
            out[output] = logits[output]
    for output in range(len(out) if link == SOFTMAX else 0):
        out[output] /= total


@kernel
def fit(
    weights: Matrix32,
    records: RecordArray,
    features: Hashes,
    targets: Matrix32,
    duals: Matrix32,
    change: Floats32,
    order: Ints,
) -> None:
    """Take a step for each example in `order`. `change`, `[outputs]`, is scratch."""
    for index in order:
        predict_one(weights, records[index], features, change)
        for output in range(len(change)):
            residual = targets[index, output] - change[output] - RIDGE * duals[index, output]
            change[output] = residual / (1 + RIDGE)
            duals[index, output] += change[output]
        _add_to_weights(weights, records[index], features, change)


@kernel
def forget(
    weights: Matrix32, uses: Uses, records: RecordArray, features: Hashes, duals: Matrix32
) -> None:
    """Remove examples from `weights` and `uses`. This spoils their `duals`."""
    for index, record in enumerate(records):
        for output in range(duals.shape[1]):
            duals[index, output] *= -1
        _add_to_weights(weights, record, features, duals[index])
        for feature in features_of(record, features):
            uses[use_slot(feature)] -= 1


CALIBRATION = np.dtype(
    [
        ("sharpness", np.float64),  # multiplies the logits: the inverse of a temperature
        ("curvature", np.float64),  # of the recent examples' cross-entropy, in `sharpness`
        ("squared_error", np.float64),  # the recent mean, over outputs and examples
        ("count", np.float64),
    ]
)
Calibration = Annotated[NDArray[Any], CALIBRATION, 1]
MEMORY: Final = 500
"""Calibration follows about this many of the latest examples."""


@kernel
def admit(
    link: int,
    weights: Matrix32,
    uses: Uses,
    calibration: Calibration,
    features: Hashes,
    scratch: Matrix32,
    records: RecordArray,
    targets: Matrix32,
) -> None:
    """Count new examples' features, and calibrate on them before they have been fitted.

    Each takes one Newton step on the cross-entropy between the model's scores and the student's.
    `scratch` is `[3, outputs]`.
    """
    state, logits, predicted, actual = calibration[0], scratch[0], scratch[1], scratch[2]
    for index, record in enumerate(records):
        for feature in features_of(record, features):
            uses[use_slot(feature)] += 1
        predict_one(weights, record, features, logits)
        to_scores(link, state.sharpness, logits, predicted)
        to_scores(link, 1.0, targets[index], actual)
        gradient = curvature = mean = error = 0.0
        for output, logit in enumerate(logits):
            share = predicted[output]
            gradient += (share - actual[output]) * logit
            curvature += share * (1 - share if link == SIGMOID else 1) * logit * logit
            mean += share * logit * (link == SOFTMAX)
            error += (logit - targets[index, output]) ** 2 / len(logits)
        state.count = min(state.count + 1, MEMORY)
        state.squared_error += (error - state.squared_error) / state.count
        if link != IDENTITY:
            state.curvature += curvature - mean * mean - state.curvature / MEMORY
            step = gradient / (state.curvature + 10)
            state.sharpness = min(max(state.sharpness - step, 0.25), 4.0)
