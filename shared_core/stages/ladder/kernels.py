"""The kernel that copies a rung's scores into the batch."""

import math

from shared_core.native.arrays import Rows, Scores
from shared_core.native.jit import kernel
from shared_core.stages.batch import MODEL, Outcomes


@kernel
def accept(scores: Scores, rows: Rows, rung: int, batch_scores: Scores, outcome: Outcomes) -> int:
    """Copy `scores` to `rows` of the batch, and mark the rows with finite scores as answered.

    `scores` is `[len(rows), classes]` and `batch_scores` is `[batch rows, classes]`. Returns the
    number of rows answered, which is 0 if `scores` has the wrong shape.
    """
    if scores.shape != (len(rows), batch_scores.shape[1]):
        return 0
    count = 0
    for index, row in enumerate(rows):
        finite = True
        for column in range(scores.shape[1]):
            batch_scores[row, column] = scores[index, column]
            finite &= math.isfinite(scores[index, column])
        if finite:
            outcome[row].state = MODEL
            outcome[row].rung = rung
            count += 1
    return count
