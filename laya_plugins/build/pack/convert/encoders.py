"""Imputers, and encoders of categories."""

import contextlib
import dataclasses
import logging
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn import impute, preprocessing

from laya_plugins.build.pack.convert.features import Features
from laya_plugins.build.pack.convert.inputs import GAP, Raw
from laya_plugins.build.pack.graph import Tensor, Unconvertible, join
from shared_core.toolkit.records import NONE_OF_THEM

log = logging.getLogger("laya_plugins")


def imputer(step: Any, features: Features) -> Features:
    fills, old = step.statistics_, step.missing_values
    if features.is_single:
        fills = fills.astype(np.float32)
    origins, positions = list(features.origins), features.positions.copy()
    computed = []
    for at, fill in enumerate(fills.tolist()):
        if not (raw := features.raw(at)):
            computed.append(at)
        elif not pd.isna(old):
            origins[at] = Raw(raw.column, {old: fill, **raw.replaced})
        else:
            raw.column.gap = None if old is None else raw.column.gap
            origins[at] = Raw(raw.column, {GAP: fill, **raw.replaced}, fills_none=old is None)
    if computed:
        x = features[computed].numbers()
        filled = _is_missing(x, old).equals(1).where(fills[computed], x)
        for position, at in enumerate(computed):
            origins[at], positions[at] = filled, position
    made = dataclasses.replace(features, origins=origins, positions=positions)
    made = made[fills == fills]  # it drops a column that was always missing
    if step.add_indicator and len(step.indicator_.features_):
        made = Features.joined([made, indicator(step.indicator_, features)], features.is_sparse)
    is_converted = step.strategy in ("mean", "median") and not features.is_single
    dtype = np.dtype(np.float64) if is_converted else features.dtype
    return dataclasses.replace(made, dtypes=np.full(len(made), dtype.char))


def indicator(step: Any, features: Features) -> Features:
    def is_missing(at: int) -> Tensor:
        if features.dtypes[at] != "O" or not features.raw(at):
            return _is_missing(features[at].numbers(), step.missing_values)
        if pd.isna(step.missing_values):
            return features.look_up(at, [], [0, 1])
        return features.look_up(at, [step.missing_values], [1, 0, 0])

    marks = join([is_missing(at) for at in step.features_.tolist()])
    return features.computed(marks, features.is_sparse, np.bool_)


def _is_missing(x: Tensor, missing: Any) -> Tensor:
    return x.if_missing(1, 0) if pd.isna(missing) else x.equals(missing).as_number()


def encoder(step: Any, features: Features) -> Features:
    """One of scikit-learn's, which lists the values that it knows."""
    known, gaps = [], []
    for at, categories in enumerate(step.categories_):
        values = categories.tolist()
        spellings = [value for value in values if pd.isna(value)]
        if len(spellings) > 1:
            raise Unconvertible(f"an encoder that tells the missing values {spellings} apart")
        if (column := features.column(at)) and spellings:
            column.gap = spellings[0]
        if not all(isinstance(v, str | int | float) or pd.isna(v) for v in values) or (
            categories.dtype.kind in "mM"
        ):
            raise Unconvertible("an encoder of values that are neither strings nor numbers")
        known.append([value for value in values if not pd.isna(value)])
        gaps.append(spellings[0] if spellings else column.gap if column else np.nan)
    return _tabulate(step, features, known, gaps)


def other_encoder(step: Any, features: Features) -> Features:
    """Any other step over categories alone, which can be asked only about the sample's values."""
    columns = [column for at in range(len(features)) if (column := features.column(at))]
    made = _tabulate(step, features, [c.values for c in columns], [c.gap for c in columns])
    log.warning(
        "%s does not list the categories that it knows, so any that the sample lacks will count "
        "as unlisted; pack with a sample that has them all",
        type(step).__name__,
    )
    return made


