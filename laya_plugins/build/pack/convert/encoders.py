"""Converters for imputers and category encoders."""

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
from laya_plugins.build.pack.convert.inputs import MISSING, RawColumn
from laya_plugins.build.pack.graph import Tensor, Unconvertible, join
from shared_core.toolkit.records import UNLISTED_PLACEHOLDER

log = logging.getLogger("laya_plugins")


def imputer(step: Any, features: Features) -> Features:
    """Convert a `SimpleImputer`. On raw columns, the replacement is recorded and applied later."""
    fills, missing_marker = step.statistics_, step.missing_values
    if features.is_fp32:
        fills = fills.astype(np.float32)
    origins, positions = list(features.origins), features.positions.copy()
    computed = []
    for index, fill in enumerate(fills.tolist()):
        if not (raw := features.raw(index)):
            computed.append(index)
        elif not pd.isna(missing_marker):
            origins[index] = RawColumn(raw.column, {missing_marker: fill, **raw.replaced})
        else:
            raw.column.missing_value = None if missing_marker is None else raw.column.missing_value
            origins[index] = RawColumn(
                raw.column, {MISSING: fill, **raw.replaced}, fills_none=missing_marker is None
            )
    if computed:
        x = features[computed].numbers()
        filled = _is_missing(x, missing_marker).equals(1).where(fills[computed], x)
        for position, index in enumerate(computed):
            origins[index], positions[index] = filled, position
    output = dataclasses.replace(features, origins=origins, positions=positions)
    output = output[fills == fills]  # the imputer drops columns that were always missing
    if step.add_indicator and len(step.indicator_.features_):
        output = Features.joined([output, indicator(step.indicator_, features)], features.is_sparse)
    is_converted = step.strategy in ("mean", "median") and not features.is_fp32
    dtype = np.dtype(np.float64) if is_converted else features.dtype
    return dataclasses.replace(output, dtypes=np.full(len(output), dtype.char))


def indicator(step: Any, features: Features) -> Features:
    """Convert a `MissingIndicator`."""

    def is_missing(index: int) -> Tensor:
        if features.dtypes[index] != "O" or not features.raw(index):
            return _is_missing(features[index].numbers(), step.missing_values)
        if pd.isna(step.missing_values):
            return features.look_up(index, [], [0, 1])
        return features.look_up(index, [step.missing_values], [1, 0, 0])

    flags = join([is_missing(index) for index in step.features_.tolist()])
    return features.computed(flags, features.is_sparse, np.bool_)


def _is_missing(x: Tensor, missing: Any) -> Tensor:
    return x.if_missing(1, 0) if pd.isna(missing) else x.equals(missing).as_number()


def encoder(step: Any, features: Features) -> Features:
    """Convert a scikit-learn encoder, which lists its known values in `categories_`."""
    known, missing_values = [], []
    for index, categories in enumerate(step.categories_):
        values = categories.tolist()
        missing_markers = [value for value in values if pd.isna(value)]
        if len(missing_markers) > 1:
            raise Unconvertible(
                f"an encoder that distinguishes the missing values {missing_markers}"
            )
        if (column := features.column(index)) and missing_markers:
            column.missing_value = missing_markers[0]
        if not all(isinstance(v, str | int | float) or pd.isna(v) for v in values) or (
            categories.dtype.kind in "mM"
        ):
            raise Unconvertible("an encoder of values that are neither strings nor numbers")
        known.append([value for value in values if not pd.isna(value)])
        missing_values.append(
            missing_markers[0] if missing_markers else column.missing_value if column else np.nan
        )
    return _tabulate(step, features, known, missing_values)


def other_encoder(step: Any, features: Features) -> Features:
    """Convert any other step that reads only categories, using the values in the sample."""
    columns = [column for index in range(len(features)) if (column := features.column(index))]
    output = _tabulate(
        step, features, [c.values for c in columns], [c.missing_value for c in columns]
    )
    log.warning(
        "%s does not list the categories that it knows, so any that the sample lacks will count "
        "as unlisted; pack with a sample that has them all",
        type(step).__name__,
    )
    return output


