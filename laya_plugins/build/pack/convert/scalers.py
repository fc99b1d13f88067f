"""Converters for scikit-learn's numeric transformers, which copy their arithmetic and rounding.

A tree's threshold often equals a training value, so the last bit can decide a split.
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
"""scikit-learn keeps a quantile this far from 0 and 1, where the normal quantile is infinite."""


def _log1p(x: Tensor) -> Tensor:
    """Compute `log1p`, which ONNX lacks. The second factor corrects the rounding of `1 + x`."""
    u = 1 + x
    return u.equals(1).where(x, u.apply("Log") * (x / (u - 1)))


def _expm1(x: Tensor) -> Tensor:
    return (abs(x) < 1e-5).where(x + x * x / 2, x.apply("Exp") - 1)


def _arcsinh(x: Tensor) -> Tensor:
    magnitude = _log1p(abs(x) + x * x / (1 + (1 + x * x).apply("Sqrt")))
    return (x < 0).where(-magnitude, magnitude)


def _cbrt(x: Tensor) -> Tensor:
    magnitude = abs(x).apply("Pow", 1 / 3)
    return (x < 0).where(-magnitude, magnitude)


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
    """Convert a `FunctionTransformer` around one of the NumPy functions in `_FUNCTIONS`."""
    if step.func in (None, np.asarray, np.array) and not step.kw_args:
        return features if step.func is None else features.as_array()
    if step.func not in _FUNCTIONS:
        name = getattr(step.func, "__name__", type(step.func).__name__)
        raise Unconvertible(
            f"FunctionTransformer({name}): only common NumPy functions are supported"
        )
    features = features.as_array() if step.validate else features
    fp32_mask = np.isin(features.dtypes, ["f", "h", "H"])  # NumPy promotes 16-bit integers to FP32
    result = _FUNCTIONS[step.func](
        features.numbers().round_to_fp32(fp32_mask), **step.kw_args or {}
    )
    output = features.computed(result.round_to_fp32(fp32_mask), features.is_sparse, np.float64)
    return dataclasses.replace(output, dtypes=np.where(fp32_mask, "f", "d"))


def _arithmetic(features: Features, *operations: tuple[str, Any]) -> Features:
    """Apply `(operator, operand)` steps in order, skipping those whose operand is `None`."""
    x = features.numbers()
    for op, operand in operations:
        x = x if operand is None else x.round_to_fp32(features.is_fp32).apply(op, operand)
    return features.computed(x, features.is_sparse)


def _division_step(features: Features, scale: Any) -> tuple[str, Any]:
    """Return a step that divides by `scale`. For sparse data, scikit-learn multiplies instead."""
    return ("Mul", 1 / scale) if features.is_sparse and scale is not None else ("Div", scale)


def standard(step: Any, features: Features) -> Features:
    """Convert `StandardScaler`."""
    mean, scale = step.mean_ if step.with_mean else None, step.scale_
    if features.is_fp32 and not features.is_sparse:
        mean, scale = (None if x is None else x.astype(np.float32) for x in (mean, scale))
    return _arithmetic(features, ("Sub", mean), _division_step(features, scale))


def robust(step: Any, features: Features) -> Features:
    """Convert `RobustScaler`."""
    return _arithmetic(features, ("Sub", step.center_), _division_step(features, step.scale_))


def max_abs(step: Any, features: Features) -> Features:
    low, high = (-1, 1) if getattr(step, "clip", False) else (None, None)
    return _arithmetic(features, _division_step(features, step.scale_), ("Max", low), ("Min", high))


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
    x = features.numbers().round_to_fp32(features.is_fp32)
    with_one, degree = join([x, x.constant(1)]), int(step.powers_.sum(axis=1).max())
    factors = [np.repeat(np.arange(x.width), powers)[::-1] for powers in step.powers_]
    padded = np.array([np.pad(row, (0, degree - len(row)), constant_values=-1) for row in factors])
    product = reduce(
        lambda a, b: mul(a, b).round_to_fp32(features.is_fp32), (with_one[row] for row in padded.T)
    )
    return features.computed(product, features.is_sparse)


def bins(step: Any, features: Features) -> Features:
    """Convert `KBinsDiscretizer`."""
    edges = [row[1:-1] for row in step.bin_edges_]
    bin_indices = [np.arange(len(row) + 1) for row in edges]
    x = features.numbers().round_to_fp32(features.is_fp32)
    (binned,) = x.piecewise(edges, bin_indices)
    binned = x.if_missing(np.nan, binned)
    if step.encode != "ordinal":
        source_columns = np.repeat(np.arange(len(edges)), list(map(len, bin_indices)))
        binned = binned[source_columns].equals(np.concatenate(bin_indices)).as_number()
    return features.computed(binned, step.encode == "onehot", step.dtype)


def power(step: Any, features: Features) -> Features:
    """Convert `PowerTransformer`."""

    def box_cox(logarithm: Tensor, lambdas: Any) -> Tensor:
        powers = np.where(np.abs(lambdas) < 1e-16, 1e-16, lambdas)
        return _expm1(logarithm * powers) / powers

    x = features.numbers()
    if step.method == "box-cox":
        y = box_cox(x.apply("Log"), step.lambdas_)
    else:
        magnitude = _log1p(abs(x))
        y = (x < 0).where(-box_cox(magnitude, 2 - step.lambdas_), box_cox(magnitude, step.lambdas_))
    output = features.computed(y)
    return standard(step._scaler, output) if step.standardize else output


def quantile(step: Any, features: Features) -> Features:
    """Convert `QuantileTransformer`."""
    if step.ignore_implicit_zeros:
        raise Unconvertible("QuantileTransformer with ignore_implicit_zeros")
    x, points = features.numbers().round_to_fp32(features.is_fp32), step.quantiles_.T
    levels = np.tile(step.references_, (len(points), 1))
    # Interpolate in both directions, so that a repeated value gets the middle of its levels.
    rising, falling = (
        x.interpolate(points, levels),
        (-x).interpolate(-points[:, ::-1], -levels[:, ::-1]),
    )
    y = (0.5 * (rising - falling)).round_to_fp32(features.is_fp32)
    if step.output_distribution == "uniform":
        y = x.equals(points[:, 0]).where(0, x.equals(points[:, -1]).where(1, y))
    else:
        y = (x + QUANTILE_BOUND > points[:, -1]).where(1, y)
        y = _normal_quantile((x - QUANTILE_BOUND < points[:, 0]).where(0, y))
    return features.computed(x.if_missing(np.nan, y), features.is_sparse)


def _normal_quantile(p: Tensor) -> Tensor:
    """Compute the normal quantile function, which ONNX lacks.

    The function is smooth in `log(-log(tail))`, where a Chebyshev series fits it to 1e-13.
    """
    min_tail = QUANTILE_BOUND - np.spacing(1)
    domain = np.log(-np.log([0.5, min_tail]))
    series = np.polynomial.Chebyshev.interpolate(
        lambda t: -special.ndtri(np.exp(-np.exp(t))), 24, domain=domain
    )
    tail = p.apply("Min", 1 - p).apply("Max", min_tail)
    offset, scale = series.mapparms()
    t = (-tail.apply("Log")).apply("Log") * scale + offset
    twice = 2 * t
    previous: Any = 0.0
    magnitude: Any = 0.0
    for coefficient in series.coef[:0:-1]:  # Clenshaw's recurrence
        magnitude, previous = twice * magnitude - previous + coefficient, magnitude
    magnitude = t * magnitude - previous + series.coef[0]
    is_central = abs(p - 0.5) < 1e-5  # near the median, even a tiny result needs the right sign
    return is_central.where((p - 0.5) * np.sqrt(2 * np.pi), (p < 0.5).where(-magnitude, magnitude))


def projection(step: Any, features: Features) -> Features:
    """Convert `PCA`, `IncrementalPCA` or `TruncatedSVD`."""
    x = features.dot(step.components_.T)
    if getattr(step, "mean_", None) is not None:
        x -= step.mean_ @ step.components_.T
    if getattr(step, "whiten", False):
        x /= np.maximum(np.sqrt(step.explained_variance_), np.finfo(np.float64).eps)
    return features.projected(x)


def discriminant(step: Any, features: Features) -> Features:
    """Convert `LinearDiscriminantAnalysis` when it is used as a transformer."""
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
