"""Ways to split rows between calls of a scorer, so that no row affects another's scores."""

import numpy as np

from shared_core.native.arrays import Rows, Scores
from shared_core.stages.batch import Batch
from shared_core.stages.ladder.base import Scorer
from shared_core.system.thread_pool import ThreadPool

SECONDS_WORTH_A_THREAD = 300e-6
MIN_ROWS_PER_THREAD = 64


def row_by_row(score: Scorer, copies: int = 1) -> Scorer:
    """Wrap `score` to make one call per row, with `copies` of it if the batch size is fixed."""

    def score_each(batch: Batch, rows: Rows) -> Scores:
        return np.concatenate([score(batch, row.repeat(copies))[:1] for row in rows[:, None]])

    return score_each


def across_threads(score: Scorer, threads: int, seconds_per_row: float = 1.0) -> Scorer:
    """Wrap `score` to split the rows between threads, if there are enough to repay the overhead."""
    if threads == 1:
        return score
    pool = ThreadPool("laya-score", threads - 1)
    min_rows = max(MIN_ROWS_PER_THREAD, int(SECONDS_WORTH_A_THREAD / seconds_per_row))

    def score_chunks(batch: Batch, rows: Rows) -> Scores:
        if len(rows) < 2 * min_rows:
            return score(batch, rows)
        first_chunk, *other_chunks = np.array_split(rows, min(threads, len(rows) // min_rows))
        futures = [pool.submit(score, batch, chunk) for chunk in other_chunks]
        return np.concatenate([score(batch, first_chunk), *(future.result() for future in futures)])

    return score_chunks


def rows_are_independent(score: Scorer, batch: Batch, rows: Rows, separate_scores: Scores) -> bool:
    """Return whether scoring `rows` in one call gives the scores that they got separately."""
    try:
        return bool(np.allclose(score(batch, rows), separate_scores, rtol=1e-5, atol=1e-5))
    except Exception:  # the graph has a batch size of one built in
        return False
