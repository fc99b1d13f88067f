"""The converter for CatBoost models."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from laya_plugins.build.pack import trees
from laya_plugins.build.pack.convert import catboost_statistics, monotonic
from laya_plugins.build.pack.convert.features import Features
from laya_plugins.build.pack.convert.outputs import GraphOutputs
from laya_plugins.build.pack.graph import Unconvertible
from shared_core.toolkit.bundles import Kind

_KINDS: dict[str, Kind] = {
    "Logloss": "classes",
    "CrossEntropy": "classes",
    "Focal": "classes",
    "MultiClass": "classes",
    "MultiClassOneVsAll": "classes",
    "MultiLogloss": "labels",
    "MultiCrossEntropy": "labels",
}


def input_names(model: Any) -> tuple[list[str] | None, int]:
    """Return the model's input names, or `None` if it has none, and its number of inputs."""
    names = list(model.feature_names_)
    is_numbered = all(name in ("", str(index)) for index, name in enumerate(names))
    return None if is_numbered else names, len(names)


def kind(model: Any) -> Kind:
    """Infer from the loss function whether the model gives classes, labels or scores."""
    return _KINDS.get(_loss(model), "classes" if hasattr(model, "predict_proba") else "scores")


def scores(model: Any, model_input: Any) -> Any:
    """Run a regressor, or a model that has no `predict_proba`, and return its scores."""
    if kind(model) == "scores":
        return model.predict(model_input)
    return model.predict(model_input, prediction_type="Probability")


def convert(model: Any, features: Features) -> GraphOutputs:
    """Add a CatBoost model to the graph."""
    if model.get_text_feature_indices() or model.get_embedding_feature_indices():
        raise Unconvertible("CatBoost with text_features or embedding_features")
    if _loss(model) == "RMSEWithUncertainty":
        raise Unconvertible("CatBoost with the loss RMSEWithUncertainty")
    with tempfile.TemporaryDirectory() as scratch:
        model.save_model(str(file := Path(scratch, "model.json")), format="json")
        dump = json.loads(file.read_bytes())
    inputs = features
    features, splits = _read_splits(dump, features)
    scale, bias = dump["scale_and_bias"]
    outputs = len(bias) or _output_count(dump)
    parsed_trees = [
        _read_symmetric_tree(tree, splits, scale) for tree in dump.get("oblivious_trees", ())
    ]
    parsed_trees += [_read_tree(tree, splits, scale) for tree in dump.get("trees", ())]
    ensemble = trees.TreeEnsemble(parsed_trees, bias or [0.0] * outputs, _statistics(dump, inputs))
    features = monotonic.align_with_splits(features, ensemble, rounds_to_fp32=True)
    margins = trees.write(ensemble, lambda used: features[used].numbers())

    loss = _loss(model)
    if kind(model) == "scores":
        is_exponent = loss in ("Poisson", "Tweedie") and type(model).__name__ != "CatBoost"
        return GraphOutputs(margins=margins.apply("Exp") if is_exponent else margins, raw=margins)
    is_softmax = outputs > 1 and kind(model) == "classes" and loss != "MultiClassOneVsAll"
    probabilities = margins.softmax() if is_softmax else margins.sigmoid()
    threshold = getattr(model, "get_probability_threshold", lambda: 0.5)() if outputs == 1 else 0.5
    if threshold == 0.5:
        return GraphOutputs(probabilities, raw=margins)
    predicted = (probabilities > threshold).as_number()
    return GraphOutputs(probabilities, predicted=predicted, threshold=threshold, raw=margins)


def _loss(model: Any) -> str:
    return str(model.get_all_params().get("loss_function", "")).partition(":")[0]


def _output_count(dump: dict[str, Any]) -> int:
    tree = dump["oblivious_trees"][0]
    return len(tree["leaf_values"]) >> len(tree["splits"] or ())


