"""scikit-learn's transformers of numbers, each with its own arithmetic and its own rounding.

A tree's threshold often equals a training value, so the last bit decides which way it goes.
"""

import dataclasses
from collections.abc import Callable
from functools import reduce
from operator import mul
from typing import Any

import numpy as np
from scipy import special
from sklearn import decomposition, discriminant_analysis, preprocessing

from laya_plugins.build.pack.convert.features import Features
from laya_plugins.build.pack.graph import Tensor, Unconvertible, join

QUANTILE_BOUND = 1e-7
"""scikit-learn keeps a quantile this far from 0 and 1, where the normal distribution has no end."""


def _log1p(x: Tensor) -> Tensor:
    """ONNX has none. The second factor undoes the rounding of `1 + x`."""
    u = 1 + x
    return u.equals(1).where(x, u.apply("Log") * (x / (u - 1)))


def _expm1(x: Tensor) -> Tensor:
    return (abs(x) < 1e-5).where(x + x * x / 2, x.apply("Exp") - 1)


def _arcsinh(x: Tensor) -> Tensor:
    size = _log1p(abs(x) + x * x / (1 + (1 + x * x).apply("Sqrt")))
    return (x < 0).where(-size, size)


def _cbrt(x: Tensor) -> Tensor:
    size = abs(x).apply("Pow", 1 / 3)
    return (x < 0).where(-size, size)


def _clip(x: Tensor, a_min: Any = None, a_max: Any = None, **bounds: Any) -> Tensor:
    low, high = bounds.get("min", a_min), bounds.get("max", a_max)
    return x.clip(-np.inf if low is None else low, np.inf if high is None else high)


def _nan_to_num(x: Tensor, nan: float = 0.0, **_: Any) -> Tensor:
    return x.if_missing(nan)


_FUNCTIONS: dict[Any, Callable[..., Tensor]] = {
    np.log: lambda x: x.apply("Log"),
    np.log2: lambda x: x.apply("Log") / np.log(2),
    np.log10: lambda x: x.apply("Log") / np.log(10),
    np.log1p: _log1p,
    np.exp: lambda x: x.apply("Exp"),
    np.expm1: _expm1,
    np.sqrt: lambda x: x.apply("Sqrt"),
    np.cbrt: _cbrt,
    np.square: lambda x: x * x,
    np.abs: abs,
    np.fabs: abs,
    np.negative: lambda x: -x,
    np.sign: lambda x: x.if_missing(np.nan, (x > 0).as_number() - (x < 0).as_number()),
    np.floor: lambda x: x.apply("Floor"),
    np.ceil: lambda x: -(-x).apply("Floor"),
    np.sin: lambda x: x.apply("Sin"),
    np.cos: lambda x: (x + np.pi / 2).apply("Sin"),
    np.tanh: lambda x: x.apply("Tanh"),
    np.arcsinh: _arcsinh,
    np.clip: _clip,
    np.nan_to_num: _nan_to_num,
    special.expit: Tensor.sigmoid,
}


def function(step: Any, features: Features) -> Features:
    if step.func in (None, np.asarray, np.array) and not step.kw_args:
        return features if step.func is None else features.as_array()
    if step.func not in _FUNCTIONS:
        name = getattr(step.func, "__name__", type(step.func).__name__)
        raise Unconvertible(f"FunctionTransformer({name}): only NumPy's usual functions convert")
    features = features.as_array() if step.validate else features
    are_single = np.isin(features.dtypes, ["f", "h", "H"])  # NumPy takes 16-bit integers to FP32
    result = _FUNCTIONS[step.func](features.numbers().single(are_single), **step.kw_args or {})
    made = features.computed(result.single(are_single), features.is_sparse, np.float64)
    return dataclasses.replace(made, dtypes=np.where(are_single, "f", "d"))


def _arithmetic(features: Features, *operations: tuple[str, Any]) -> Features:
    x = features.numbers()
    for op, operand in operations:
        x = x if operand is None else x.single(features.is_single).apply(op, operand)
    return features.computed(x, features.is_sparse)


def _divided(features: Features, scale: Any) -> tuple[str, Any]:
    return ("Mul", 1 / scale) if features.is_sparse and scale is not None else ("Div", scale)


def standard(step: Any, features: Features) -> Features:
    mean, scale = step.mean_ if step.with_mean else None, step.scale_
    if features.is_single and not features.is_sparse:
        mean, scale = (None if x is None else x.astype(np.float32) for x in (mean, scale))
    return _arithmetic(features, ("Sub", mean), _divided(features, scale))


def robust(step: Any, features: Features) -> Features:
    return _arithmetic(features, ("Sub", step.center_), _divided(features, step.scale_))


def max_abs(step: Any, features: Features) -> Features:
    low, high = (-1, 1) if getattr(step, "clip", False) else (None, None)
    return _arithmetic(features, _divided(features, step.scale_), ("Max", low), ("Min", high))


def min_max(step: Any, features: Features) -> Features:
    low, high = step.feature_range if step.clip else (None, None)
    return _arithmetic(
        features, ("Mul", step.scale_), ("Add", step.min_), ("Max", low), ("Min", high)
    )


def normalizer(step: Any, features: Features) -> Features:
    x = features.numbers()
    if step.norm == "l2":
        norm = (x * x).sum().apply("Sqrt")
    else:
        norm = abs(x).sum() if step.norm == "l1" else abs(x).max()
    is_tiny = norm < 10 * np.finfo(np.float64).eps
    return features.computed(x / is_tiny.where(1, norm), features.is_sparse)


