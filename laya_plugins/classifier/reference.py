"""Learning a scale from a sample of inputs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from laya_plugins.classifier import inputs
from shared_core.toolkit.batches import Scores
from shared_core.toolkit.similarity import ScaleSample, observed

SAMPLE_ROWS = 2048
SHUFFLED_ROWS = 200
MAX_SHUFFLED_COLUMNS = 64


def subset(given: Any) -> Any:
    count = given.shape[0] if hasattr(given, "shape") else len(given)
    return inputs.take(given, np.random.default_rng(0).permutation(count)[:SAMPLE_ROWS])


def sample_of(
    given: Any, read: inputs.PredictInputs, score: Callable[[Any, int], Scores]
) -> ScaleSample:
    """Where it can, it shuffles each column in turn to see how far that moves the scores."""
    values = read.values.astype(np.float64)
    scores = np.nan_to_num(score(given, len(values)))
    slots_each = 2 if read.form == "cells" else 1
    width = values.shape[1] // slots_each
    is_table = hasattr(given, "iloc") or (isinstance(given, np.ndarray) and given.ndim == 2)
    if not is_table or read.form == "folded" or width > MAX_SHUFFLED_COLUMNS:
        return observed(read.columns, values, scores)
    some, before = given[:SHUFFLED_ROWS], scores[:SHUFFLED_ROWS]
    effects = [
        np.nan_to_num(np.abs(score(_shuffled(some, at), len(some)) - before)).max(axis=1).mean()
        for at in range(width)
    ]
    return ScaleSample(values, np.repeat(effects, slots_each).astype(np.float64))


def _shuffled(table: Any, column: int) -> Any:
    changed, order = table.copy(), np.roll(np.arange(len(table)), 1)  # the rows are in no order
    if hasattr(table, "iloc"):
        changed.isetitem(column, table.iloc[order, column].array)
    else:
        changed[:, column] = table[order, column]
    return changed
