"""Tests of Python models, which are served without conversion from files in their bundle."""

import json

import catboost
import joblib
import lightgbm
import numpy as np
import pytest
import xgboost
import yaml
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from laya_plugins import BundleError, LayaError, Runtime, pack
from tests.commands import lines, report, run
from tests.tools.build.test_pack_parity import (
    CATBOOST,
    CITIES,
    LIGHTGBM,
    NUMBERS,
    assert_same,
    encoded,
    forest,
    table,
    texts,
    typed,
)

pytestmark = pytest.mark.filterwarnings("ignore")

FRAME, Y, FRESH = table()
LOAD, SECOND_LOAD = f"{__name__}:load", f"{__name__}:load_too"


def load(bundle):
    return joblib.load(bundle / "model.joblib")


def load_too(bundle):
    return load(bundle)


@pytest.fixture
def packed(tmp_path):
    def packed(model, sample=FRAME, version="v1", factory=LOAD, **options):
        (weights := tmp_path / f"weights-{version}").mkdir()
        joblib.dump(model, weights / "model.joblib")
        options |= {"name": "m", "version": version, "out": tmp_path / version}
        return pack(factory, files=weights, data=sample, **options)

    return packed


@pytest.fixture
def versions(packed, monkeypatch):
    """Return two models and their bundles. The second model is trained on random labels."""
    monkeypatch.setenv("LAYA_PLUGINS_MODEL", LOAD)
    noise = np.random.default_rng(0).integers(2, size=len(Y))
    models = [encoded(forest()).fit(FRAME, labels) for labels in (Y, noise)]
    return models, [
        packed(model, version=f"v{number}") for number, model in enumerate(models, start=1)
    ]


def with_integers(frame):
    return frame.assign(shop=(frame["a"] * 3).astype(int))


@pytest.mark.parametrize(
    ("model", "prepare"),
    [
        (encoded(forest()), lambda frame: frame),
        (lightgbm.LGBMClassifier(**LIGHTGBM), lambda frame: typed(frame, CITIES)),
        (catboost.CatBoostClassifier(**CATBOOST, cat_features=["city", "shop"]), with_integers),
    ],
    ids=["strings", "category", "integers"],
)
def test_the_model_receives_categories_that_the_sample_lacked(packed, model, prepare):
    model.fit(prepare(FRAME), Y)
    sample = prepare(FRAME)[FRAME["city"].isin(["Oslo", "Ulm"])]
    if sample["city"].dtype == "category":
        sample = sample.assign(city=sample["city"].cat.remove_unused_categories())
    runtime = Runtime.load(packed(model, sample), model=LOAD)
    # Records that differ only in an unlisted value must not share an entry of the cache.
    for city in CITIES:
        assert_same(runtime, model, prepare(FRESH.assign(city=city)))
    assert runtime.decide(prepare(FRESH.assign(city="Zug")).iloc[0]).flags == ("unlisted:city",)


class IntegerDetector:
    """A model whose answer shows whether it received integers."""

    def predict_proba(self, frame):
        return np.full(len(frame), 0.9 if frame["shop"].dtype.kind == "i" else 0.1)


def test_a_fraction_does_not_change_the_dtype_of_other_rows_in_its_batch(packed):
    runtime = Runtime.load(packed(IntegerDetector(), with_integers(FRAME)[["shop"]]), model=LOAD)
    assert runtime.decide_many([{"shop": 1}, {"shop": 1.5}]).actions == ["1", "0"]


class CategoryCodeModel:
    def predict_proba(self, frame):
        return frame["city"].cat.codes.to_numpy() / 10


def test_a_new_category_does_not_change_the_codes_of_other_rows_in_its_batch(packed):
    runtime = Runtime.load(
        packed(CategoryCodeModel(), typed(FRAME, CITIES)[["a", "city"]]), model=LOAD
    )
    decisions = runtime.decide_many([{"a": 0, "city": city} for city in ("Bern", "Kiel", "Paris")])
    assert decisions.probabilities[:, 1] == pytest.approx([0.6, 0.1, 0.6])


def test_a_factory_is_imported_only_if_the_deployment_names_it(packed):
    folder = packed(encoded(forest()).fit(FRAME, Y))
    for settings in ({}, {"model": SECOND_LOAD}):
        with pytest.raises(BundleError, match="which the setting `model` does not name"):
            Runtime.load(folder, **settings)
    for factories in ([SECOND_LOAD, LOAD], f"{SECOND_LOAD},{LOAD}"):
        assert Runtime.load(folder, model=factories).decide(FRESH.iloc[0]).source == "model"


