"""XGBoost."""

import itertools
import json
import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from laya_plugins.build.pack import trees
from laya_plugins.build.pack.convert import curves
from laya_plugins.build.pack.convert.features import Features
from laya_plugins.build.pack.convert.outputs import GraphOutputs
from laya_plugins.build.pack.graph import Tensor, Unconvertible
from laya_plugins.errors import UsageError
from shared_core.toolkit.bundles import Kind

log = logging.getLogger("laya_plugins")

_LOG_LINKS = ("count:poisson", "reg:gamma", "reg:tweedie", "survival:cox", "survival:aft")
_LOGISTIC = ("binary:logistic", "reg:logistic")


def input_names(model: Any) -> tuple[list[str] | None, int]:
    booster = _booster(model)
    return booster.feature_names, booster.num_features()


def kind(model: Any) -> Kind:
    learner = json.loads(_booster(model).save_config())["learner"]
    if not learner["objective"]["name"].startswith(("binary:logistic", "binary:hinge", "multi:")):
        return "scores"
    return "labels" if int(learner["learner_model_param"].get("num_target", 1)) > 1 else "classes"


def scores(model: Any, given: Any) -> Any:
    """What a model without `predict_proba`, or one that gives scores, answers."""
    import xgboost

    if hasattr(model, "predict_proba"):
        return model.predict_proba(given)[:, -1]
    if hasattr(model, "get_booster"):
        return model.predict(given)
    matrix = xgboost.DMatrix(given, enable_categorical=True)
    if "multi:softmax" in model.save_config():  # whose `predict` gives only the class
        return special.softmax(model.predict(matrix, output_margin=True), axis=1)
    return model.predict(matrix)


def convert(model: Any, features: Features) -> GraphOutputs:
    learner = json.loads(_booster(model).save_raw("json"))["learner"]
    booster, objective = learner["gradient_booster"], learner["objective"]["name"]
    stored, parameters = booster.get("gbtree", booster)["model"], learner["learner_model_param"]
    outputs = max(int(parameters["num_class"]), int(parameters.get("num_target", 1)), 1)
    start = np.broadcast_to(np.array(json.loads(parameters["base_score"]), float), outputs)
    if objective in _LOGISTIC or objective in _LOG_LINKS:
        start = special.logit(start) if objective in _LOGISTIC else np.log(start)
    features = _with_codes(features, learner["feature_types"], stored, learner["feature_names"])

    def columns(used: Sequence[int]) -> Tensor:
        x, missing = features[used].numbers(), getattr(model, "missing", None)
        if features.is_sparse:
            x = x.equals(0).where(np.nan, x)
        if missing is not None and not math.isnan(missing):
            x = x.single().equals(np.float32(missing)).where(np.nan, x)
        return x

    if "trees" in stored:
        ensemble = trees.TreeEnsemble(_trees(model, booster), start.tolist())
        features = curves.aligned(features, ensemble, rounds_to_fp32=True)
        margins = trees.write(ensemble, columns)
    else:
        *weights, bias = np.reshape(stored["weights"], (-1, outputs))
        # The linear booster adds the first class's start to every class.
        margins = columns(range(len(features))).if_missing(0) @ weights + (bias + start[0])
    return _linked(margins, objective, kind(model) != "scores")


def _booster(model: Any) -> Any:
    return model.get_booster() if hasattr(model, "get_booster") else model


def _linked(margins: Tensor, objective: str, classifies: bool) -> GraphOutputs:
    if objective in _LOGISTIC:  # in FP32, whose steps near 1 a calibration curve can tell apart
        result = (1 / (1 + (-margins).apply("Exp")).single()).single()
    elif objective.startswith("multi:"):
        result = margins.softmax().single()
    elif objective == "binary:hinge":
        result = (margins > 0).as_number()
    else:
        result = margins.apply("Exp") if objective in _LOG_LINKS else margins
    return GraphOutputs(result) if classifies else GraphOutputs(margins=result)


