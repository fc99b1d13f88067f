"""Generates edge-case records that the sample may lack, where a conversion is most likely wrong.

Each probe is a row of the sample with one value changed, and keeps the sample's dtypes.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from laya_plugins.build.pack.columns import InferredColumn
from laya_plugins.build.pack.source import Frame, Predictions

Predict = Callable[[Frame], Predictions]
"""Runs the original model on some records."""
Change = tuple[InferredColumn, list[Any]]
"""A column and the values to try in it, each in a separate row."""

ROWS_PER_VALUE = 16
MAX_ROWS_PER_COLUMN = 4096
UNKNOWN = "a value that was never seen"

SEARCHES = 256
POINTS = 8
ROUNDS = 10
"""A search narrows to `POINTS ** -ROUNDS` of the distance between two values. That is finer than
FP32, but coarse enough that FP64 rounding, as in a matrix product, does not matter.
"""

_UNUSUAL_TEXTS = ["", " \t\n", "Ünï-Cödé ＦＵＬＬ İstanbul 退款 😀 it's 1,5  x_y", "a"]


def unusual_values(
    frame: Frame, columns: Sequence[InferredColumn], predict: Predict
) -> Iterator[tuple[Frame, Predictions]]:
    """Yield probes with every category, an unknown one, missing values and zeros.

    Each batch comes with the original's predictions. Probes that the original rejects are left out.
    """
    random = np.random.default_rng(0)
    inputs = [column for column in columns if column.in_model]
    for values_for in (_known_values, _unknown_values, _missing_values, _zero_values):
        changes = [(column, values_for(column, frame)) for column in inputs]
        yield from _predict_changes(
            frame, [change for change in changes if change[1]], predict, random
        )


def _known_values(column: InferredColumn, frame: Frame) -> list[Any]:
    if column.type == "text":
        texts = [text for text in frame[column.name][:4] if isinstance(text, str)]
        varied = [text.upper() + "  " + text[: len(text) // 2] for text in texts]
        return [*_UNUSUAL_TEXTS, *varied, " ".join(texts * 300)[:20_000]]
    return [False, True] if column.type == "bool" else list(column.values)


def _unknown_values(column: InferredColumn, frame: Frame) -> list[Any]:
    if column.type != "category":
        return []
    if all(isinstance(value, int) for value in column.manifest_values):
        return [max(column.values) + 1]
    return [UNKNOWN if isinstance(column.values[0], str) else max(column.values) + 1.5]


def _missing_values(column: InferredColumn, frame: Frame) -> list[Any]:
    if not column.optional or column.type == "text":
        return []
    return [np.full(column.size, np.nan) if column.type == "vector" else column.missing_value]


def _zero_values(column: InferredColumn, frame: Frame) -> list[Any]:
    if column.type == "vector":
        return [np.zeros(column.size, np.float32)]
    return [0] if column.type == "number" else []


def _predict_changes(
    frame: Frame, changes: Sequence[Change], predict: Predict, random: np.random.Generator
) -> Iterator[tuple[Frame, Predictions]]:
    """Predict all `changes` in one call. If the original rejects that, try each half in turn."""
    if not changes:
        return
    max_repeats = max(1, min(ROWS_PER_VALUE, MAX_ROWS_PER_COLUMN // len(changes)))
    repeats = [
        1 if column.type == "text" else max(1, min(max_repeats, MAX_ROWS_PER_COLUMN // len(values)))
        for column, values in changes
    ]
    sizes = [len(values) * times for (_, values), times in zip(changes, repeats, strict=True)]
    rows = frame.iloc[random.integers(len(frame), size=sum(sizes))].reset_index(drop=True)
    starts = np.cumsum([0, *sizes])
    for (column, values), times, start in zip(changes, repeats, starts, strict=False):
        cells = rows[column.name].tolist()
        cells[start : start + len(values) * times] = values * times
        rows[column.name] = with_dtype_of(frame[column.name], cells)
    try:
        predictions = predict(rows)
    except Exception:
        if len(changes) > 1:
            yield from _predict_changes(frame, changes[: len(changes) // 2], predict, random)
            yield from _predict_changes(frame, changes[len(changes) // 2 :], predict, random)
        return
    yield drop_non_finite(rows, predictions)


def drop_non_finite(rows: Frame, predictions: Predictions) -> tuple[Frame, Predictions]:
    """Drop the rows for which the original's scores are NaN or infinite."""
    is_finite = (
        slice(None) if predictions.scores is None else np.isfinite(predictions.scores).all(axis=1)
    )
    return rows[is_finite].reset_index(drop=True), predictions.rows(is_finite)