def test_check_compares_the_two_versions(versions, tmp_path):
    (old, new), folders = versions
    FRESH.to_csv(tmp_path / "fresh.csv", index=False)
    arguments = "--against", folders[0], "--data", tmp_path / "fresh.csv"
    found = report("check", folders[1], *arguments, "--max-disagreement", 0.05)
    assert not found["passed"]
    assert found["changed"] == (old.predict(FRESH) != new.predict(FRESH)).sum()
    assert {change["cause"] for change in found["changes"]} == {"model"}


def test_a_canary_that_answers_at_random_is_rolled_back(versions):
    _, (old, new) = versions
    with Runtime.load(old, candidate=new, rollout="canary", shadow_share=1) as runtime:
        for _ in range(20):
            runtime.decide_many(FRESH)
            runtime._registry.poll()
        assert runtime.stats()["rollout"]["state"] == "rolled back"


def test_a_trace_verifies_with_each_versions_own_files(versions, tmp_path):
    _, (old, new) = versions
    with Runtime.load(old, trace_dir=tmp_path / "trace") as runtime:
        runtime.decide_many(FRESH[:50].assign(city=" a city of its own "))
        runtime.reload(new)
        runtime.decide_many(FRESH[:50])
    for folder in (old, new):
        (folder / "model.joblib").unlink()
    assert report("audit", "verify", tmp_path / "trace")["passed"]


def test_swapped_weights_fail_the_self_test(versions):
    _, (old, new) = versions
    (old / "model.joblib").write_bytes((new / "model.joblib").read_bytes())
    with pytest.raises(BundleError, match="differ from the packed model's"):
        Runtime.load(old)


def test_each_export_has_its_files_and_names_its_factory(versions, packed, tmp_path, monkeypatch):
    (model, _), (folder, _) = versions
    for platform in ("ray", "bento", "triton"):
        assert run("export", platform, folder, tmp_path / platform).exit_code == 0
        [weights] = (tmp_path / platform).rglob("model.joblib")
        assert weights.read_bytes() == (folder / "model.joblib").read_bytes()
    ray = yaml.safe_load((tmp_path / "ray/serve.yaml").read_text())
    bento = (tmp_path / "bento/service.py").read_text()
    assert ray["applications"][0]["args"]["model"] == LOAD
    assert json.dumps({"name": "LAYA_PLUGINS_MODEL", "value": LOAD}) in bento
    assert json.dumps(LOAD) in (tmp_path / "triton/m/config.pbtxt").read_text()
    monkeypatch.setenv("LAYA_PLUGINS_MODEL", SECOND_LOAD)
    refused = run("export", "triton", packed(model, FRAME, "v3", SECOND_LOAD), tmp_path / "triton")
    assert "does not name the factory" in str(refused.exception)


def test_the_next_version_has_none_of_the_old_models_files(versions, tmp_path):
    (model, _), (old, _) = versions
    (old / "notes.txt").write_text("mine")
    new = pack(model, data=FRAME, from_bundle=old, out=tmp_path / "next")
    assert [(new / name).exists() for name in ("model.joblib", "notes.txt")] == [False, True]
    assert Runtime.load(new).decide(FRESH.iloc[0]).rung == "compiled"


@pytest.mark.parametrize(
    ("model", "name", "message"),
    [(LOAD, "stats.json", "has its own stats.json"), ("m.onnx", "a", "is for a Python model")],
)
def test_files_are_refused_with_a_reserved_name_or_without_a_factory(
    tmp_path, model, name, message
):
    with pytest.raises(LayaError, match=message):
        pack(model, files=lines(tmp_path / name, []), data=FRAME, out=tmp_path / "m")


def test_a_sparse_sample_stays_sparse(packed):
    x = sparse.csr_matrix(FRAME[NUMBERS].to_numpy("f4").clip(0))
    model = xgboost.XGBClassifier(n_estimators=9).fit(x[:1000], Y[:1000])
    assert_same(Runtime.load(packed(model, x[:1000]), model=LOAD), model, x[1000:])


def test_a_classifier_with_only_predict(packed):
    sample, labels = texts(500, 0)
    model = make_pipeline(HashingVectorizer(), LinearSVC()).fit(
        sample, np.take(list("xyz"), labels)
    )
    fresh, runtime = texts(200, 1)[0], Runtime.load(packed(model, sample), model=LOAD)
    assert_same(runtime, model, fresh, [{"text": text} for text in fresh])


def test_a_model_that_needs_the_dtype_category_from_a_csv_file(packed, tmp_path):
    model = lightgbm.LGBMClassifier(**LIGHTGBM).fit(typed(FRAME, CITIES), Y)
    FRAME.to_csv(tmp_path / "sample.csv", index=False)
    runtime = Runtime.load(packed(model, tmp_path / "sample.csv"), model=LOAD)
    assert_same(runtime, model, typed(FRESH, CITIES))