def _trees(model: Any, booster: dict[str, Any]) -> list[trees.Tree]:
    """After early stopping an estimator stops at its best round, and a `Booster` goes on."""
    stored = booster.get("gbtree", booster)["model"]
    count, best = len(stored["trees"]), _booster(model).attr("best_iteration")
    if best is not None and (needed := stored["iteration_indptr"][int(best) + 1]) < count:
        if hasattr(model, "get_booster"):
            count = needed
        else:
            log.warning(
                "this Booster stopped early, and its predict uses every tree, as the bundle will; "
                "to stop at the best round, pack booster[:%d]",
                int(best) + 1,
            )
    weights = booster.get("weight_drop") or stored.get("weight_drop") or [1.0] * count
    return list(map(_tree, stored["trees"][:count], stored["tree_info"], weights))


def _tree(tree: dict[str, Any], output: int, weight: float) -> trees.Tree:
    if int(tree["tree_param"]["size_leaf_vector"]) > 1:
        raise Unconvertible('XGBoost with multi_strategy="multi_output_tree"')
    spans = zip(
        tree["categories_nodes"], tree["categories_segments"], tree["categories_sizes"], strict=True
    )
    sets = {at: tree["categories"][start : start + size] for at, start, size in spans}
    order, nodes = [0], list[trees.Split | trees.Leaf]()
    for at in order:  # from the root, since pruned nodes stay in the arrays
        left, right = tree["left_children"][at], tree["right_children"][at]
        value, feature = float(np.float32(tree["split_conditions"][at])), tree["split_indices"][at]
        if left < 0:
            nodes.append({output: value * weight})
            continue
        test = sets[at] or [-1] if at in sets else trees.seen_as_fp32(value, inclusive=False)
        nan_is_yes = bool(tree["default_left"][at]) != (at in sets)
        nodes.append(trees.Split(feature, test, len(order), len(order) + 1, nan_is_yes))
        order += (right, left) if at in sets else (left, right)
    return nodes


def _with_codes(
    features: Features, types: Sequence[str], stored: dict[str, Any], names: Sequence[str]
) -> Features:
    """With each category as the code that the trees know it by."""
    saved, codes = stored.get("cats", {}).get("enc", []), {}
    for at in (at for at, name in enumerate(types) if name == "c"):
        values, column = features.values(at), features.column(at)
        known = _categories(saved[at], values) if saved else None
        if known is None and values is not None and values.dtype == "category":
            known = values.cat.categories.tolist()  # before version 3.1, it saved only their codes
        if known is not None and column is not None:
            column.categories = known
            codes[at] = features.codes(at, known)
        elif known is not None or (names and not features.inputs.sample.is_array and column):
            raise UsageError(
                f"the model takes {names[at] if names else at!r} as a category, and the data does "
                "not say which code each value has; give a DataFrame with the dtypes of training"
            )
        else:
            codes[at] = features[at].numbers().apply("Floor")
    return features.with_columns(codes)


def _categories(saved: dict[str, Any], values: pd.Series | None) -> list[Any] | None:
    """The values behind a column's codes, if the model has them."""
    if "offsets" not in saved:
        return saved["values"] or None
    if not (ends := saved["offsets"]):
        return None
    text = bytes(byte % 256 for byte in saved["values"])
    if text.isascii():
        return [text[start:end].decode() for start, end in itertools.pairwise(ends)]
    # XGBoost 3.1 and 3.2 count characters and then cut bytes, which garbles any that is not ASCII.
    # So the values must come from the data, and are checked by garbling them in the same way.
    given = [] if values is None else values.astype("category").cat.categories.tolist()
    for candidate in (given, sorted(given, key=str)):
        whole = "".join(names := list(map(str, candidate))).encode()
        for lengths in (list(map(len, names)), [len(name.encode()) for name in names]):
            if np.diff(ends).tolist() == lengths and whole.startswith(text):
                return candidate
    raise UsageError(
        f"XGBoost does not save categories that are not ASCII correctly, and the data's "
        f"{getattr(values, 'name', 'column')!r} does not have exactly its {len(ends) - 1}; give a "
        "DataFrame with the dtypes of training, or a sample with each of them and no other"
    )
