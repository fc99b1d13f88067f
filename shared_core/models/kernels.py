"""Converting a classifier's raw output to a probability for each class."""

import math

from shared_core.native.arrays import Scores
from shared_core.native.jit import kernel


@kernel
def to_probabilities(raw: Scores, are_logits: bool, independent: bool, out: Scores) -> None:
    """Write the probabilities for `raw` into `out`, `[rows, classes]`.

    `raw` holds logits of the same shape, or one column for the second of two classes: a logit or a
    probability. Logits go through a softmax or, if the classes are `independent` labels, a sigmoid.
    """
    for row in range(len(raw)):
        if independent:
            for column in range(raw.shape[1]):
                out[row, column] = 1 / (1 + math.exp(-float(raw[row, column])))
            continue
        if raw.shape[1] == 1:
            value = float(raw[row, 0])
            out[row, 0] = 1 / (1 + math.exp(value)) if are_logits else 1 - value
            out[row, 1] = 1 / (1 + math.exp(-value)) if are_logits else value
            continue
        largest, total = -math.inf, 0.0
        for column in range(raw.shape[1]):
            largest = max(largest, raw[row, column])
        for column in range(raw.shape[1]):
            total += math.exp(raw[row, column] - largest)
        for column in range(raw.shape[1]):
            out[row, column] = math.exp(raw[row, column] - largest) / total
