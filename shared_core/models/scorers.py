"""Ways to hand rows to a scorer, so that a row's scores never depend on the others."""

import numpy as np

from shared_core.native.arrays import Rows, Scores
from shared_core.stages.batch import Batch
from shared_core.stages.ladder.base import Scorer
from shared_core.system.thread_pool import ThreadPool

SECONDS_WORTH_A_THREAD = 300e-6
FEWEST_ROWS_A_THREAD = 64


def row_by_row(score: Scorer, copies: int = 1) -> Scorer:
    """One call for each row. `copies` fills a graph that takes a fixed number of them."""

    def score_each(batch: Batch, rows: Rows) -> Scores:
        return np.concatenate([score(batch, row.repeat(copies))[:1] for row in rows[:, None]])

    return score_each


def across_threads(score: Scorer, threads: int, seconds_a_row: float = 1.0) -> Scorer:
    """A share of the rows for each thread, where there are enough to repay the hand-over."""
    if threads == 1:
        return score
    pool = ThreadPool("laya-score", threads - 1)
    fewest = max(FEWEST_ROWS_A_THREAD, int(SECONDS_WORTH_A_THREAD / seconds_a_row))

    def score_shares(batch: Batch, rows: Rows) -> Scores:
        if len(rows) < 2 * fewest:
            return score(batch, rows)
        own, *others = np.array_split(rows, min(threads, len(rows) // fewest))
        futures = [pool.submit(score, batch, share) for share in others]
        return np.concatenate([score(batch, own), *(future.result() for future in futures)])

    return score_shares


def rows_are_independent(score: Scorer, batch: Batch, rows: Rows, alone: Scores) -> bool:
    """Whether `rows` get together the scores that they got `alone`."""
    try:
        return bool(np.allclose(score(batch, rows), alone, rtol=1e-5, atol=1e-5))
    except Exception:  # a batch of one, built into the graph
        return False
