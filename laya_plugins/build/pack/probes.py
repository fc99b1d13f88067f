"""Records that a sample may lack, on which a conversion is likeliest to go wrong.

Each is a row of the sample with one value changed, and keeps the sample's dtypes.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from laya_plugins.build.pack.columns import InferredColumn
from laya_plugins.build.pack.source import Frame, Predictions

Ask = Callable[[Frame], Predictions]
"""Calls the original."""
Change = tuple[InferredColumn, list[Any]]
"""Values to try in a column, each in a row of its own."""

ROWS_A_VALUE = 16
MOST_ROWS_A_COLUMN = 4096
UNKNOWN = "a value that was never seen"

SEARCHES = 256
POINTS = 8
ROUNDS = 10
"""A search narrows to `POINTS ** -ROUNDS` of the gap between two values. That is finer than FP32,
and coarse enough that FP64's own rounding, as in a matrix product, does not matter."""

_TEXTS = ["", " \t\n", "Ünï-Cödé ＦＵＬＬ İstanbul 退款 😀 it's 1,5  x_y", "a"]


def unusual_values(
    frame: Frame, columns: Sequence[InferredColumn], ask: Ask
) -> Iterator[tuple[Frame, Predictions]]:
    """Every category, an unknown one, gaps and zeros; less those that the original refuses."""
    random = np.random.default_rng(0)
    inputs = [column for column in columns if column.in_model]
    for values_for in (_known, _unknown, _gaps, _zeros):
        changes = [(column, values_for(column, frame)) for column in inputs]
        yield from _answered(frame, [change for change in changes if change[1]], ask, random)


