"""The compiled rung, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightgbm import LGBMClassifier, LGBMRegressor
from onnx import TensorProto, helper, numpy_helper
from onnxmltools import convert_lightgbm, convert_xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from sklearn import ensemble
from sklearn.datasets import make_classification
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from xgboost import XGBClassifier, XGBRegressor

from laya_plugins import Runtime
from shared_core.bundle.folder import Folder
from shared_core.models import onnx_session
from shared_core.models.compiled import forest
from shared_core.models.compiled.translation import translate
from shared_core.models.onnx_graph import OnnxGraph
from tests.bundles import feature, write

X, Y = make_classification(1500, 6, n_informative=4, n_classes=3, flip_y=0.2, random_state=0)
X = X.astype(np.float32)
WITH_MISSING = np.where(np.random.default_rng(0).random(X.shape) < 0.1, np.nan, X)
FEATURES = [feature(f"x{n}", optional=True) for n in range(6)]


def export(model):
    types, library = [("x", FloatTensorType([None, 6]))], type(model).__module__.split(".")[0]
    if library == "sklearn":
        return to_onnx(model, X[:1])
    convert = convert_xgboost if library == "xgboost" else convert_lightgbm
    return convert(model, initial_types=types)


def parts_for(model, classes):
    names = list("abc"[:classes])
    return {
        "onnx": export(model).SerializeToString(),
        "features": FEATURES,
        "actions": names,
        "model": {"classes": names, "kind": "classes" if classes > 1 else "scores"},
        "cache": {"mode": "off"},
    }


MODELS = {
    "xgboost": (XGBClassifier(n_estimators=11), WITH_MISSING, 3),
    "xgboost, binary": (XGBClassifier(n_estimators=11), WITH_MISSING, 2),
    "xgboost, scores": (XGBRegressor(n_estimators=11), WITH_MISSING, 1),
    "lightgbm": (LGBMClassifier(n_estimators=11, verbose=-1), WITH_MISSING, 3),
    "lightgbm, binary": (LGBMClassifier(n_estimators=11, verbose=-1), WITH_MISSING, 2),
    "lightgbm, scores": (LGBMRegressor(n_estimators=11, verbose=-1), WITH_MISSING, 1),
    "forest": (ensemble.RandomForestClassifier(11, random_state=0), X, 3),
    "forest, binary": (ensemble.ExtraTreesClassifier(11, random_state=0), X, 2),
    "boosting": (ensemble.GradientBoostingClassifier(n_estimators=11), X, 3),
    "boosting, binary": (ensemble.GradientBoostingClassifier(n_estimators=11), X, 2),
    "scaled": (make_pipeline(StandardScaler(), ensemble.RandomForestRegressor(11)), X, 1),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_exporters_scores_do_not_depend_on_batch_size_or_threads(bundle, monkeypatch, name):
    monkeypatch.setattr("shared_core.models.scorers.SECONDS_WORTH_A_THREAD", 0)
    model, training, classes = MODELS[name]
    folder = bundle(**parts_for(model.fit(training, Y % max(classes, 2)), classes))
    runtime = Runtime.load(folder, threads=1)
    assert runtime.rungs["compiled"] == "up"
    decisions, cpu = runtime.decide_many(WITH_MISSING), Runtime.load(folder, rungs=["cpu"])
    assert decisions[0].rung == "compiled"
    assert np.allclose(
        decisions.probabilities, cpu.decide_many(WITH_MISSING).probabilities, 0, 1e-5
    )
    for settings in ({"batch_rows": 1}, {"batch_rows": 37}, {"batch_rows": 1000, "threads": 3}):
        rebatched = Runtime.load(folder, **settings).decide_many(WITH_MISSING)
        assert np.array_equal(rebatched.probabilities, decisions.probabilities)


def random_ensemble(random, dtype, splits, trees, outputs, unbalanced):
    """Return a model with every kind of split and shuffled nodes, and its possible thresholds."""
    numbers = np.append(random.normal(size=splits * 2), [0.0, 1.0, 2.0]).astype(dtype)
    nodes, weights = [], []
    for tree in range(trees):
        leaves, children = [0], {}
        for _ in range(random.integers(splits + 1) if tree else splits):
            parent = leaves.pop(-1 if unbalanced else random.integers(len(leaves)))
            children[parent] = 2 * len(children) + 1, 2 * len(children) + 2
            leaves += children[parent]
        for node in [0, *random.permutation(2 * len(children)) + 1]:
            mode = random.choice(["LEQ", "LT", "GT", "GTE", "EQ", "NEQ"], p=[0.22] * 4 + [0.06] * 2)
            mode = f"BRANCH_{mode}" if node in children else "LEAF"
            test = random.integers(2), random.choice(numbers), random.integers(2)
            nodes.append((3 * tree, node, mode, *test, *children.get(node, (0, 0))))
        tree_outputs = range(outputs) if unbalanced else [tree % outputs]
        weights += [(3 * tree, leaf, k, random.normal()) for leaf in leaves for k in tree_outputs]
    names = (
        "treeids nodeids modes featureids values missing_value_tracks_true truenodeids falsenodeids"
    )
    attributes = {
        f"nodes_{n}": list(c) for n, c in zip(names.split(), zip(*nodes, strict=True), strict=True)
    }
    names = ["treeids", "nodeids", "ids", "weights"]
    attributes |= {
        f"target_{n}": list(c) for n, c in zip(names, zip(*weights, strict=True), strict=True)
    }
    for name in ("nodes_values", "target_weights") if dtype == np.float64 else ():
        attributes[f"{name}_as_tensor"] = numpy_helper.from_array(
            np.array(attributes.pop(name), dtype)
        )
    node = helper.make_node(
        "TreeEnsembleRegressor", ["x"], ["y"], domain="ai.onnx.ml", n_targets=outputs, **attributes
    )
    graph_input = helper.make_tensor_value_info(
        "x", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), [None, 2]
    )
    graph_output = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3)]
    graph = helper.make_graph([node], "g", [graph_input], [graph_output])
    return helper.make_model(graph, opset_imports=opsets, ir_version=8), numbers


def open_graph(folder, model):
    graph = OnnxGraph(Folder(write(folder, onnx=model.SerializeToString())), "model.onnx", None)
    return graph, onnx_session.open_run(graph, onnx_session.CPU, 1, 0)


@given(
    st.integers(0, 2**32),
    st.sampled_from([np.float32, np.float64]),
    st.sampled_from([(0, 2), (1, 1), (9, 19), (127, 2), (128, 2), (1500, 1)]),
    st.integers(1, 3),
    st.booleans(),
)
def test_random_trees_match_onnx_runtime(tmp_path_factory, seed, dtype, sizes, outputs, unbalanced):
    random = np.random.default_rng(seed)
    model, numbers = random_ensemble(random, dtype, *sizes, outputs, unbalanced)
    graph, run = open_graph(tmp_path_factory.mktemp("trees"), model)
    adjacent = [np.nextafter(numbers, dtype(side)) for side in (-9, 9)]
    matrix = random.choice(np.concatenate([numbers, *adjacent]), (300, 2))
    matrix[random.random(matrix.shape) < 0.1] = np.nan
    program = translate(graph, 2)
    together = program(matrix)
    assert np.allclose(together, run({"x": matrix}), 0, 1e-5)
    assert np.array_equal(together[:9], np.concatenate([program(row[None]) for row in matrix[:9]]))


def test_an_unbalanced_tree_takes_memory_linear_in_its_nodes(tmp_path):
    model, _ = random_ensemble(np.random.default_rng(0), np.float32, 2000, 1, 1, True)
    steps = translate(open_graph(tmp_path, model)[0], 2)._steps
    (trees,) = (step for step in steps if isinstance(step, forest.Forest))
    assert sum(array.nbytes for array in trees._walk.args) < 20 * 4001


def test_an_unsupported_graph_falls_back_to_the_cpu_with_a_reason(load):
    model = make_pipeline(PCA(2), ensemble.RandomForestClassifier(3)).fit(X, Y)
    runtime = load(**parts_for(model, 3))
    assert runtime.rungs["compiled"] == "down: the graph has the unsupported operator MatMul"
    assert runtime.decide(X[0]).rung == "cpu"
    assert load().rungs["compiled"] == "down: it is for tree ensembles, and the graph has none"


def test_the_rung_is_down_if_it_disagrees_with_onnx_runtime(load, monkeypatch):
    # This makes the program wrong only exactly at a threshold, where no example falls.
    monkeypatch.setattr("shared_core.models.compiled.ensemble.LT", 99)
    runtime = load(**parts_for(XGBClassifier(n_estimators=5).fit(X, Y), 3))
    assert "does not give the scores" in runtime.rungs["compiled"]
    assert runtime.decide(X[0]).rung == "cpu"


def test_a_graph_with_a_batch_size_of_one_is_compiled_for_any_batch_size(load):
    parts = parts_for(XGBClassifier(n_estimators=5).fit(X, Y), 3)
    model = onnx.load_from_string(parts["onnx"])
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    decisions = load(**parts | {"onnx": model.SerializeToString()}).decide_many(X[:50])
    assert decisions[0].rung == "compiled"
    assert np.array_equal(decisions.probabilities, load(**parts).decide_many(X[:50]).probabilities)
