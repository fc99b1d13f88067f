"""Generates the self-test's records, which resemble the sample's rows but copy none of them."""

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
MAX_NUMBERS = 100_000
MISSING_SHARE = 0.3
"""The chance of a missing value, in every second record. The other records are complete, so the
self-test can still use them if the user gives the features defaults.
"""

_WORDS = """my card order refund payment account login please help why where is was not never late
broken thanks great terrible free win call now cancel 请问 退款 订单 酒店 谢谢 不""".split()  # noqa: SIM905


def records(
    frame: Frame, columns: Sequence[InferredColumn], predict: probes.Predict
) -> tuple[Frame, Predictions] | None:
    """Return synthetic records and the original's predictions for them.

    Records that the original rejects are left out. The result is `None` if no record remains.
    """
    random = np.random.default_rng(0)
    inputs = [column for column in columns if column.in_model]
    count = max(4, min(RECORDS, MAX_NUMBERS // sum(column.size for column in inputs)))
    rows = frame.iloc[random.integers(len(frame), size=2 * count)].reset_index(drop=True)
    for column in inputs:
        cells = _random_values(column, frame, len(rows), random)
        if column.optional and column.type not in ("text", "vector"):
            missing_mask = (random.random(len(cells)) < MISSING_SHARE) & (
                np.arange(len(cells)) % 2 > 0
            )
            cells = [
                column.missing_value if is_missing else cell
                for cell, is_missing in zip(cells, missing_mask, strict=True)
            ]
        rows[column.name] = probes.with_dtype_of(frame[column.name], cells)
    if all(column.type != "vector" for column in inputs):
        names = [column.name for column in inputs]
        hashes = [
            pd.util.hash_pandas_object(f[names].astype(str), index=False) for f in (rows, frame)
        ]
        rows = rows[~hashes[0].isin(hashes[1])]
    rows = rows[:count].reset_index(drop=True)
    if len(rows) and not _is_accepted(rows, predict):
        rows = rows[[_is_accepted(rows[index : index + 1], predict) for index in range(len(rows))]]
    answered = probes.drop_non_finite(rows, predict(rows)) if len(rows) else None
    return answered if answered and len(answered[0]) else None


def _is_accepted(rows: Frame, predict: probes.Predict) -> bool:
    try:
        predict(rows)
    except Exception:
        return False
    return True


def _random_values(
    column: InferredColumn, frame: Frame, count: int, random: np.random.Generator
) -> list[Any]:
    if column.type == "text":
        words = column.words or _WORDS
        chosen = (random.integers(len(words), size=random.integers(1, 9)) for _ in range(count))
        return [" ".join(words[index] for index in positions) for positions in chosen]
    if column.type in ("category", "bool"):
        choices = column.values or [False, True]
        return [choices[index] for index in random.integers(len(choices), size=count)]
    observed = column.numbers(frame[:2000])
    observed = np.where(np.isnan(observed), np.nan_to_num(np.fmin.reduce(observed)), observed)
    low, high = np.quantile(observed, (0.02, 0.98), axis=0)
    values = np.take_along_axis(
        observed, random.integers(len(observed), size=(count, column.size)), 0
    )
    spread = np.where(high > low, high - low, np.maximum(np.abs(high), 1))
    jittered = (values + spread * random.uniform(-0.05, 0.05, values.shape)).clip(low, high)
    digits = 2 - np.floor(np.log10(spread))  # few digits, so no real value is revealed
    digits = np.where((observed % 1 == 0).all(axis=0), np.minimum(digits, 0), digits)
    rounded = np.where(values == 0, 0, (jittered * 10**digits).round() / 10**digits)
    return probes.representable(rounded, column, frame)


def known_answers(
    rows: Frame,
    columns: Sequence[InferredColumn],
    scores: Any,
    tolerance: Any,
    threshold: float | None,
) -> self_test.KnownAnswers:
    """Build the contents of the self-test file from records and their expected scores."""
    inputs = [column for column in columns if column.in_model]
    cells = [
        [_to_json_value(cell, column) for cell in rows[column.name].tolist()] for column in inputs
    ]
    return self_test.KnownAnswers(
        self_test.FORMAT,
        [column.name for column in inputs],
        [list(record) for record in zip(*cells, strict=True)],
        [[float(f"{score:.8g}") for score in row] for row in scores],
        list(map(float, tolerance)),
        threshold=threshold,
    )


def _to_json_value(cell: Any, column: InferredColumn) -> Any:
    if column.type == "vector":
        return [float(str(number)) for number in cell]  # the shortest decimal for each FP32 value
    if not isinstance(cell, str) and scalars.is_missing(cell):
        return None
    return cell.item() if isinstance(cell, np.generic) else cell
