"""scikit-learn's transformers, as part of a graph whose input holds categories as their codes."""

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import pandas as pd
from skl2onnx import convert_sklearn
from skl2onnx.common.data_types import DoubleTensorType, FloatTensorType
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    RobustScaler,
    StandardScaler,
)

from laya_plugins.packing.columns import Known
from laya_plugins.packing.graph import DOUBLE, FLOAT, INT64, OPSETS, Builder, Unconvertible
from shared_core.encode.encoder import NONE_OF_THEM
from shared_core.models.onnx_session import CPU, open_session
from shared_core.parse import scalars


class Flow(NamedTuple):
    """What passes from one step to the next."""

    tensor: str
    values: Sequence[Sequence[Any]]
    """For each column: the categories that its codes stand for, or none if it holds numbers."""
    single: Sequence[bool]
    """For each column: whether scikit-learn would hold it, and so scale it, in FP32."""

    def columns(self, builder: Builder, chosen: Sequence[int]) -> "Flow":
        values, single = ([part[at] for at in chosen] for part in (self.values, self.single))
        return Flow(builder.columns(self.tensor, chosen), values, single)  # type: ignore[arg-type]

    @classmethod
    def numbers(cls, tensor: str, width: int, single: bool = False) -> "Flow":
        return cls(tensor, [()] * width, [single] * width)


def steps_of(model: Any) -> list[Any]:
    if not isinstance(model, Pipeline):
        return [model]
    return [inner for _, step in model.steps if step is not None for inner in steps_of(step)]


def known_categories(steps: Sequence[Any], inputs: Sequence[int]) -> dict[int, Sequence[Any]]:
    """The values that the encoders among `steps` were fitted on, by input."""
    for step in steps:
        if isinstance(step, ColumnTransformer):
            found: dict[int, Sequence[Any]] = {}
            for part, columns in _parts(step):
                found |= known_categories(steps_of(part), [inputs[at] for at in columns])
            return found
        if inputs and len(getattr(step, "categories_", ())) == len(inputs):
            return dict(zip(inputs, map(_known, step.categories_), strict=True))
        if "Imputer" not in type(step).__name__:
            break
    return {}


def _known(categories: Any) -> Known:
    values = categories.tolist()
    known = Known(value for value in values if not scalars.is_missing(value))
    spellings = [value for value in values if scalars.is_missing(value)]
    if len(spellings) > 1:
        raise Unconvertible(f"an encoder that tells the missing values {spellings} apart")
    known.missing = spellings[0] if spellings else np.nan
    return known


def used_inputs(step: Any, width: int) -> list[int]:
    if not isinstance(step, ColumnTransformer):
        return list(range(width))
    return sorted({at for _, columns in _parts(step) for at in columns})


def transform(builder: Builder, step: Any, flow: Flow) -> Flow:
    if step == "passthrough" or (isinstance(step, FunctionTransformer) and step.func is None):
        return flow
    if isinstance(step, ColumnTransformer):
        parts = [transform(builder, part, flow.columns(builder, at)) for part, at in _parts(step)]
        if step.transformer_weights:
            raise Unconvertible("a ColumnTransformer with transformer_weights")
        return Flow(
            builder.join([p.tensor for p in parts]),
            [v for p in parts for v in p.values],
            [s for p in parts for s in p.single],
        )
    if all(flow.values):
        return _tabulate(builder, step, flow)
    if isinstance(step, Pipeline):
        for inner in steps_of(step):
            flow = transform(builder, inner, flow)
        return flow
    if any(flow.values):
        raise Unconvertible(f"{type(step).__name__} over categories and numbers at once")
    if type(step) is SimpleImputer and pd.isna(step.missing_values):
        return _impute(builder, step, flow)
    if (operations := _scaling(step)) is not None:
        single = all(flow.single)
        kind, dtype = (FLOAT, np.float32) if single else (DOUBLE, np.float64)
        tensor = builder.add("Cast", flow.tensor, to=kind)
        for op, by in operations:
            tensor = tensor if by is None else builder.add(op, tensor, np.asarray(by, dtype))
        return Flow.numbers(builder.add("Cast", tensor, to=DOUBLE), len(flow.values), single)
    model, width = stock(step, len(flow.values))
    return Flow.numbers(builder.embed(model, flow.tensor), width)


def _scaling(step: Any) -> list[tuple[str, Any]] | None:
    """A scaler's own arithmetic. ONNX's Scaler is FP32, which moves values across trees' splits."""
    if type(step) is StandardScaler:
        return [("Sub", step.mean_ if step.with_mean else None), ("Div", step.scale_)]
    if type(step) in (RobustScaler, MaxAbsScaler) and not getattr(step, "clip", False):
        return [("Sub", getattr(step, "center_", None)), ("Div", step.scale_)]
    if type(step) is MinMaxScaler:
        low, high = step.feature_range if step.clip else (None, None)
        return [("Mul", step.scale_), ("Add", step.min_), ("Max", low), ("Min", high)]
    return None