def _known(column: InferredColumn, frame: Frame) -> list[Any]:
    if column.type == "text":
        texts = [text for text in frame[column.name][:4] if isinstance(text, str)]
        varied = [text.upper() + "  " + text[: len(text) // 2] for text in texts]
        return [*_TEXTS, *varied, " ".join(texts * 300)[:20_000]]
    return [False, True] if column.type == "bool" else list(column.values)


def _unknown(column: InferredColumn, frame: Frame) -> list[Any]:
    if column.type != "category":
        return []
    if all(isinstance(value, int) for value in column.listed):
        return [max(column.values) + 1]
    return [UNKNOWN if isinstance(column.values[0], str) else max(column.values) + 1.5]


def _gaps(column: InferredColumn, frame: Frame) -> list[Any]:
    if not column.optional or column.type == "text":
        return []
    return [np.full(column.size, np.nan) if column.type == "vector" else column.gap]


def _zeros(column: InferredColumn, frame: Frame) -> list[Any]:
    if column.type == "vector":
        return [np.zeros(column.size, np.float32)]
    return [0] if column.type == "number" else []


def _answered(
    frame: Frame, changes: Sequence[Change], ask: Ask, random: np.random.Generator
) -> Iterator[tuple[Frame, Predictions]]:
    """All in one call or, if the original refuses that, each half in turn."""
    if not changes:
        return
    most = max(1, min(ROWS_A_VALUE, MOST_ROWS_A_COLUMN // len(changes)))
    repeats = [
        1 if column.type == "text" else max(1, min(most, MOST_ROWS_A_COLUMN // len(values)))
        for column, values in changes
    ]
    sizes = [len(values) * times for (_, values), times in zip(changes, repeats, strict=True)]
    rows = frame.iloc[random.integers(len(frame), size=sum(sizes))].reset_index(drop=True)
    starts = np.cumsum([0, *sizes])
    for (column, values), times, start in zip(changes, repeats, starts, strict=False):
        cells = rows[column.name].tolist()
        cells[start : start + len(values) * times] = values * times
        rows[column.name] = like(frame[column.name], cells)
    try:
        answers = ask(rows)
    except Exception:
        if len(changes) > 1:
            yield from _answered(frame, changes[: len(changes) // 2], ask, random)
            yield from _answered(frame, changes[len(changes) // 2 :], ask, random)
        return
    yield finite(rows, answers)


def finite(rows: Frame, answers: Predictions) -> tuple[Frame, Predictions]:
    """Without the rows that the original has no scores for."""
    kept = slice(None) if answers.scores is None else np.isfinite(answers.scores).all(axis=1)
    return rows[kept].reset_index(drop=True), answers.rows(kept)


def like(column: pd.Series, cells: Sequence[Any]) -> pd.Series:
    """`cells` in the dtype of `column`, if that holds them as they are."""
    dtype, given = column.dtype, pd.Series(list(cells), dtype=object)
    if isinstance(dtype, pd.CategoricalDtype):
        categories = dict.fromkeys([*dtype.categories, *given.dropna()])
        dtype = pd.CategoricalDtype(list(categories), dtype.ordered)
    with contextlib.suppress(ValueError, TypeError, OverflowError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        typed = given.astype(dtype)
        if dtype.kind not in "iub" or typed.astype(object).equals(given):
            return typed
    return given.infer_objects()


def across_splits(
    frame: Frame, columns: Sequence[InferredColumn], ask: Ask, margin: float
) -> Iterator[tuple[Frame, Predictions]]:
    """Pairs of records that are all but equal, and on either side of a split.

    The splits are found by searching the original's own answers, and so owe nothing to our reading
    of it. Each search moves one number of a row towards another row's, to where the answer jumps.
    The pair is then moved apart by `margin`, as a share of that way.
    """
    random = np.random.default_rng(0)
    numeric = [c for c in columns if c.in_model and c.type in ("number", "vector")]
    if not numeric:
        return
    count = max(8, min(SEARCHES, 200_000 // max(column.size for column in numeric)))
    lines = _Lines(frame, numeric, 4 * count, random)
    ends = _signature(ask(lines.at(np.arange(len(lines)), np.tile([0.0, 1.0], (len(lines), 1)))))
    jumps = np.abs(ends[::2] - ends[1::2]).max(axis=1)
    if not len(chosen := np.flatnonzero(jumps > 0)[:count]):
        return
    each = np.arange(len(chosen))
    low, high = np.zeros(len(chosen)), np.ones(len(chosen))
    for _ in range(ROUNDS):
        steps = np.sort(np.arange(1, POINTS) + random.uniform(-0.1, 0.1, POINTS - 1)) / POINTS
        points = np.column_stack([low, low[:, None] + (high - low)[:, None] * steps, high])
        found = _signature(ask(lines.at(chosen, points))).reshape(len(chosen), POINTS + 1, -1)
        widest = np.abs(np.diff(found, axis=1)).max(axis=2).argmax(axis=1)
        low, high = points[each, widest], points[each, widest + 1]
    rows = lines.at(chosen, np.column_stack([low - margin, high + margin]).clip(0, 1))
    yield finite(rows, ask(rows))


def _signature(answers: Predictions) -> Any:
    given: Any = answers.picks if answers.scores is None else answers.scores
    return np.nan_to_num(given.astype(np.float64).reshape(len(given), -1))


class _Lines:
    """Each runs from a row of the sample to the same row with another's value in one column."""

    def __init__(
        self,
        frame: Frame,
        columns: Sequence[InferredColumn],
        count: int,
        random: np.random.Generator,
    ) -> None:
        self._frame, self._columns = frame, columns
        self._rows, self._others = random.integers(len(frame), size=(2, count))
        self._moved = random.integers(len(columns), size=count)

    def __len__(self) -> int:
        return len(self._rows)

    def at(self, lines: Any, points: Any) -> Frame:
        """A record for each of `points`, `[lines, n]`, which go from 0 at the start to 1."""
        lines, points = np.repeat(lines, points.shape[1]), points.ravel()
        rows = self._frame.iloc[self._rows[lines]].reset_index(drop=True)
        for at in np.unique(self._moved[lines]):
            column, moved = self._columns[at], np.flatnonzero(self._moved[lines] == at)
            cells = self._frame[[column.name]]
            start = column.numbers(cells.iloc[self._rows[lines[moved]]])
            end = column.numbers(cells.iloc[self._others[lines[moved]]])
            values = np.where(np.isnan(end), start, start + (end - start) * points[moved, None])
            changed = rows[column.name].tolist()
            for row, value in zip(moved, representable(values, column, cells), strict=True):
                changed[row] = value
            rows[column.name] = like(cells[column.name], changed)
        return rows


def representable(values: Any, column: InferredColumn, frame: Frame) -> list[Any]:
    """`[rows, size]`, as cells that both the sample's dtype and a bundle can hold."""
    if column.type == "vector":
        return list(values.astype(np.float32))
    dtype = frame[column.name].dtype
    is_whole = dtype.kind in "iu" or isinstance(dtype, pd.CategoricalDtype)
    return list((values.round() if is_whole else values)[:, 0].tolist())
