"""The records that a bundle tests itself on: like the sample's, and none of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from laya_plugins.build.pack import probes
from laya_plugins.build.pack.columns import InferredColumn
from laya_plugins.build.pack.source import Frame, Predictions
from shared_core.toolkit.bundles import self_test
from shared_core.toolkit.records import scalars

RECORDS = 32
MOST_NUMBERS = 100_000
GAP_SHARE = 0.3
"""In every second record. The others still count when the user gives the features defaults."""

_WORDS = """my card order refund payment account login please help why where is was not never late
broken thanks great terrible free win call now cancel 请问 退款 订单 酒店 谢谢 不""".split()  # noqa: SIM905


def records(
    frame: Frame, columns: Sequence[InferredColumn], ask: probes.Ask
) -> tuple[Frame, Predictions] | None:
    """With the original's answers. It may refuse some, or even all."""
    random = np.random.default_rng(0)
    inputs = [column for column in columns if column.in_model]
    count = max(4, min(RECORDS, MOST_NUMBERS // sum(column.size for column in inputs)))
    rows = frame.iloc[random.integers(len(frame), size=2 * count)].reset_index(drop=True)
    for column in inputs:
        cells = _values(column, frame, len(rows), random)
        if column.optional and column.type not in ("text", "vector"):
            is_gap = (random.random(len(cells)) < GAP_SHARE) & (np.arange(len(cells)) % 2 > 0)
            cells = [column.gap if gap else cell for cell, gap in zip(cells, is_gap, strict=True)]
        rows[column.name] = probes.like(frame[column.name], cells)
    if all(column.type != "vector" for column in inputs):
        names = [column.name for column in inputs]
        hashes = [
            pd.util.hash_pandas_object(f[names].astype(str), index=False) for f in (rows, frame)
        ]
        rows = rows[~hashes[0].isin(hashes[1])]
    rows = rows[:count].reset_index(drop=True)
    if len(rows) and not _is_answered(rows, ask):
        rows = rows[[_is_answered(rows[at : at + 1], ask) for at in range(len(rows))]]
    answered = probes.finite(rows, ask(rows)) if len(rows) else None
    return answered if answered and len(answered[0]) else None


def _is_answered(rows: Frame, ask: probes.Ask) -> bool:
    try:
        ask(rows)
    except Exception:
        return False
    return True


def _values(
    column: InferredColumn, frame: Frame, count: int, random: np.random.Generator
) -> list[Any]:
    if column.type == "text":
        words = column.words or _WORDS
        chosen = (random.integers(len(words), size=random.integers(1, 9)) for _ in range(count))
        return [" ".join(words[at] for at in positions) for positions in chosen]
    if column.type in ("category", "bool"):
        listed = column.values or [False, True]
        return [listed[at] for at in random.integers(len(listed), size=count)]
    known = column.numbers(frame[:2000])
    known = np.where(np.isnan(known), np.nan_to_num(np.fmin.reduce(known)), known)
    low, high = np.quantile(known, (0.02, 0.98), axis=0)
    values = np.take_along_axis(known, random.integers(len(known), size=(count, column.size)), 0)
    spread = np.where(high > low, high - low, np.maximum(np.abs(high), 1))
    moved = (values + spread * random.uniform(-0.05, 0.05, values.shape)).clip(low, high)
    digits = 2 - np.floor(np.log10(spread))  # so few that no value of the user's shows
    digits = np.where((known % 1 == 0).all(axis=0), np.minimum(digits, 0), digits)
    rounded = np.where(values == 0, 0, (moved * 10**digits).round() / 10**digits)
    return probes.representable(rounded, column, frame)


def known_answers(
    rows: Frame,
    columns: Sequence[InferredColumn],
    scores: Any,
    tolerance: Any,
    threshold: float | None,
) -> self_test.KnownAnswers:
    inputs = [column for column in columns if column.in_model]
    cells = [[_plain(cell, column) for cell in rows[column.name].tolist()] for column in inputs]
    return self_test.KnownAnswers(
        self_test.FORMAT,
        [column.name for column in inputs],
        [list(record) for record in zip(*cells, strict=True)],
        [[float(f"{score:.8g}") for score in row] for row in scores],
        list(map(float, tolerance)),
        threshold=threshold,
    )


def _plain(cell: Any, column: InferredColumn) -> Any:
    if column.type == "vector":
        return [float(str(number)) for number in cell]  # the shortest that is the same in FP32
    if not isinstance(cell, str) and scalars.is_missing(cell):
        return None
    return cell.item() if isinstance(cell, np.generic) else cell
