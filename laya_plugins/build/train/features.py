"""Choosing features from a table's columns, and warning about those that would mislead a model."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from laya_plugins.build.pack.columns import InferredColumn, infer, is_named_as_id
from laya_plugins.errors import UsageError
from shared_core.api.errors import show, suggest
from shared_core.toolkit.records import fold, scalars

log = logging.getLogger("laya_plugins")

MAX_CATEGORY_VALUES = 200
MAX_STRAY_WORDS = 5
"""A column of numbers may have this many distinct words, such as "?". With more, it holds codes."""
LEAK_ROWS = 20_000
LEAK_ERROR_SHARE = 0.01
"""A column is a likely leak if it alone cuts the error below this share of a constant guess's."""

_EXCLUSION_REASONS = {
    "id": "looks like an id",
    "time": "is a time; derive numbers from it, such as the hour, if it matters",
    "text": "is free text; name a sentence encoder with --encoder, if it matters",
}


def choose(
    frame: pd.DataFrame,
    target_columns: Sequence[str],
    drop: Sequence[str],
    texts: Sequence[str] = (),
) -> list[InferredColumn]:
    """Infer the features, with the model's first and those that only rules can read after them.

    `target_columns`, `drop` and an encoder's `texts` are left out. Raises `UsageError` if a column
    mixes numbers with other values, or if none is left for the model.
    """
    for name in set(drop) - set(frame):
        raise UsageError(f"there is no column {name!r} to drop; {suggest(name, frame.columns)}")
    columns = [
        infer(name, frame[name]) for name in frame if name not in (*target_columns, *drop, *texts)
    ]
    for column in columns:
        cells = frame[column.name][~frame[column.name].map(scalars.is_missing)]
        _check_is_one_type(column, cells)
        if column.type == "number" and (_is_row_counter(cells) or _is_id_column(column, cells)):
            column.type = "id"
        if column.type == "category" and _are_numeric_strings(cells):
            log.warning(
                "%r is read as a category; if it is a quantity, give plain numbers instead of "
                "values like %s",
                column.name,
                show(cells.iloc[0]),
            )
        if column.type in _EXCLUSION_REASONS:
            log.warning(
                "the model will not read %r, which %s", column.name, _EXCLUSION_REASONS[column.type]
            )
        else:
            column.in_model = bool(len(cells))
            column.keys = _encoding(column, cells) if len(cells) else {}
    if not (texts or any(column.in_model for column in columns)):
        raise UsageError(
            "no column is left to learn from; give numbers, categories or vectors or, "
            "for text, --encoder Xenova/all-MiniLM-L6-v2"
        )
    return sorted(columns, key=lambda column: not column.in_model)


def _check_is_one_type(column: InferredColumn, cells: pd.Series) -> None:
    if column.type in ("number", "bool", "vector", "time"):
        return
    if column.type == "other" and any(
        isinstance(c, list | tuple | dict | np.ndarray) for c in cells
    ):
        raise UsageError(
            f"column {column.name!r} has lists that are not vectors of one size; drop it"
        )
    numbers = pd.to_numeric(cells.astype(object), errors="coerce").astype(float)
    is_number = np.isfinite(numbers)
    has_few_words = cells[~is_number].nunique() <= MAX_STRAY_WORDS
    min_number_share = (0.5 if has_few_words else 0.95) if numbers.nunique() > 20 else 0.99
    is_mixed = min_number_share < is_number.mean() < 1 and (has_few_words or not cells.is_unique)
    if column.type == "other" or is_mixed:
        row = cells.index[~is_number][0]
        cell = show(cells.astype(object)[row])
        raise UsageError(
            f"record {row + 1}: {column.name} is {cell}, where a finite number is "
            "expected; fix it, or leave it empty"
        )


def _are_numeric_strings(cells: pd.Series) -> bool:
    """Return whether the cells are numbers written as strings, perhaps with a unit or currency."""
    looks_numeric = cells.astype(str).str.fullmatch(r"\D{0,4}\d[\d., ]*\D{0,5}")
    return bool(cells.nunique() > 20 and looks_numeric.mean() > 0.9)


def _is_id_column(column: InferredColumn, cells: pd.Series) -> bool:
    return is_named_as_id(column.name) and cells.nunique() > MAX_CATEGORY_VALUES


def _is_row_counter(cells: pd.Series) -> bool:
    """Detect a row counter: unique integers that fill most of their range or are increasing."""
    numbers = cells.to_numpy(np.float64)
    is_dense = len(numbers) > 1 and np.ptp(numbers) < 2 * len(numbers)
    is_ordered = len(numbers) > 20 and bool((np.diff(numbers) > 0).all())
    return (is_dense or is_ordered) and cells.is_unique and not (numbers % 1).any()


def _encoding(column: InferredColumn, cells: pd.Series) -> dict[str, Any]:
    if column.type == "number":
        numbers = cells.to_numpy(np.float64)
        low, middle, high = np.quantile(numbers, (0.05, 0.5, 0.95))
        spread = (high - low) / 3 or np.ptp(numbers) or 1
        return {"mean": float(middle), "std": float(f"{spread:.4g}")}
    if column.type == "category":
        counts = Counter(scalars.to_name(cell).strip() for cell in cells)
        commonest_spelling = {
            fold(name): name for name, _ in reversed(counts.most_common(MAX_CATEGORY_VALUES))
        }
        column.values = sorted(commonest_spelling.values())
        return {"encoding": "one-hot"}
    return {}


def warn_of_leaks(
    frame: pd.DataFrame,
    columns: Sequence[InferredColumn],
    labels: NDArray[Any],
    random: np.random.Generator,
) -> None:
    """Warn about each column from which a decision tree predicts the label almost perfectly."""
    rows = random.permutation(len(frame))[:LEAK_ROWS]
    sample, labels, are_classes = frame.iloc[rows], labels[rows], labels.dtype.kind == "i"
    truth = labels[1::2]

    def error(guess: Any) -> float:
        return float(np.mean(guess != truth if are_classes else (guess - truth) ** 2))

    baseline_error = error(np.bincount(labels).argmax() if are_classes else labels.mean())
    for column in (c for c in columns if c.in_model and c.type != "vector"):
        values = np.clip(column.numbers(sample), -1e38, 1e38)
        tree = (DecisionTreeClassifier if are_classes else DecisionTreeRegressor)(
            max_leaf_nodes=256
        )
        if (
            error(tree.fit(values[::2], labels[::2]).predict(values[1::2]))
            < LEAK_ERROR_SHARE * baseline_error
        ):
            log.warning(
                "%r alone predicts the label almost perfectly, so it may be a leak; drop it, "
                "unless it is known before the decision is made",
                column.name,
            )