def _tabulate(
    step: Any, features: Features, known: Sequence[Sequence[Any]], gaps: Sequence[Any]
) -> Features:
    """An encoder is a table for each column, which asking it fills in, whatever its options."""
    first = [values[0] if values else gap for values, gap in zip(known, gaps, strict=True)]
    result = _transform(step, [first])
    usual = _table(result)
    tensors, order = [], list[int]()
    for at, values in enumerate(known):
        ask = partial(_with_values, step, first, at)
        is_text = not values or isinstance(values[0], str)
        parts, refused = [ask(values)] if values else [], []
        for odd in (NONE_OF_THEM if is_text else min(values) - 1, gaps[at]):
            parts.append(usual)
            refused.append(True)
            with contextlib.suppress(ValueError, TypeError):
                parts[-1], refused[-1] = ask([odd]), False
        table = sparse.vstack(parts, "csr")
        changes = table - usual[np.zeros(table.shape[0], int)]
        columns = np.unique(changes.nonzero()[1]).tolist()
        if set(columns) & set(order):
            raise Unconvertible(f"{type(step).__name__}, which combines categories")
        if columns:
            is_ordinal = isinstance(step, preprocessing.OrdinalEncoder)
            tensors.append(_look_up(features, at, values, table[:, columns], refused, is_ordinal))
            order += columns
        else:
            tensors += [features.look_up(at, values, np.zeros(len(values) + 2))]
            order.append(-1)
    if fixed := sorted(set(range(usual.shape[1])) - set(order)):
        tensors.append(tensors[0].constant(_dense(usual[:, fixed])[0]))
    order += fixed
    in_order = join(tensors)[np.argsort(order)[order.count(-1) :]]
    dtype = np.result_type(*result.dtypes) if hasattr(result, "dtypes") else result.dtype
    return features.computed(in_order, sparse.issparse(result), dtype)


def _look_up(
    features: Features,
    at: int,
    known: Sequence[Any],
    table: Any,
    refused: Sequence[bool],
    is_ordinal: bool,
) -> Tensor:
    """An unknown value or a gap that the encoder refuses is none of its values: 0, or -1."""
    refused_rows = len(known) + np.flatnonzero(refused)
    if not is_ordinal and (table.data == 1).all() and np.diff(table.indptr).max() <= 1:
        hot = table @ np.arange(1, table.shape[1] + 1) - 1
        hot[refused_rows] = -1
        return features.look_up(at, known, hot).equals(np.arange(table.shape[1])).as_number()
    rows = _dense(table)
    rows[refused_rows] = -1 if is_ordinal else 0
    return features.look_up(at, known, rows)


def _with_values(step: Any, usual: list[Any], at: int, values: Sequence[Any]) -> Any:
    return _table(_transform(step, [[*usual[:at], value, *usual[at + 1 :]] for value in values]))


def _transform(step: Any, rows: list[list[Any]]) -> Any:
    names = getattr(step, "feature_names_in_", None)
    given = (
        np.array(rows, object) if names is None else pd.DataFrame(rows, columns=names, dtype=object)
    )
    with warnings.catch_warnings(action="ignore"):
        return step.transform(given)


_NAN = -1.2345e300
"""Stands for NaN in a table, where equal values must have a difference of 0."""


def _table(result: Any) -> Any:
    table = sparse.csr_array(result if sparse.issparse(result) else np.asarray(result, np.float64))
    table = table.astype(np.float64)
    table.data[np.isnan(table.data)] = _NAN
    table.eliminate_zeros()
    return table


def _dense(table: Any) -> Any:
    return np.where((rows := table.toarray()) == _NAN, np.nan, rows)


CONVERTERS: dict[type, Callable[[Any, Features], Features]] = {
    impute.SimpleImputer: imputer,
    impute.MissingIndicator: indicator,
    preprocessing.OneHotEncoder: encoder,
    preprocessing.OrdinalEncoder: encoder,
    preprocessing.TargetEncoder: encoder,
}
