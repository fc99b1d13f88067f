"""Rising functions of one column, such as a logarithm, in front of trees.

Our logarithm and the original's may differ in the last bit, and a tree's threshold is often at a
value that records really have. So each threshold is traced back through the original's own
function, to the raw value at which it is passed, and the raw value then settles the split.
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

from laya_plugins.build.pack.convert.features import Features, Product
from laya_plugins.build.pack.graph import Tensor, Unconvertible
from laya_plugins.build.pack.trees import Split, TreeEnsemble

LARGEST = 1e38

_FUNCTIONS = (np.log, np.log2, np.log10, np.log1p, np.exp, np.expm1, np.cbrt, np.tanh, np.arcsinh)
_INEXACT = (preprocessing.PowerTransformer, preprocessing.QuantileTransformer)
_SCALERS = (
    preprocessing.StandardScaler,
    preprocessing.RobustScaler,
    preprocessing.MinMaxScaler,
    preprocessing.MaxAbsScaler,
)


@dataclass(frozen=True, eq=False)
class Curve(Tensor):
    """Our result of some steps, with their input and the original's way from that to its own."""

    start: Tensor
    original: Callable[[Any], Any]


def traced(step: Any, before: Features, after: Features) -> Features:
    """`after`, as a `Curve` if `step` begins one or carries one on."""
    func, first = getattr(step, "func", None), before.origins[0]
    begins = isinstance(step, _INEXACT) or func in (*_FUNCTIONS, special.expit)
    goes_on = (
        (begins or isinstance(step, _SCALERS))
        and isinstance(first, Curve)
        and len(set(before.origins)) == 1
        and np.array_equal(before.positions, np.arange(first.width))
    )
    if not (begins or goes_on) or isinstance(after.origins[0], Product):
        return after

    def original(x: Any) -> Any:
        x = first.original(x) if goes_on else x  # type: ignore[union-attr]
        if func:
            return np.where(after.dtypes == "f", func(x.astype(np.float32)), func(x))
        x = np.fmax(x, 1e-37) if getattr(step, "method", "") == "box-cox" else x
        x = x.astype(after.dtype)
        y = step.transform(sparse.csr_matrix(x)).toarray() if after.is_sparse else step.transform(x)
        return np.asarray(y, np.float64)

    result = after.numbers()
    start = first.start if goes_on else before.numbers()  # type: ignore[union-attr]
    curve = Curve(result.builder, result.name, result.width, start, original)
    return replace(after, origins=[curve] * len(after), positions=np.arange(len(after)))


def aligned(
    features: Features, ensemble: TreeEnsemble, rounds_to_fp32: bool, at_values: bool = False
) -> Features:
    """With each curve's values nudged to the side of every split that the original's are on.

    Trees that round their input to FP32 hide an error in FP64, and need this only for FP32 data.
    `at_values` is whether thresholds in FP64 are values that training records have.
    """
    _check_products(features, ensemble, at_values)
    needed = {
        at
        for at, origin in enumerate(features.origins)
        if isinstance(origin, Curve) and (features.dtypes[at] == "f" or not rounds_to_fp32)
    }
    thresholds: dict[Any, dict[int, set[float]]] = defaultdict(lambda: defaultdict(set))
    for node in (node for tree in ensemble.trees for node in tree) if needed else ():
        if isinstance(node, Split) and node.feature in needed and isinstance(node.test, float):
            thresholds[features.origins[node.feature]][node.feature].add(node.test)
    nudged: dict[int, Tensor] = {}
    for curve, by_column in thresholds.items():
        positions = features.positions[list(by_column)]
        levels = [np.array(sorted(each)) for each in by_column.values()]
        low, high = curve.start[positions].piecewise(
            _edges(curve, positions, levels),
            [np.append(-np.inf, np.nextafter(each, np.inf)) for each in levels],
            [np.append(each, np.inf) for each in levels],
        )
        ours = curve[positions]
        values = ours.if_missing(np.nan, ours.clip(low, high))
        nudged |= {at: values[place] for place, at in enumerate(by_column)}
    return features.with_columns(nudged)


def _check_products(features: Features, ensemble: TreeEnsemble, at_values: bool) -> None:
    """No raw value settles a split after a matrix product, and the proof would seldom hit one."""
    products = [at for at, origin in enumerate(features.origins) if isinstance(origin, Product)]
    if not products or not (split := sorted(set(products) & set(ensemble.used_features()))):
        return
    if at_values:
        raise Unconvertible(
            "histogram boosting after PCA or a like step exactly, since rounding would decide its "
            "splits (LightGBM and XGBoost convert there)"
        )
    if any(features.origins[at].is_single for at in split):  # type: ignore[union-attr]
        raise Unconvertible(
            "trees after PCA or a like step in FP32 exactly, since rounding would decide their "
            "splits (on float64 data they convert)"
        )


def _edges(curve: Curve, positions: Any, levels: list[Any]) -> list[Any]:
    """For each level of each column: the least raw value that the original takes above it."""
    # A column that the model has twice is searched in two bands of rows.
    wanted = np.full(
        (max(np.bincount(positions, list(map(len, levels))).astype(int)), curve.width), np.inf
    )
    filled, places = np.zeros(curve.width, int), []
    for position, each in zip(positions, levels, strict=True):
        places.append((slice(filled[position], filled[position] + len(each)), position))
        wanted[places[-1]], filled[position] = each, filled[position] + len(each)
    # Floats are in the order of their bits, so halving those ends at two neighbours.
    high = np.full(wanted.shape, LARGEST).view(np.int64)
    low = -high
    with warnings.catch_warnings(action="ignore"), sklearn.config_context(assume_finite=True):
        for _ in range(64):
            middle = (low >> 1) + (high >> 1) + (low & high & 1)
            is_above = curve.original(_as_float(middle)) > wanted
            low, high = np.where(is_above, low, middle), np.where(is_above, middle, high)
    return [np.sort(_as_float(high)[place]) for place in places]


def _as_float(ordinal: Any) -> Any:
    return np.copysign(np.abs(ordinal).view(np.float64), ordinal)
