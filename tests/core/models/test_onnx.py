"""ONNX classifiers, as the common exporters write them."""

import os
import subprocess
import sys

import numpy as np
import onnx
import onnxmltools
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_wine
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import XGBClassifier

from laya_plugins import BundleError, Runtime
from tests.bundles import by_amount, feature, graph, linear, spy

X, Y = load_wine(return_X_y=True)
X = X.astype(np.float32)
NUMBERS = [feature(f"f{i}") for i in range(X.shape[1])]


def export(model):
    types = [("x", FloatTensorType([None, X.shape[1]]))]
    if isinstance(model, XGBClassifier):
        return onnxmltools.convert_xgboost(model, initial_types=types)
    if isinstance(model, LGBMClassifier):
        return onnxmltools.convert_lightgbm(model, initial_types=types)
    return to_onnx(model, X[:1])


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize(
    "model",
    [
        RandomForestClassifier(10, random_state=0),
        GradientBoostingClassifier(n_estimators=10),
        make_pipeline(StandardScaler(), LogisticRegression()),
        XGBClassifier(n_estimators=10),
        LGBMClassifier(n_estimators=10, verbose=-1),
    ],
    ids=lambda model: type(model).__name__,
)
def test_each_exporters_default_output_is_served(load, model, count):
    model.fit(X, Y % count)
    classes = ["allow", "block", "review"][:count]
    runtime = load(
        onnx=export(model).SerializeToString(), features=NUMBERS, model={"classes": classes}
    )
    calls = spy(runtime)
    assert np.allclose(runtime.decide_many(X).probabilities, model.predict_proba(X), atol=1e-5)
    assert calls == [len(X)]


def test_trees_give_a_record_the_same_scores_in_any_batch(load):
    model = RandomForestClassifier(200, min_samples_leaf=9, random_state=0).fit(X, Y % 2)
    runtime = load(
        {"threads": 2},
        onnx=export(model).SerializeToString(),
        features=NUMBERS,
        cache={"mode": "off"},
    )
    separate = [list(runtime.decide(row).probabilities.values()) for row in X]
    assert runtime.decide_many(X).probabilities.tolist() == separate


def test_a_pipeline_with_an_input_for_each_column(load):
    frame = pd.DataFrame({"net amount": X[:, 0], "shade": np.where(X[:, 9] > 5, "dark", "pale")})
    columns = make_column_transformer(
        (StandardScaler(), ["net amount"]), (OneHotEncoder(handle_unknown="ignore"), ["shade"])
    )
    model = make_pipeline(columns, LogisticRegression()).fit(frame, Y % 2)
    features = [feature("shade", "category", values=["pale", "dark"]), feature("net amount")]
    runtime = load(
        onnx=to_onnx(model, frame.astype({"shade": object})[:1]).SerializeToString(),
        features=features,
    )
    frame.loc[0, "shade"] = "green"
    assert np.allclose(
        runtime.decide_many(frame).probabilities, model.predict_proba(frame), atol=1e-5
    )


def test_classes_in_the_wrong_order_are_refused(load):
    model = LogisticRegression().fit(X[:, :1], np.where(Y, "allow", "block"))
    with pytest.raises(
        BundleError, match=r"gives \['allow', 'block'\]; list model.classes in that"
    ):
        load(
            onnx=to_onnx(model, X[:1, :1]).SerializeToString(),
            model={"classes": ["block", "allow"]},
        )


