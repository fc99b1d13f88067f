"""XGBoost and LightGBM."""

import itertools
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from laya_plugins.packing.graph import Unconvertible
from laya_plugins.packing.trees import Ensemble, Leaf, Split, Tree, seen_as_fp32

_LOG_LINKS = ("poisson", "gamma", "tweedie")


def library_of(model: Any) -> str:
    """The package that a model's class, or the nearest that it derives from, is in."""
    packages = (kind.__module__.partition(".")[0] for kind in type(model).__mro__)
    return next(
        (name for name in packages if name in ("xgboost", "lightgbm", "sklearn", "torch")), ""
    )


def xgboost_booster(model: Any) -> Any:
    """The trees that `model` predicts with, which after early stopping are not all that it has."""
    booster = model.get_booster() if hasattr(model, "get_booster") else model
    best = booster.attr("best_iteration")
    return booster if best is None else booster[: int(best) + 1]


def xgboost_categories(model: Any) -> dict[int, Sequence[Any]]:
    """From version 3.1, a model keeps the categories behind its codes."""
    booster = model.get_booster() if hasattr(model, "get_booster") else model
    trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
    found: dict[int, Sequence[Any]] = {}
    for at, kept in enumerate(trees.get("model", {}).get("cats", {}).get("enc", ())):
        if "offsets" not in kept:
            found[at] = kept["values"]
        elif ends := kept["offsets"]:
            raw = bytes(byte % 256 for byte in kept["values"])
            found[at] = [raw[a:b].decode(errors="replace") for a, b in itertools.pairwise(ends)]
    return found


def from_xgboost(model: Any) -> Ensemble:
    learner = json.loads(xgboost_booster(model).save_raw("json"))["learner"]
    booster, objective = learner["gradient_booster"], learner["objective"]["name"]
    forest = booster.get("gbtree", booster)["model"]
    if "trees" not in forest or not math.isnan(getattr(model, "missing", math.nan)):
        raise Unconvertible("XGBoost with a linear booster, or with `missing` other than NaN")
    weights = (
        booster.get("weight_drop") or forest.get("weight_drop") or [1.0] * len(forest["trees"])
    )
    trees = list(map(_xgboost_tree, forest["trees"], forest["tree_info"], weights))

    parameters = learner["learner_model_param"]
    outputs = max(int(parameters["num_class"]), int(parameters.get("num_target", 1)), 1)
    base = np.broadcast_to(np.array(json.loads(parameters["base_score"]), float), outputs)
    if objective in ("binary:logistic", "reg:logistic"):
        return Ensemble(trees, np.log(base / (1 - base)).tolist(), "Sigmoid")
    if objective.endswith(_LOG_LINKS):
        return Ensemble(trees, np.log(base).tolist(), "Exp")
    return Ensemble(
        trees, base.tolist(), "Softmax" if objective.startswith("multi:") else "Identity"
    )


def _xgboost_tree(tree: dict[str, Any], output: int, weight: float) -> Tree:
    if int(tree["tree_param"]["size_leaf_vector"]) > 1:
        raise Unconvertible('XGBoost with multi_strategy="multi_output_tree"')
    spans = zip(
        tree["categories_nodes"], tree["categories_segments"], tree["categories_sizes"], strict=True
    )
    sets = {at: tree["categories"][start : start + size] for at, start, size in spans}
    order, nodes = [0], list[Split | Leaf]()
    for at in order:  # from the root, since pruned nodes stay in the arrays
        left, right = tree["left_children"][at], tree["right_children"][at]
        value, feature = float(np.float32(tree["split_conditions"][at])), tree["split_indices"][at]
        if left < 0:
            nodes.append({output: value * weight})
            continue
        test = sets[at] if at in sets else seen_as_fp32(value, inclusive=False)
        nan_is_yes = bool(tree["default_left"][at]) != (at in sets)
        nodes.append(Split(feature, test, len(order), len(order) + 1, nan_is_yes))
        order += (right, left) if at in sets else (left, right)
    return nodes


def from_lightgbm(model: Any) -> Ensemble:
    dump = getattr(model, "booster_", model).dump_model()
    objective, outputs = dump.get("objective", "custom"), dump["num_tree_per_iteration"]
    name, _, slope = objective.partition(" sigmoid:")
    if name.startswith(("multiclassova", "custom", "cross_entropy_lambda")) or "sqrt" in name:
        raise Unconvertible(f"LightGBM with the objective {objective!r}")
    scale = float(slope or 1) / (len(dump["tree_info"]) / outputs if dump["average_output"] else 1)
    trees = [
        _lightgbm_tree(tree["tree_structure"], number % outputs, scale)
        for number, tree in enumerate(dump["tree_info"])
    ]
    links: dict[str, Any] = {
        "binary": "Sigmoid",
        "cross_entropy": "Sigmoid",
        "multiclass": "Softmax",
    }
    link: Any = "Exp" if name.startswith(_LOG_LINKS) else links.get(name.split()[0], "Identity")
    return Ensemble(trees, [0.0] * outputs, link)


def _lightgbm_tree(root: dict[str, Any], output: int, scale: float) -> Tree:
    order, nodes = [root], list[Split | Leaf]()
    for node in order:
        if "leaf_coeff" in node or node.get("missing_type") == "Zero":
            raise Unconvertible("LightGBM with linear_tree or zero_as_missing")
        if "leaf_value" in node:
            nodes.append({output: node["leaf_value"] * scale})
            continue
        test: float | list[int]
        if node["decision_type"] == "==":
            test, nan_is_yes = list(map(int, str(node["threshold"]).split("||"))), False
        else:  # a feature that was never missing in training takes NaN as zero
            test = float(node["threshold"])
            nan_is_yes = node["default_left"] if node["missing_type"] == "NaN" else test >= 0
        nodes.append(Split(node["split_feature"], test, len(order), len(order) + 1, nan_is_yes))
        order += (node["left_child"], node["right_child"])
    return nodes
