"""From what a classifier gives out to a probability for each class."""

import math

from shared_core.native.arrays import Scores
from shared_core.native.jit import kernel


@kernel
def to_probabilities(raw: Scores, are_logits: bool, independent: bool, out: Scores) -> None:
    """`out` is `[rows, classes]`. `raw` is the same, or one column for the second of two.

    Logits go through a softmax or, if the classes are `independent` labels, each through a sigmoid.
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
        top, total = -math.inf, 0.0
        for column in range(raw.shape[1]):
            top = max(top, raw[row, column])
        for column in range(raw.shape[1]):
            total += math.exp(raw[row, column] - top)
        for column in range(raw.shape[1]):
            out[row, column] = math.exp(raw[row, column] - top) / total