def _impute(builder: Builder, step: SimpleImputer, flow: Flow) -> Flow:
    single = all(flow.single)
    fills = step.statistics_.astype(np.float32 if single else np.float64).astype(np.float64)
    missing = builder.add("IsNaN", builder.add("Cast", flow.tensor, to=FLOAT))
    kept = np.flatnonzero(~np.isnan(fills)).tolist()  # it drops a column that was always missing
    marked = step.indicator_.features_.tolist() if step.add_indicator else []
    tensors = [builder.columns(builder.add("Where", missing, fills, flow.tensor), kept)]
    tensors += [builder.columns(builder.add("Cast", missing, to=DOUBLE), marked)] if marked else []
    return Flow.numbers(builder.join(tensors), len(kept) + len(marked), single)


def stock(step: Any, width: int, **options: Any) -> tuple[onnx.ModelProto, int]:
    """skl2onnx's graph for a step, and its output's width. In FP64 where ONNX Runtime has that."""
    reason = ""
    for kind, dtype in ((DoubleTensorType, np.float64), (FloatTensorType, np.float32)):
        try:
            with warnings.catch_warnings(action="ignore"):
                inputs = [("x", kind([None, width]))]
                model = convert_sklearn(
                    step, initial_types=inputs, target_opset=OPSETS, options=options or None
                )
            session = open_session(model.SerializeToString(), CPU, 1, 0)
            return model, session.run(None, {"x": np.ones((1, width), dtype)})[-1].size
        except Exception as error:
            reason = str(error).partition("\n")[0][:200]
    raise Unconvertible(f"{type(step).__name__} ({reason})")


def _parts(step: ColumnTransformer) -> list[tuple[Any, list[int]]]:
    indices = step._transformer_to_input_indices
    return [
        (part, list(indices[name]))
        for name, part, _ in step.transformers_
        if part != "drop" and len(indices[name])
    ]


def _tabulate(builder: Builder, step: Any, flow: Flow) -> Flow:
    """A step over categories alone is a table for each of them, which asking it fills in.

    That covers every encoder and imputer, with each of their options.
    """
    first = [values[0] for values in flow.values]
    usual = _apply(step, [first])
    tensors, order = [], list[int]()
    for at, values in enumerate(flow.values):
        unlisted = NONE_OF_THEM if isinstance(values[0], str) else min(values) - 1
        table = _apply(step, [[*first[:at], value, *first[at + 1 :]] for value in values])
        for odd in (getattr(values, "missing", np.nan), unlisted):  # the codes -2 and -1
            row = np.full_like(usual, np.inf)  # it refuses such a value: that is none of them
            with contextlib.suppress(ValueError, TypeError):
                row = _apply(step, [[*first[:at], odd, *first[at + 1 :]]])
            table = np.vstack([table, row])
        same = (table == usual) | (np.isnan(table) & np.isnan(usual)) | np.isinf(table)
        own = np.flatnonzero(~same.all(axis=0))
        if set(own) & set(order):
            raise Unconvertible(f"{type(step).__name__}, which combines categories")
        if len(own):
            code = builder.add("Gather", flow.tensor, np.int64(at), axis=1)
            code = builder.add(
                "Where",
                builder.add("IsNaN", builder.add("Cast", code, to=FLOAT)),
                np.float64(-2),
                code,
            )
            rows = np.where(np.isinf(table), 0, table)[:, own]
            tensors.append(builder.add("Gather", rows, builder.add("Cast", code, to=INT64)))
            order += own.tolist()
    fixed = [column for column in range(usual.shape[1]) if column not in set(order)]
    if fixed:
        missing = builder.add(
            "IsNaN", builder.add("Cast", builder.columns(flow.tensor, [0]), to=FLOAT)
        )
        tensors.append(builder.add("Where", missing, usual[:, fixed], usual[:, fixed]))
    in_order = builder.columns(builder.join(tensors), np.argsort(order + fixed).tolist())
    return Flow.numbers(in_order, usual.shape[1])


def _apply(step: Any, rows: list[list[Any]]) -> Any:
    names = getattr(step, "feature_names_in_", None)
    given = (
        np.array(rows, object) if names is None else pd.DataFrame(rows, columns=names, dtype=object)
    )
    with warnings.catch_warnings(action="ignore"):
        result = step.transform(given)
    return np.asarray(result.toarray() if hasattr(result, "toarray") else result, np.float64)
