"""Keeps tree splits exact after increasing functions of one column, such as a logarithm.

Our logarithm and the original's may differ in the last bit, and a tree's threshold often equals a
value that real records have. So each threshold is traced back through the original's function to
the raw value that crosses it, and that raw value decides the split.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import sklearn
from scipy import sparse, special
from sklearn import preprocessing

from laya_plugins.build.pack.convert.features import Features, MatrixProduct
from laya_plugins.build.pack.graph import Tensor, Unconvertible
from laya_plugins.build.pack.trees import Split, TreeEnsemble

SEARCH_LIMIT = 1e38

_FUNCTIONS = (np.log, np.log2, np.log10, np.log1p, np.exp, np.expm1, np.cbrt, np.tanh, np.arcsinh)
_INEXACT = (preprocessing.PowerTransformer, preprocessing.QuantileTransformer)
_SCALERS = (
    preprocessing.StandardScaler,
    preprocessing.RobustScaler,
    preprocessing.MinMaxScaler,
    preprocessing.MaxAbsScaler,
)


@dataclass(frozen=True, eq=False)
class MonotonicTensor(Tensor):
    """The graph's result of one or more increasing steps."""

    start: Tensor
    """The input of the first step."""
    original: Callable[[Any], Any]
    """Computes the same steps from `start` with the original library's code."""


def track_step(step: Any, before: Features, after: Features) -> Features:
    """Return `after`, marked as a `MonotonicTensor` if `step` starts or extends such steps."""
    func, first = getattr(step, "func", None), before.origins[0]
    starts = isinstance(step, _INEXACT) or func in (*_FUNCTIONS, special.expit)
    extends = (
        (starts or isinstance(step, _SCALERS))
        and isinstance(first, MonotonicTensor)
        and len(set(before.origins)) == 1
        and np.array_equal(before.positions, np.arange(first.width))
    )
    if not (starts or extends) or isinstance(after.origins[0], MatrixProduct):
        return after

    def original(x: Any) -> Any:
        x = first.original(x) if extends else x  # type: ignore[union-attr]
        if func:
            return np.where(after.dtypes == "f", func(x.astype(np.float32)), func(x))
        x = np.fmax(x, 1e-37) if getattr(step, "method", "") == "box-cox" else x
        x = x.astype(after.dtype)
        y = step.transform(sparse.csr_matrix(x)).toarray() if after.is_sparse else step.transform(x)
        return np.asarray(y, np.float64)

    result = after.numbers()
    start = first.start if extends else before.numbers()  # type: ignore[union-attr]
    curve = MonotonicTensor(result.builder, result.name, result.width, start, original)
    return replace(after, origins=[curve] * len(after), positions=np.arange(len(after)))


def align_with_splits(
    features: Features, ensemble: TreeEnsemble, rounds_to_fp32: bool, splits_at_values: bool = False
) -> Features:
    """Nudge monotonic features so that they fall on the original's side of every split.

    Trees that round their input to FP32 hide an FP64 error, so they need this only for FP32 data.
    `splits_at_values` says that the FP64 thresholds equal values in the training data.
    """
    _check_products(features, ensemble, splits_at_values)
    needed = {
        index
        for index, origin in enumerate(features.origins)
        if isinstance(origin, MonotonicTensor)
        and (features.dtypes[index] == "f" or not rounds_to_fp32)
    }
    thresholds: dict[Any, dict[int, set[float]]] = defaultdict(lambda: defaultdict(set))
    for node in (node for tree in ensemble.trees for node in tree) if needed else ():
        if isinstance(node, Split) and node.feature in needed and isinstance(node.test, float):
            thresholds[features.origins[node.feature]][node.feature].add(node.test)
    nudged: dict[int, Tensor] = {}
    for curve, by_column in thresholds.items():
        positions = features.positions[list(by_column)]
        levels = [np.array(sorted(column_levels)) for column_levels in by_column.values()]
        low, high = curve.start[positions].piecewise(
            _raw_thresholds(curve, positions, levels),
            [np.append(-np.inf, np.nextafter(column_levels, np.inf)) for column_levels in levels],
            [np.append(column_levels, np.inf) for column_levels in levels],
        )
        computed = curve[positions]
        values = computed.if_missing(np.nan, computed.clip(low, high))
        nudged |= {index: values[position] for position, index in enumerate(by_column)}
    return features.with_columns(nudged)


def _check_products(features: Features, ensemble: TreeEnsemble, splits_at_values: bool) -> None:
    """Refuse trees whose splits would depend on the rounding of a matrix product.

    No single raw value decides such a split, and the parity test would seldom catch the error.
    """
    products = [
        index for index, origin in enumerate(features.origins) if isinstance(origin, MatrixProduct)
    ]
    if not products or not (
        split_products := sorted(set(products) & set(ensemble.used_features()))
    ):
        return
    if splits_at_values:
        raise Unconvertible(
            "histogram boosting after PCA or a like step exactly, since its splits would depend "
            "on rounding (LightGBM and XGBoost can be converted after such a step)"
        )
    if any(features.origins[index].is_fp32 for index in split_products):  # type: ignore[union-attr]
        raise Unconvertible(
            "trees after PCA or a like step in FP32 exactly, since their splits would depend on "
            "rounding (they can be converted if the data is float64)"
        )


def _raw_thresholds(curve: MonotonicTensor, positions: Any, levels: list[Any]) -> list[Any]:
    """For each column's thresholds, find the least raw values that the original maps above them."""
    # If the model reads a column twice, each use gets its own range of rows in the search.
    targets = np.full(
        (max(np.bincount(positions, list(map(len, levels))).astype(int)), curve.width), np.inf
    )
    filled, slots = np.zeros(curve.width, int), []
    for position, column_levels in zip(positions, levels, strict=True):
        slots.append((slice(filled[position], filled[position] + len(column_levels)), position))
        targets[slots[-1]], filled[position] = column_levels, filled[position] + len(column_levels)
    # Floats sort like their bit patterns, so bisecting the bits ends at two adjacent floats.
    high = np.full(targets.shape, SEARCH_LIMIT).view(np.int64)
    low = -high
    with warnings.catch_warnings(action="ignore"), sklearn.config_context(assume_finite=True):
        for _ in range(64):
            middle = (low >> 1) + (high >> 1) + (low & high & 1)
            is_above = curve.original(_as_float(middle)) > targets
            low, high = np.where(is_above, low, middle), np.where(is_above, middle, high)
    return [np.sort(_as_float(high)[slot]) for slot in slots]


def _as_float(ordinal: Any) -> Any:
    return np.copysign(np.abs(ordinal).view(np.float64), ordinal)
