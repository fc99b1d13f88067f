"""Learning a scale from a sample of inputs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from laya_plugins.classifier import inputs
from shared_core.toolkit.batches import Scores
from shared_core.toolkit.similarity import ScaleSample, sample_from_scores

SAMPLE_ROWS = 2048
TAUGHT_ROWS = 16_384
SHUFFLED_ROWS = 200
MAX_SHUFFLED_COLUMNS = 64


def subset(data: Any, rows: int = SAMPLE_ROWS) -> Any:
    """Return a random sample of at most `rows` rows, in the input's own form."""
    count = data.shape[0] if hasattr(data, "shape") else len(data)
    return inputs.take(data, np.random.default_rng(0).permutation(count)[:rows])


def sample_of(
    data: Any, parsed: inputs.PredictInputs, score: Callable[[Any, int], Scores]
) -> ScaleSample:
    """Score the reference `data`, and estimate each column's effect on the scores.

    For a narrow table, each column is shuffled in turn (permutation importance). Otherwise the
    effects are estimated from the variance that each column explains.
    """
    values = parsed.values.astype(np.float64)
    scores = np.nan_to_num(score(data, len(values)))
    slots_per_column = 2 if parsed.form == "cells" else 1
    width = values.shape[1] // slots_per_column
    is_table = hasattr(data, "iloc") or (isinstance(data, np.ndarray) and data.ndim == 2)
    if not is_table or parsed.form == "folded" or width > MAX_SHUFFLED_COLUMNS:
        return sample_from_scores(parsed.columns, values, scores)
    probe_rows, baseline = data[:SHUFFLED_ROWS], scores[:SHUFFLED_ROWS]
    effects = [
        np.nan_to_num(np.abs(score(_shuffled(probe_rows, column), len(probe_rows)) - baseline))
        .max(axis=1)
        .mean()
        for column in range(width)
    ]
    return ScaleSample(values, np.repeat(effects, slots_per_column).astype(np.float64))


def _shuffled(table: Any, column: int) -> Any:
    # The rows are already in random order, so rotating them by one is a shuffle.
    changed, order = table.copy(), np.roll(np.arange(len(table)), 1)
    if hasattr(table, "iloc"):
        changed.isetitem(column, table.iloc[order, column].array)
    else:
        changed[:, column] = table[order, column]
    return changed