def _read_splits(dump: dict[str, Any], features: Features) -> tuple[Features, list[trees.Split]]:
    """Return the features that the trees read, and the splits in order of `split_index`.

    In these splits, `yes` and `no` are sides rather than node indices: 0 is left and 1 is right.
    """
    info, splits = dump["features_info"], []
    for float_feature in info.get("float_features", ()):
        index, nan_is_left = (
            float_feature["flat_feature_index"],
            float_feature["nan_value_treatment"] != "AsTrue",
        )
        splits += [
            trees.Split(index, _split_threshold(b), 0, 1, nan_is_left)
            for b in float_feature["borders"] or ()
        ]
    hashes = {}
    for category in info.get("categorical_features", ()):
        index = category["flat_feature_index"]
        if (raw := features.raw(index)) is None:
            raise Unconvertible("CatBoost with cat_features that an earlier step has computed")
        hashes[index] = features.inputs.catboost_hash(raw)
        splits += [trees.Split(index, [value], 1, 0, False) for value in category.get("values", ())]
    features = features.with_columns(hashes)
    if not info.get("ctrs"):
        return features, splits
    statistics, defaults = catboost_statistics.convert(dump, features)
    for index, (ctr, default) in enumerate(zip(info["ctrs"], defaults, strict=True), len(features)):
        edges = map(_split_threshold, ctr["borders"])
        splits += [trees.Split(index, edge, 0, 1, default <= edge) for edge in edges]
    computed = features.computed(statistics, dtype=np.float64)
    return Features.joined([features, computed], is_sparse=False), splits


def _statistics(dump: dict[str, Any], inputs: Features) -> dict[int, list[str]]:
    """Name the categories that share each statistic's SHAP value.

    As in CatBoost, a test on another feature may be part of the combination, but gets no share.
    """
    info = dump["features_info"]
    raws = [inputs.raw(c["flat_feature_index"]) for c in info.get("categorical_features", ())]
    names = [raw.column.name for raw in raws if raw]
    return {
        index: [
            names[element["cat_feature_index"]]
            for element in ctr["elements"]
            if element["combination_element"] == "cat_feature_value"
        ]
        for index, ctr in enumerate(info.get("ctrs", ()), len(inputs))
    }


def _split_threshold(border: float) -> float:
    return trees.seen_as_fp32(float(np.float32(border)), inclusive=True)


def _read_symmetric_tree(
    tree: dict[str, Any], all_splits: list[trees.Split], scale: float
) -> trees.Tree:
    """Read an oblivious tree. Each level has one split, and the last split sets the highest bit of
    the leaf's index.
    """
    splits = tree["splits"] or []

    def branch(leaves: Any, weights: Any, depth: int) -> dict[str, Any]:
        if (leaves == leaves[0]).all():  # for example, leaves that no training record reached
            return {"value": leaves[0].tolist(), "weight": float(weights.sum())}
        half = len(leaves) // 2
        left = branch(leaves[:half], weights[:half], depth - 1)
        right = branch(leaves[half:], weights[half:], depth - 1)
        return {"split": splits[depth - 1], "left": left, "right": right}

    leaves = np.reshape(tree["leaf_values"], (1 << len(splits), -1))
    weights = np.array(tree.get("leaf_weights") or np.zeros(len(leaves)))
    return _read_tree(branch(leaves, weights, len(splits)), all_splits, scale)


def _read_tree(root: dict[str, Any], all_splits: list[trees.Split], scale: float) -> trees.Tree:
    queue, nodes = [root], list[trees.Split | trees.Leaf]()
    for node in queue:
        if "split" not in node:
            values = node["value"] if isinstance(node["value"], list) else [node["value"]]
            nodes.append({output: value * scale for output, value in enumerate(values)})
            continue
        split = all_splits[node["split"]["split_index"]]
        children = node["left"], node["right"]
        weights = _weight(children[split.yes]), _weight(children[split.no])
        yes, no = len(queue) + split.yes, len(queue) + split.no
        nodes.append(split._replace(yes=yes, no=no, weights=weights))
        queue += children
    return nodes


def _weight(node: dict[str, Any]) -> float:
    if "split" in node:
        return _weight(node["left"]) + _weight(node["right"])
    return float(node.get("weight", 0))