def with_dtype_of(column: pd.Series, cells: Sequence[Any]) -> pd.Series:
    """Return `cells` in the dtype of `column` if they fit it, and else in an inferred dtype."""
    dtype, untyped = column.dtype, pd.Series(list(cells), dtype=object)
    if isinstance(dtype, pd.CategoricalDtype):
        categories = dict.fromkeys([*dtype.categories, *untyped.dropna()])
        dtype = pd.CategoricalDtype(list(categories), dtype.ordered)
    with contextlib.suppress(ValueError, TypeError, OverflowError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        typed = untyped.astype(dtype)
        if dtype.kind not in "iub" or typed.astype(object).equals(untyped):
            return typed
    return untyped.infer_objects()


def across_splits(
    frame: Frame, columns: Sequence[InferredColumn], predict: Predict, margin: float
) -> Iterator[tuple[Frame, Predictions]]:
    """Yield pairs of nearly equal records that lie on opposite sides of a tree split.

    The splits are found by searching the original's predictions, so they do not depend on how we
    parsed the model. Each search moves one number of a row towards its value in another row, until
    the prediction jumps. The pair is then moved apart by `margin`, which is a share of the distance
    between the two values.
    """
    random = np.random.default_rng(0)
    numeric = [c for c in columns if c.in_model and c.type in ("number", "vector")]
    if not numeric:
        return
    count = max(8, min(SEARCHES, 200_000 // max(column.size for column in numeric)))
    segments = _SearchSegments(frame, numeric, 4 * count, random)
    ends = _output_matrix(
        predict(
            segments.records_at(np.arange(len(segments)), np.tile([0.0, 1.0], (len(segments), 1)))
        )
    )
    jumps = np.abs(ends[::2] - ends[1::2]).max(axis=1)
    if not len(chosen := np.flatnonzero(jumps > 0)[:count]):
        return
    searches = np.arange(len(chosen))
    low, high = np.zeros(len(chosen)), np.ones(len(chosen))
    for _ in range(ROUNDS):
        steps = np.sort(np.arange(1, POINTS) + random.uniform(-0.1, 0.1, POINTS - 1)) / POINTS
        points = np.column_stack([low, low[:, None] + (high - low)[:, None] * steps, high])
        outputs = _output_matrix(predict(segments.records_at(chosen, points))).reshape(
            len(chosen), POINTS + 1, -1
        )
        largest_jump = np.abs(np.diff(outputs, axis=1)).max(axis=2).argmax(axis=1)
        low, high = points[searches, largest_jump], points[searches, largest_jump + 1]
    rows = segments.records_at(chosen, np.column_stack([low - margin, high + margin]).clip(0, 1))
    yield drop_non_finite(rows, predict(rows))


def _output_matrix(predictions: Predictions) -> Any:
    """Return the predictions as a finite matrix, so that two rows can be subtracted."""
    outputs: Any = predictions.predicted if predictions.scores is None else predictions.scores
    return np.nan_to_num(outputs.astype(np.float64).reshape(len(outputs), -1))


class _SearchSegments:
    """Segments to search along. Each moves one column of a sample row to another row's value."""

    def __init__(
        self,
        frame: Frame,
        columns: Sequence[InferredColumn],
        count: int,
        random: np.random.Generator,
    ) -> None:
        self._frame, self._columns = frame, columns
        self._start_rows, self._end_rows = random.integers(len(frame), size=(2, count))
        self._varied_columns = random.integers(len(columns), size=count)

    def __len__(self) -> int:
        return len(self._start_rows)

    def records_at(self, segments: Any, points: Any) -> Frame:
        """Return a record for each of `points`, `[segments, n]`, which run from 0 to 1."""
        segments, points = np.repeat(segments, points.shape[1]), points.ravel()
        rows = self._frame.iloc[self._start_rows[segments]].reset_index(drop=True)
        for column_index in np.unique(self._varied_columns[segments]):
            column, moved = (
                self._columns[column_index],
                np.flatnonzero(self._varied_columns[segments] == column_index),
            )
            cells = self._frame[[column.name]]
            start = column.numbers(cells.iloc[self._start_rows[segments[moved]]])
            end = column.numbers(cells.iloc[self._end_rows[segments[moved]]])
            values = np.where(np.isnan(end), start, start + (end - start) * points[moved, None])
            changed = rows[column.name].tolist()
            for row, value in zip(moved, representable(values, column, cells), strict=True):
                changed[row] = value
            rows[column.name] = with_dtype_of(cells[column.name], changed)
        return rows


def representable(values: Any, column: InferredColumn, frame: Frame) -> list[Any]:
    """Convert `[rows, size]` values to cells that both the sample's dtype and a bundle can hold."""
    if column.type == "vector":
        return list(values.astype(np.float32))
    dtype = frame[column.name].dtype
    is_whole = dtype.kind in "iu" or isinstance(dtype, pd.CategoricalDtype)
    return list((values.round() if is_whole else values)[:, 0].tolist())
