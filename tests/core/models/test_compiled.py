"""The compiled rung, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from onnxmltools import convert_lightgbm, convert_xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from sklearn import ensemble
from sklearn.datasets import make_classification
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler
from xgboost import XGBClassifier, XGBRegressor

from laya_plugins import Runtime
from shared_core.models import onnx_session
from shared_core.models.compiled import arithmetic_kernels
from tests.bundles import feature, fragile, graph, rung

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
    "mlp": (MLPClassifier((70, 9), max_iter=5, random_state=0), X, 3),
    "mlp, binary": (MLPClassifier((5,), max_iter=5, random_state=0), X, 2),
    "mlp, tanh": (MLPClassifier((5, 3), "tanh", max_iter=5, random_state=0), X, 3),
    "mlp, scores": (MLPRegressor(hidden_layer_sizes=(17,), max_iter=5, random_state=0), X, 1),
    "linear": (make_pipeline(StandardScaler(), LogisticRegression()), X, 3),
    "linear, binary": (LogisticRegression(), X, 2),
    "linear, scores": (Ridge(), X, 1),
    "scaled": (make_pipeline(StandardScaler(), ensemble.RandomForestRegressor(11)), X, 1),
}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", MODELS)
def test_each_exporters_scores_do_not_depend_on_batch_size_or_threads(bundle, monkeypatch, name):
    monkeypatch.setattr("shared_core.pipeline.fused.SECONDS_WORTH_A_THREAD", 0)
    model, training, classes = MODELS[name]
    folder = bundle(**parts_for(model.fit(training, Y % max(classes, 2)), classes))
    runtime = Runtime.load(folder, threads=1)
    assert runtime.rungs["compiled"] == "up"
    rows = X if name.startswith(("mlp", "linear")) else WITH_MISSING
    decisions, cpu = runtime.decide_many(rows), Runtime.load(folder, rungs=["cpu"])
    assert {decision.rung for decision in decisions} == {"compiled"}
    assert np.allclose(decisions.probabilities, cpu.decide_many(rows).probabilities, 0, 1e-5)
    for settings in ({"batch_rows": 1}, {"batch_rows": 37}, {"batch_rows": 1000, "threads": 3}):
        rebatched = Runtime.load(folder, **settings).decide_many(rows)
        assert np.array_equal(rebatched.probabilities, decisions.probabilities)


def test_an_unsupported_graph_falls_back_to_the_cpu_with_a_reason(load):
    model = make_pipeline(PCA(2), ensemble.RandomForestClassifier(3)).fit(X, Y)
    runtime = load(**parts_for(model, 3))
    assert runtime.rungs["compiled"] == "down: the graph has the unsupported operator MatMul"
    assert runtime.decide(X[0]).rung == "cpu"
    assert load(onnx=fragile()).rungs["compiled"].startswith("down: it is for trees, and for")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (MLPClassifier((600, 600), max_iter=1), "such large matrix products"),
        (MLPClassifier((100,), "tanh", max_iter=1), "so many functions such as tanh"),
    ],
)
def test_a_network_that_onnx_runtime_runs_as_fast_is_left_to_it(load, model, reason):
    runtime = load(**parts_for(model.fit(X[:50], Y[:50]), 3))
    assert reason in runtime.rungs["compiled"]
    assert runtime.decide(X[0]).rung == "cpu"


@pytest.mark.parametrize(
    "body",
    [
        "h = MatMul(x, w)  r = Relu(h)  s = Add(r, b)  y = MatMul(s, v)",
        "h = Gemm(x, w, b)  s = Add(b, h)  m = Max(s, b)  y = Gemm<transB = 1>(m, u)",
        "h = Gemm(x, w, b)  r = Relu(h)  s = Add(r, h)  y = MatMul(s, v)",
    ],
    ids=["a bias after the activation", "two biases and a floor", "a skip connection"],
)
def test_layers_are_merged_only_where_that_keeps_their_meaning(load, body):
    random = np.random.default_rng(0)
    constants = ", ".join(
        f"float{list(shape)} {name} = {{{', '.join(map(str, random.normal(size=shape).ravel()))}}}"
        for name, shape in {"w": (6, 4), "b": (4,), "v": (4, 1), "u": (1, 4)}.items()
    )
    parts = parts_for(Ridge().fit(X, Y), 1)
    parts["onnx"] = graph(f"g (float[N, 6] x) => (float[N, 1] y) <{constants}> {{ {body} }}")
    decisions, cpu = (
        load({"rungs": [name]}, **parts).decide_many(X) for name in ("compiled", "cpu")
    )
    assert np.allclose(decisions.probabilities, cpu.probabilities, 0, 1e-5)


def test_the_rung_is_down_if_it_disagrees_with_onnx_runtime(load, monkeypatch):
    # This makes the program wrong only exactly at a threshold, where no example falls.
    monkeypatch.setattr("shared_core.models.compiled.trees.ensemble.LT", 99)
    runtime = load(**parts_for(XGBClassifier(n_estimators=5).fit(X, Y), 3))
    assert "does not give the scores" in runtime.rungs["compiled"]
    assert runtime.decide(X[0]).rung == "cpu"


def test_onnx_runtime_is_opened_again_when_the_compiled_rung_fails(load, monkeypatch):
    runtime, opened = load(**parts_for(XGBClassifier(n_estimators=5).fit(X, Y), 3)), []
    expected, open_session = runtime.decide_many(X), onnx_session.open_session
    monkeypatch.setattr(
        onnx_session, "open_session", lambda *args: opened.append(args) or open_session(*args)
    )
    rung(runtime).score = lambda batch, rows: 1 / 0
    for _ in range(2):
        decisions = runtime.decide_many(X)
        assert ({d.rung for d in decisions}, decisions.actions) == ({"cpu"}, expected.actions)
    assert len(opened) == 1


def test_a_row_of_zeros_passes_through_a_normalizer(load):
    model = make_pipeline(Normalizer("l1"), LogisticRegression()).fit(X, Y)
    rows = np.vstack([np.zeros(6, np.float32), X[:9]])
    decisions = load({"rungs": ["compiled"]}, **parts_for(model, 3)).decide_many(rows)
    assert np.allclose(decisions.probabilities, model.predict_proba(rows), 0, 1e-5)


def test_the_vectorised_exponential_is_as_precise_as_numpys():
    x = np.append(np.random.default_rng(0).uniform(-760, 720, 9999), [0, np.inf, -np.inf, np.nan])
    code = np.array([(arithmetic_kernels.EXP, 1, 0, 0, 0)], arithmetic_kernels.INSTRUCTION)
    arithmetic_kernels.calculate(code, np.zeros(0), registers := np.stack([x, x]))
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(registers[1], np.exp(x), rtol=5e-16, atol=1e-323)


def test_a_graph_with_a_batch_size_of_one_is_compiled_for_any_batch_size(load):
    parts = parts_for(XGBClassifier(n_estimators=5).fit(X, Y), 3)
    model = onnx.load_from_string(parts["onnx"])
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    decisions = load(**parts | {"onnx": model.SerializeToString()}).decide_many(X[:50])
    assert decisions[0].rung == "compiled"
    assert np.array_equal(decisions.probabilities, load(**parts).decide_many(X[:50]).probabilities)
