"""scikit-learn's estimators and pipelines, XGBoost and LightGBM, as a `Source`."""

import copy
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from scipy import sparse
from sklearn import base, ensemble, multiclass, multioutput, tree
from sklearn.pipeline import Pipeline

from laya_plugins.packing import boosters, preprocessing, trees
from laya_plugins.packing.columns import Column
from laya_plugins.packing.graph import DOUBLE, INPUT, Builder, Unconvertible
from laya_plugins.packing.preprocessing import Flow
from laya_plugins.packing.source import Frame, Source, as_given, as_matrix
from shared_core.bundle.manifest import Kind
from shared_core.models import python_model

_FORESTS = (
    tree.BaseDecisionTree,
    ensemble.RandomForestClassifier,
    ensemble.RandomForestRegressor,
    ensemble.ExtraTreesClassifier,
    ensemble.ExtraTreesRegressor,
)
_HISTOGRAMS = (ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor)


def source(model: Any) -> Source:
    model = getattr(model, "best_estimator_", model)
    *steps, last = preprocessing.steps_of(model)
    library = "sklearn" if steps else boosters.library_of(last)
    names, width = _inputs(model, library)
    kind, classes = _outputs(last)
    # A ColumnTransformer that goes by name does not need the columns that it drops.
    everything = range(width or 0)
    used = (
        preprocessing.used_inputs(steps[0], len(everything))
        if steps and names
        else list(everything)
    )
    names = names and [names[at] for at in used]

    def predict(frame: Frame, columns: Sequence[Column]) -> Any:
        if library == "xgboost":
            return _predict_xgboost(last, as_matrix(frame, columns))
        if library == "lightgbm":
            return getattr(last, "booster_", last).predict(as_matrix(frame, columns))
        method = model.predict if kind == "scores" else model.predict_proba
        return python_model.as_matrix(method(as_given(frame, columns, names)))

    def write(folder: Path, frame: Frame, columns: Sequence[Column]) -> dict[str, Any]:
        if any(column.type == "text" for column in columns):
            raise Unconvertible("a pipeline over raw text")
        builder = Builder()
        flow = Flow(
            INPUT,
            values := [_values(c) for c in columns for _ in range(c.size)],
            [c.single for c in columns for _ in range(c.size)],
        )
        if len(used) < len(everything):
            flow = flow.columns(builder, [used.index(at) if at in used else 0 for at in everything])
        for step in steps:
            flow = preprocessing.transform(builder, step, flow)
        if steps and boosters.library_of(last) == "xgboost":
            with warnings.catch_warnings(action="ignore"):
                made = Pipeline([(str(i), s) for i, s in enumerate(steps)]).transform(
                    as_given(frame[:2], columns, names)
                )
            if sparse.issparse(made):  # XGBoost takes a sparse matrix's zeros as missing
                zero = builder.add("Equal", flow.tensor, np.float64(0))
                flow = flow._replace(
                    tensor=builder.add("Where", zero, np.float64("nan"), flow.tensor)
                )
        onnx.save(
            builder.finish(_estimate(builder, last, flow), len(values)), folder / "model.onnx"
        )
        return {"path": "model.onnx"}

    made = Source(predict, write, kind, classes, names, width)
    if library == "xgboost":
        types = boosters.xgboost_booster(last).feature_types or ()
        made.coded = [at for at, name in enumerate(types) if name == "c"]
        made.categories = boosters.xgboost_categories(last)
    elif library == "lightgbm":
        booster = getattr(last, "booster_", last)
        listed = booster.model_to_string(1).partition("[categorical_feature: ")[2].partition("]")[0]
        made.coded = [int(place) for place in listed.split(",") if place.isdigit()]
        made.unplaced = booster.pandas_categorical or ()
    else:
        known = preprocessing.known_categories(steps, everything)
        made.categories = {used.index(at): values for at, values in known.items()}
    return made


def _values(column: Column) -> Sequence[Any]:
    return column.values if column.type in ("category", "bool") else ()


def _inputs(model: Any, library: str) -> tuple[list[str] | None, int | None]:
    if library == "xgboost":
        booster = boosters.xgboost_booster(model)
        return booster.feature_names, booster.num_features()
    if library == "lightgbm":
        names = getattr(model, "booster_", model).feature_name()
        return None if names[0] == "Column_0" else names, len(names)
    names = getattr(model, "feature_names_in_", None)
    return None if names is None else list(names), getattr(model, "n_features_in_", None)


