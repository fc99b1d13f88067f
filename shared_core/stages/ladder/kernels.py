"""Taking a rung's answers into the batch."""

import math

from shared_core.native.arrays import Rows, Scores
from shared_core.native.jit import kernel
from shared_core.stages.batch import MODEL, Outcomes


@kernel
def accept(scores: Scores, rows: Rows, rung: int, batch_scores: Scores, outcome: Outcomes) -> int:
    """Answer the `rows` whose `scores`, `[len(rows), classes]`, are finite, and count them."""
    if scores.shape != (len(rows), batch_scores.shape[1]):
        return 0
    count = 0
    for at, row in enumerate(rows):
        finite = True
        for column in range(scores.shape[1]):
            batch_scores[row, column] = scores[at, column]
            finite &= math.isfinite(scores[at, column])
        if finite:
            outcome[row].state = MODEL
            outcome[row].rung = rung
            count += 1
    return count