@pytest.mark.parametrize(
    ("text", "scores"),
    [
        ("(float[N, 1] x) => (float[N, 1] y) { y = Sigmoid(x) }", "probabilities"),
        ("(float[N] x) => (float[N] y) { y = Sigmoid(x) }", "probabilities"),
        ("(float[N, 1] x) => (float[N, 1] y) { y = Identity(x) }", "logits"),
        ("(double[N, 1] x) => (double[N, 1] y) { y = Identity(x) }", "logits"),
        ("(float16[N, 1] x) => (float16[N, 1] y) { y = Identity(x) }", "logits"),
        ("(int64[N, 1] x) => (float[N, 1] y) { y = Cast<to = 1>(x) }", "logits"),
        ("(float[N, 1, 1] x) => (float[N, 1, 1] y) { y = Identity(x) }", "logits"),
        ("(float[1, 1] x) => (float[1, 1] y) { y = Identity(x) }", "logits"),
        ("(float[8, 1] x) => (float[8, 1] y) { y = Identity(x) }", "logits"),
        ("(float[N, 1] x) => (float[N, 2] y) <float[2] w = {0, 1}> { y = Mul(x, w) }", "logits"),
        (
            "(float[N, 1] x) => (float[1, 1] y) <int64[2] s = {1, 1}> { y = Reshape(x, s) }",
            "logits",
        ),
    ],
)
def test_graphs_of_various_shapes_and_dtypes_are_served(load, text, scores):
    amounts = np.array([[-2.0], [0], [3]])
    decisions = load(onnx=graph(f"g {text}"), model={"scores": scores}).decide_many(amounts)
    block = 1 / (1 + np.exp(-amounts))
    assert np.allclose(decisions.probabilities, np.hstack([1 - block, block]), atol=1e-6)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (
            {"onnx": graph("g (float[N, 1] x) => (float[N, 1] y) { y = Neg(x) }")},
            'set model.scores = "logits"',
        ),
        ({"onnx": linear([[1, 2, 3]], [0, 0, 0])}, "gives 3 scores a record"),
        (
            {"onnx": graph("g (float[N, 1] x) => (int64[N] y) { y = ArgMax(x) }")},
            "no output of scores",
        ),
        (
            {"onnx": graph("g (float[N, 1] x) => (float[N] y) { y = Nonsense(x) }")},
            "cannot load the model",
        ),
        ({"model": {"output": "q"}}, "no output of scores named 'q'"),
        ({"model": {"input": "z"}}, "no input 'z'"),
    ],
)
def test_a_model_that_does_not_fit_the_manifest_is_refused(load, parts, message):
    with pytest.raises(BundleError, match=message):
        load(**parts)


def test_an_ambiguous_output_must_be_named(load):
    two_outputs = graph(
        "g (float[N, 1] x) => (float[N, 1] a, float[N, 1] b) { a = Sigmoid(x) b = Neg(x) }"
    )
    with pytest.raises(BundleError, match=r"model\.output"):
        load(onnx=two_outputs)
    assert load(onnx=two_outputs, model={"output": "a"}).decide([3]).action == "block"


def test_rows_that_influence_each_other_run_one_by_one(load, caplog):
    centred = graph("""g (float[N, 1] x) => (float[N, 1] y) <int64[1] rows = {0}>
        { mean = ReduceMean(x, rows)  z = Add(x, mean)  y = Sigmoid(z) }""")
    assert load(onnx=centred).decide_many([[-1], [1000]]).actions == ["allow", "block"]
    assert "row by row" in caplog.text


def test_weights_in_a_second_file_count_in_the_digest(bundle):
    folder = bundle()
    model = onnx.load_from_string(by_amount())
    for weights in model.graph.initializer:
        weights.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weights), weights.name)
        )
    onnx.save(
        model, folder / "model.onnx", save_as_external_data=True, location="w", size_threshold=0
    )
    runtime = Runtime.load(folder)
    assert runtime.decide([1]).action == "allow"
    (folder / "w").write_bytes((-np.fromfile(folder / "w", np.float32)).tobytes())
    runtime.reload(folder)
    assert runtime.decide([1]).action == "block"


def test_onnx_runtime_is_told_not_to_report_usage():
    check = (
        "import os; from laya_plugins import Runtime; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    clean = {name: value for name, value in os.environ.items() if not name.startswith("ORT_")}
    assert subprocess.check_output([sys.executable, "-c", check], env=clean).strip() == b"1"