def _outputs(last: Any) -> tuple[Kind | None, list[str] | None]:
    """The kind and the classes, as far as the estimator tells them."""
    library, known = boosters.library_of(last), getattr(last, "classes_", None)
    if library == "xgboost":
        learner = json.loads(boosters.xgboost_booster(last).save_config())["learner"]
        if not learner["objective"]["name"].startswith(("binary:logistic", "multi:")):
            return "scores", None
        if int(learner["learner_model_param"].get("num_target", 1)) > 1:
            return "labels", None
    elif library == "lightgbm":
        objective = getattr(last, "booster_", last).dump_model(1).get("objective", "")
        if not objective.startswith(("binary", "multiclass", "cross_entropy")):
            return "scores", None
    elif base.is_regressor(last):
        return "scores", None
    elif not hasattr(last, "predict_proba"):
        raise Unconvertible(
            f"{type(last).__name__}, which has no predict_proba (calibrate it first)"
        )
    elif (
        isinstance(known, list)
        or getattr(last, "multilabel_", False)
        or (getattr(last, "out_activation_", "") == "logistic" and last.n_outputs_ > 1)
    ):
        return "labels", None
    return "classes", None if known is None else [str(name) for name in known]


def _predict_xgboost(model: Any, matrix: Any) -> Any:
    import xgboost

    booster = boosters.xgboost_booster(model)
    types = booster.feature_types
    given = xgboost.DMatrix(matrix, feature_types=types, enable_categorical="c" in (types or ()))
    if "multi:softmax" not in booster.save_config():
        return booster.predict(given, validate_features=False)
    margins = booster.predict(given, validate_features=False, output_margin=True)
    return (odds := np.exp(margins - margins.max(axis=1, keepdims=True))) / odds.sum(
        axis=1, keepdims=True
    )


def _estimate(builder: Builder, last: Any, flow: Flow) -> str:
    library = boosters.library_of(last)
    if library in ("xgboost", "lightgbm"):
        read = boosters.from_xgboost if library == "xgboost" else boosters.from_lightgbm
        return trees.write(builder, flow.tensor, read(last))
    if isinstance(last, _FORESTS):
        return trees.write(builder, flow.tensor, _forest(last))
    if isinstance(last, _HISTOGRAMS):
        return trees.write(builder, flow.tensor, _histograms(last))
    several = (multioutput.MultiOutputClassifier, multioutput.MultiOutputRegressor)
    if isinstance(last, several) or (
        isinstance(last, multiclass.OneVsRestClassifier) and last.multilabel_
    ):
        each = [
            builder.add("Cast", _estimate(builder, part, flow), to=DOUBLE)
            for part in last.estimators_
        ]
        return builder.join([builder.columns(tensor, [-1]) for tensor in each])
    if getattr(last, "method", None) == "isotonic":  # skl2onnx has its steps, but not its slopes
        raise Unconvertible('isotonic calibration exactly (method="sigmoid" converts)')
    if isinstance(last, ensemble.VotingClassifier):
        last = copy.copy(last).set_params(flatten_transform=False)
    options = {} if base.is_regressor(last) else {"zipmap": False}
    return builder.embed(preprocessing.stock(last, len(flow.values), **options)[0], flow.tensor)


def _forest(model: Any) -> trees.Ensemble:
    parts = [part.tree_ for part in getattr(model, "estimators_", [model])]
    made = []
    for part in parts:
        values = part.value  # [nodes, outputs, classes]
        if base.is_classifier(model):
            values = values / values.sum(axis=2, keepdims=True)
        values = (values[:, 0] if values.shape[1] == 1 else values[:, :, -1]) / len(parts)
        nodes = zip(
            part.feature,
            part.threshold,
            part.children_left,
            part.children_right,
            part.missing_go_to_left,
            values,
            strict=True,
        )
        made.append(
            [
                trees.Split(int(at), trees.seen_as_fp32(t, inclusive=True), left, right, bool(nan))
                if left >= 0
                else {i: v for i, v in enumerate(value.tolist()) if v or not i}
                for at, t, left, right, nan, value in nodes
            ]
        )
    return trees.Ensemble(made, [0.0] * values.shape[1])


def _histograms(model: Any) -> trees.Ensemble:
    if model.is_categorical_ is not None:
        raise Unconvertible(f"{type(model).__name__} with categorical features (encode them first)")
    made = [
        [
            {output: float(n["value"])}
            if n["is_leaf"]
            else trees.Split(
                int(n["feature_idx"]),
                float(n["num_threshold"]),
                n["left"],
                n["right"],
                bool(n["missing_go_to_left"]),
            )
            for n in predictor.nodes
        ]
        for round_ in model._predictors
        for output, predictor in enumerate(round_)
    ]
    start = np.ravel(model._baseline_prediction).tolist()
    if base.is_classifier(model):
        return trees.Ensemble(made, start, "Sigmoid" if len(start) == 1 else "Softmax")
    return trees.Ensemble(made, start, "Exp" if model.loss in ("poisson", "gamma") else "Identity")
