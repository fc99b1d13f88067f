"""CatBoost."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from laya_plugins.build.pack import trees
from laya_plugins.build.pack.convert import catboost_statistics, curves
from laya_plugins.build.pack.convert.features import Features
from laya_plugins.build.pack.convert.outputs import GraphOutputs
from laya_plugins.build.pack.graph import Unconvertible
from shared_core.toolkit.bundles import Kind

_KINDS: dict[str, Kind] = {
    "Logloss": "classes",
    "CrossEntropy": "classes",
    "MultiClass": "classes",
    "MultiClassOneVsAll": "classes",
    "MultiLogloss": "labels",
    "MultiCrossEntropy": "labels",
}


def input_names(model: Any) -> tuple[list[str] | None, int]:
    names = list(model.feature_names_)
    is_numbered = all(name in ("", str(at)) for at, name in enumerate(names))
    return None if is_numbered else names, len(names)


def kind(model: Any) -> Kind:
    return _KINDS.get(_loss(model), "classes" if hasattr(model, "predict_proba") else "scores")


def scores(model: Any, given: Any) -> Any:
    """What a model without `predict_proba`, or one that gives scores, answers."""
    if kind(model) == "scores":
        return model.predict(given)
    return model.predict(given, prediction_type="Probability")


def convert(model: Any, features: Features) -> GraphOutputs:
    if model.get_text_feature_indices() or model.get_embedding_feature_indices():
        raise Unconvertible("CatBoost with text_features or embedding_features")
    with tempfile.TemporaryDirectory() as scratch:
        model.save_model(str(file := Path(scratch, "model.json")), format="json")
        dump = json.loads(file.read_bytes())
    features, tests = _tests(dump, features)
    scale, bias = dump["scale_and_bias"]
    outputs = len(bias) or _dimension(dump)
    made = [_symmetric_tree(tree, tests, scale) for tree in dump.get("oblivious_trees", ())]
    made += [_tree(tree, tests, scale) for tree in dump.get("trees", ())]
    ensemble = trees.TreeEnsemble(made, bias or [0.0] * outputs)
    features = curves.aligned(features, ensemble, rounds_to_fp32=True)
    margins = trees.write(ensemble, lambda used: features[used].numbers())

    loss = _loss(model)
    if kind(model) == "scores":
        is_exponent = loss in ("Poisson", "Tweedie") and type(model).__name__ != "CatBoost"
        return GraphOutputs(margins=margins.apply("Exp") if is_exponent else margins)
    is_softmax = outputs > 1 and kind(model) == "classes" and loss != "MultiClassOneVsAll"
    p = margins.softmax() if is_softmax else margins.sigmoid()
    threshold = getattr(model, "get_probability_threshold", lambda: 0.5)() if outputs == 1 else 0.5
    if threshold == 0.5:
        return GraphOutputs(p)
    return GraphOutputs(p, predicted=(p > threshold).as_number(), threshold=threshold)


def _loss(model: Any) -> str:
    return str(model.get_all_params().get("loss_function", "")).partition(":")[0]


def _dimension(dump: dict[str, Any]) -> int:
    tree = dump["oblivious_trees"][0]
    return len(tree["leaf_values"]) >> len(tree["splits"] or ())


def _tests(dump: dict[str, Any], features: Features) -> tuple[Features, list[trees.Split]]:
    """The features that the trees split, and each test by its `split_index`.

    A test's `yes` and `no` are here the sides that they lead to: 0 for left, and 1 for right.
    """
    info, tests = dump["features_info"], []
    for number in info.get("float_features", ()):
        at, nan_is_left = number["flat_feature_index"], number["nan_value_treatment"] != "AsTrue"
        tests += [trees.Split(at, _edge(b), 0, 1, nan_is_left) for b in number["borders"] or ()]
    hashes = {}
    for category in info.get("categorical_features", ()):
        at = category["flat_feature_index"]
        if (raw := features.raw(at)) is None:
            raise Unconvertible("CatBoost with cat_features that an earlier step has computed")
        hashes[at] = features.inputs.catboost_hash(raw)
        tests += [trees.Split(at, [value], 1, 0, False) for value in category.get("values", ())]
    features = features.with_columns(hashes)
    if not info.get("ctrs"):
        return features, tests
    statistics, unseen = catboost_statistics.convert(dump, features)
    for at, (ctr, default) in enumerate(zip(info["ctrs"], unseen, strict=True), len(features)):
        edges = map(_edge, ctr["borders"])
        tests += [trees.Split(at, edge, 0, 1, default <= edge) for edge in edges]
    computed = features.computed(statistics, dtype=np.float64)
    return Features.joined([features, computed], is_sparse=False), tests


def _edge(border: float) -> float:
    return trees.seen_as_fp32(float(np.float32(border)), inclusive=True)


def _symmetric_tree(tree: dict[str, Any], tests: list[trees.Split], scale: float) -> trees.Tree:
    """Each level has one test, and the last is the highest bit of a leaf's number."""
    splits = tree["splits"] or []

    def branch(leaves: Any, depth: int) -> dict[str, Any]:
        if (leaves == leaves[0]).all():  # as where no training record came
            return {"value": leaves[0].tolist()}
        left, right = (branch(half, depth - 1) for half in np.split(leaves, 2))
        return {"split": splits[depth - 1], "left": left, "right": right}

    leaves = np.reshape(tree["leaf_values"], (1 << len(splits), -1))
    return _tree(branch(leaves, len(splits)), tests, scale)


def _tree(root: dict[str, Any], tests: list[trees.Split], scale: float) -> trees.Tree:
    order, nodes = [root], list[trees.Split | trees.Leaf]()
    for node in order:
        if "split" not in node:
            values = node["value"] if isinstance(node["value"], list) else [node["value"]]
            nodes.append({output: value * scale for output, value in enumerate(values)})
            continue
        test = tests[node["split"]["split_index"]]
        nodes.append(test._replace(yes=len(order) + test.yes, no=len(order) + test.no))
        order += (node["left"], node["right"])
    return nodes