def binarizer(step: Any, features: Features) -> Features:
    return features.computed((features.numbers() > step.threshold).as_number(), features.is_sparse)


def polynomial(step: Any, features: Features) -> Features:
    x = features.numbers().single(features.is_single)
    with_one, degree = join([x, x.constant(1)]), int(step.powers_.sum(axis=1).max())
    factors = [np.repeat(np.arange(x.width), powers)[::-1] for powers in step.powers_]
    padded = np.array([np.pad(row, (0, degree - len(row)), constant_values=-1) for row in factors])
    product = reduce(
        lambda a, b: mul(a, b).single(features.is_single), (with_one[row] for row in padded.T)
    )
    return features.computed(product, features.is_sparse)


def bins(step: Any, features: Features) -> Features:
    edges = [row[1:-1] for row in step.bin_edges_]
    numbers = [np.arange(len(row) + 1) for row in edges]
    x = features.numbers().single(features.is_single)
    (found,) = x.piecewise(edges, numbers)
    found = x.if_missing(np.nan, found)
    if step.encode != "ordinal":
        owners = np.repeat(np.arange(len(edges)), list(map(len, numbers)))
        found = found[owners].equals(np.concatenate(numbers)).as_number()
    return features.computed(found, step.encode == "onehot", step.dtype)


def power(step: Any, features: Features) -> Features:
    def box_cox(logarithm: Tensor, lambdas: Any) -> Tensor:
        powers = np.where(np.abs(lambdas) < 1e-16, 1e-16, lambdas)
        return _expm1(logarithm * powers) / powers

    x = features.numbers()
    if step.method == "box-cox":
        y = box_cox(x.apply("Log"), step.lambdas_)
    else:
        size = _log1p(abs(x))
        y = (x < 0).where(-box_cox(size, 2 - step.lambdas_), box_cox(size, step.lambdas_))
    made = features.computed(y)
    return standard(step._scaler, made) if step.standardize else made


def quantile(step: Any, features: Features) -> Features:
    if step.ignore_implicit_zeros:
        raise Unconvertible("QuantileTransformer with ignore_implicit_zeros")
    x, points = features.numbers().single(features.is_single), step.quantiles_.T
    levels = np.tile(step.references_, (len(points), 1))
    # From both ends, so that a value that many records share gets the middle of their levels.
    rising, falling = (
        x.interpolate(points, levels),
        (-x).interpolate(-points[:, ::-1], -levels[:, ::-1]),
    )
    y = (0.5 * (rising - falling)).single(features.is_single)
    if step.output_distribution == "uniform":
        y = x.equals(points[:, 0]).where(0, x.equals(points[:, -1]).where(1, y))
    else:
        y = (x + QUANTILE_BOUND > points[:, -1]).where(1, y)
        y = _normal_quantile((x - QUANTILE_BOUND < points[:, 0]).where(0, y))
    return features.computed(x.if_missing(np.nan, y), features.is_sparse)


def _normal_quantile(p: Tensor) -> Tensor:
    """ONNX has none. It is smooth in `log(-log(tail))`, where a series fits it to 1e-13."""
    least = QUANTILE_BOUND - np.spacing(1)
    ends = np.log(-np.log([0.5, least]))
    series = np.polynomial.Chebyshev.interpolate(
        lambda t: -special.ndtri(np.exp(-np.exp(t))), 24, domain=ends
    )
    tail = p.apply("Min", 1 - p).apply("Max", least)
    offset, scale = series.mapparms()
    t = (-tail.apply("Log")).apply("Log") * scale + offset
    twice = 2 * t
    after: Any = 0.0
    size: Any = 0.0
    for coefficient in series.coef[:0:-1]:  # Clenshaw's recurrence
        size, after = twice * size - after + coefficient, size
    size = t * size - after + series.coef[0]
    is_central = abs(p - 0.5) < 1e-5  # where its sign must be right, however small it is
    return is_central.where((p - 0.5) * np.sqrt(2 * np.pi), (p < 0.5).where(-size, size))


def projection(step: Any, features: Features) -> Features:
    x = features.dot(step.components_.T)
    if getattr(step, "mean_", None) is not None:
        x -= step.mean_ @ step.components_.T
    if getattr(step, "whiten", False):
        x /= np.maximum(np.sqrt(step.explained_variance_), np.finfo(np.float64).eps)
    return features.projected(x)


def discriminant(step: Any, features: Features) -> Features:
    weights = step.scalings_[:, : step._max_components]
    x = features.dot(weights)
    return features.projected(x - step.xbar_ @ weights if step.solver == "svd" else x)


CONVERTERS: dict[type, Callable[[Any, Features], Features]] = {
    preprocessing.FunctionTransformer: function,
    preprocessing.StandardScaler: standard,
    preprocessing.RobustScaler: robust,
    preprocessing.MaxAbsScaler: max_abs,
    preprocessing.MinMaxScaler: min_max,
    preprocessing.Normalizer: normalizer,
    preprocessing.Binarizer: binarizer,
    preprocessing.PolynomialFeatures: polynomial,
    preprocessing.KBinsDiscretizer: bins,
    preprocessing.PowerTransformer: power,
    preprocessing.QuantileTransformer: quantile,
    discriminant_analysis.LinearDiscriminantAnalysis: discriminant,
    decomposition.PCA: projection,
    decomposition.IncrementalPCA: projection,
    decomposition.TruncatedSVD: projection,
}