def _tabulate(
    step: Any, features: Features, known: Sequence[Sequence[Any]], missing_values: Sequence[Any]
) -> Features:
    """Convert an encoder to a lookup table for each column.

    The tables are filled by running the encoder on each value, so this works with any options.
    """
    baseline_row = [
        values[0] if values else missing_value
        for values, missing_value in zip(known, missing_values, strict=True)
    ]
    result = _transform(step, [baseline_row])
    baseline = _to_table(result)
    tensors, order = [], list[int]()
    for index, values in enumerate(known):
        encode = partial(_encode_values, step, baseline_row, index)
        is_text = not values or isinstance(values[0], str)
        parts, is_rejected = [encode(values)] if values else [], []
        for special_value in (
            UNLISTED_PLACEHOLDER if is_text else min(values) - 1,
            missing_values[index],
        ):
            parts.append(baseline)
            is_rejected.append(True)
            with contextlib.suppress(ValueError, TypeError):
                parts[-1], is_rejected[-1] = encode([special_value]), False
        table = sparse.vstack(parts, "csr")
        changes = table - baseline[np.zeros(table.shape[0], int)]
        columns = np.unique(changes.nonzero()[1]).tolist()
        if set(columns) & set(order):
            raise Unconvertible(f"{type(step).__name__}, which combines categories")
        if columns:
            is_ordinal = isinstance(step, preprocessing.OrdinalEncoder)
            tensors.append(
                _look_up(features, index, values, table[:, columns], is_rejected, is_ordinal)
            )
            order += columns
        else:
            tensors += [features.look_up(index, values, np.zeros(len(values) + 2))]
            order.append(-1)
    if constant_columns := sorted(set(range(baseline.shape[1])) - set(order)):
        tensors.append(tensors[0].constant(_dense(baseline[:, constant_columns])[0]))
    order += constant_columns
    in_order = join(tensors)[np.argsort(order)[order.count(-1) :]]
    dtype = np.result_type(*result.dtypes) if hasattr(result, "dtypes") else result.dtype
    return features.computed(in_order, sparse.issparse(result), dtype)


def _look_up(
    features: Features,
    index: int,
    known: Sequence[Any],
    table: Any,
    is_rejected: Sequence[bool],
    is_ordinal: bool,
) -> Tensor:
    """Look up one column's table. An unknown or missing value that the encoder rejects gives zeros,
    or -1 for an ordinal encoder.
    """
    rejected_rows = len(known) + np.flatnonzero(is_rejected)
    if not is_ordinal and (table.data == 1).all() and np.diff(table.indptr).max() <= 1:
        hot_columns = table @ np.arange(1, table.shape[1] + 1) - 1
        hot_columns[rejected_rows] = -1
        return (
            features.look_up(index, known, hot_columns)
            .equals(np.arange(table.shape[1]))
            .as_number()
        )
    rows = _dense(table)
    rows[rejected_rows] = -1 if is_ordinal else 0
    return features.look_up(index, known, rows)


def _encode_values(step: Any, baseline_row: list[Any], index: int, values: Sequence[Any]) -> Any:
    return _to_table(
        _transform(
            step, [[*baseline_row[:index], value, *baseline_row[index + 1 :]] for value in values]
        )
    )


def _transform(step: Any, rows: list[list[Any]]) -> Any:
    names = getattr(step, "feature_names_in_", None)
    step_input = (
        np.array(rows, object) if names is None else pd.DataFrame(rows, columns=names, dtype=object)
    )
    with warnings.catch_warnings(action="ignore"):
        return step.transform(step_input)


_NAN = -1.2345e300
"""Replaces NaN in a table, because subtracting equal entries must give 0."""


def _to_table(result: Any) -> Any:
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
