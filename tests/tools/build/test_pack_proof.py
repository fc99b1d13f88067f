"""Tests that the parity test catches injected bugs, and the self-test catches later changes."""

import json
import re
import tomllib

import joblib
import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn import linear_model, model_selection
from sklearn.preprocessing import StandardScaler

from laya_plugins import BundleError, LayaError, Runtime, pack
from laya_plugins.build.pack import templates, trees
from laya_plugins.build.pack.convert import features, scalers
from laya_plugins.build.pack.convert import xgboost as xgboost_reader
from shared_core.models.compiled.scorer import CompiledScorer
from shared_core.stages.encode.encoder import NumberEncoder
from tests.commands import run
from tests.tools.build.test_pack_parity import CITIES, NUMBERS, TREES, encoded, forest, table, typed

pytestmark = pytest.mark.filterwarnings("ignore")

FRAME, Y, FRESH = table(gaps=0.05)
BOOSTER = xgboost.XGBClassifier(**TREES, enable_categorical=True).fit(typed(FRAME, CITIES), Y)


def assert_refused(model, sample, tmp_path, description="records"):
    with pytest.raises(
        LayaError, match=rf"nothing was written: the bundle differs on .* {description}:"
    ):
        pack(model, data=sample, out=tmp_path / "m")
    assert list(tmp_path.iterdir()) == []


def test_a_bug_in_the_runtimes_encoder_is_caught(tmp_path, monkeypatch):
    encode = NumberEncoder.__call__
    monkeypatch.setattr(NumberEncoder, "__call__", lambda *args: encode(*args).round(1))
    assert_refused(BOOSTER, FRAME, tmp_path)


def test_a_bug_in_a_scaler_is_caught(tmp_path, monkeypatch):
    model = encoded(StandardScaler(), forest()).fit(FRAME, Y)
    monkeypatch.setattr(scalers, "_division_step", lambda _, scale: ("Div", scale * 1.01))
    assert_refused(model, FRAME, tmp_path)


@pytest.mark.parametrize("sample", [FRAME, typed(FRAME, CITIES)], ids=["strings", "typed"])
def test_wrong_category_codes_are_caught(tmp_path, monkeypatch, sample):
    read = xgboost_reader._categories
    monkeypatch.setattr(xgboost_reader, "_categories", lambda *args: read(*args)[::-1])
    assert_refused(BOOSTER, sample, tmp_path)


@pytest.mark.parametrize(
    ("table", "sample"),
    [
        ([0, 1, 2, 3, 4, 1, np.nan, np.nan], FRAME[FRAME["city"] != "Zug"]),
        ([0, 1, 2, 3, 4, 5, 1, np.nan], FRAME),
    ],
    ids=["known", "unknown"],
)
def test_a_wrong_code_for_a_category_outside_the_sample_is_caught(
    tmp_path, monkeypatch, table, sample
):
    monkeypatch.setattr(
        features.Features, "codes", lambda self, index, known: self.look_up(index, known, table)
    )
    assert_refused(BOOSTER, sample, tmp_path, "variants of the records")


def test_a_wrong_decision_threshold_is_caught(tmp_path, monkeypatch):
    model = model_selection.FixedThresholdClassifier(encoded(forest()), threshold=0.3).fit(FRAME, Y)
    write = templates.write

    def write_wrong_threshold(folder, name, version, section, schema):
        write(folder, name, version, section | {"threshold": 0.35}, schema)

    monkeypatch.setattr(templates, "write", write_wrong_threshold)
    assert_refused(model, FRAME, tmp_path)


@pytest.mark.parametrize(
    "model",
    [forest(), xgboost.XGBClassifier(**TREES), lightgbm.LGBMClassifier(**TREES, verbose=-1)],
    ids=lambda model: type(model).__name__,
)
def test_a_split_shift_too_small_for_the_sample_to_show_is_caught(tmp_path, monkeypatch, model):
    model.fit(FRAME[NUMBERS], Y)
    write_tree = trees._write_tree

    def write_shifted_tree(attributes, tree_id, tree):
        nodes = [n if isinstance(n, dict) else n._replace(test=n.test + 1e-7) for n in tree]
        write_tree(attributes, tree_id, nodes)

    monkeypatch.setattr(trees, "_write_tree", write_shifted_tree)
    assert_refused(model, FRESH[NUMBERS], tmp_path, "variants of the records")


@pytest.fixture
def folder(tmp_path):
    return pack(BOOSTER, data=FRAME, out=tmp_path / "m")


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_the_self_test_holds_synthetic_records_with_the_originals_scores(folder):
    stored = json.loads((folder / "self_test.json").read_text())
    records = (
        FRAME[:0]
        .reindex(range(32))
        .assign(**dict(zip(stored["features"], zip(*stored["records"], strict=True), strict=True)))
    )
    numbers = records[NUMBERS].astype(float)
    expected = BOOSTER.predict_proba(typed(records.assign(**numbers), CITIES))
    np.testing.assert_allclose(stored["scores"], expected, atol=1e-7)
    assert numbers.isna().any(axis=None)
    assert not numbers.isin(FRAME[NUMBERS].stack().dropna().tolist()).any(axis=None)


def test_a_bundle_with_another_model_or_order_of_features_does_not_load(folder, tmp_path):
    inverted_model = xgboost.XGBClassifier(**TREES, enable_categorical=True).fit(
        typed(FRAME, CITIES), 1 - Y
    )
    original_bytes = (folder / "model.onnx").read_bytes()
    swapped = pack(inverted_model, data=FRAME, out=tmp_path / "other") / "model.onnx"
    (folder / "model.onnx").write_bytes(swapped.read_bytes())
    with pytest.raises(BundleError, match=r"cpu is down: its scores differ .* self_test.json"):
        Runtime.load(folder)
    (folder / "model.onnx").write_bytes(original_bytes)
    for old, new in ('"a"', '"x"'), ('"b"', '"a"'), ('"x"', '"b"'):
        edit(folder / "laya.toml", f"name = {old}", f"name = {new}")
    with pytest.raises(BundleError, match="its scores differ"):
        Runtime.load(folder)
    (folder / "self_test.json").unlink()
    assert Runtime.load(folder).decide_many(FRESH).sources == ["model"] * 500


def test_a_rung_that_fails_the_self_test_is_down_and_the_next_answers(folder, monkeypatch, logged):
    monkeypatch.setattr("shared_core.models.compiled.rung.TOLERANCE", 1)
    call = CompiledScorer.__call__
    monkeypatch.setattr(CompiledScorer, "__call__", lambda *args: call(*args) * np.float32(0.9))
    assert Runtime.load(folder).decide(FRESH.iloc[0]).rung == "cpu"
    assert "rung compiled is down: its scores differ" in logged()[0]


def test_manifest_edits_do_not_fail_the_self_test(folder):
    manifest = folder / "laya.toml"
    edit(manifest, 'name = "a"', 'name = "amount"\nmin = -1')
    edit(manifest, 'name = "b"', 'name = "b"\ndefault = 3')
    edit(manifest, 'name = "c"', 'name = "c"\nclip = [-1, 1]')
    edit(manifest, '"Oslo"', '"Christiania"')
    edit(manifest, "[rules]", '[[features]]\nname = "card"\ntype = "id"\n\n[rules]')
    record = {"amount": 0, "city": "Christiania", "card": "c"}
    assert Runtime.load(folder).decide(record).source == "model"


def test_a_manifest_that_rejects_every_self_test_record_logs_a_warning(folder, logged):
    edit(
        folder / "laya.toml",
        'name = "a"\ntype = "number"\noptional = true',
        'name = "a"\ntype = "number"\nmin = 99',
    )
    Runtime.load(folder)
    assert "the model is not tested at load" in logged()[0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format":1', '"format":2', "upgrade"),
        ('"tolerance":[', '"tolerance":[1,', "the lengths of"),
    ],
)
def test_an_unreadable_self_test_fails_the_load(folder, old, new, message):
    edit(folder / "self_test.json", old, new)
    with pytest.raises(BundleError, match=message):
        Runtime.load(folder)


def test_a_label_gives_the_accuracy_and_a_warning_near_chance(tmp_path, logged):
    frame = FRAME[NUMBERS].fillna(0)
    model = linear_model.LogisticRegression().fit(frame, Y)
    joblib.dump(model, tmp_path / "model.joblib")
    frame.assign(y=Y, noise=Y[::-1]).to_csv(tmp_path / "sample.csv", index=False)
    command = "pack", tmp_path / "model.joblib", "--data", tmp_path / "sample.csv", "--label"
    result = run(*command, "y", "--out", tmp_path / "right", "--classes", "allow,block")
    assert f"accuracy on the sample is {model.score(frame, Y):.1%}" in result.stderr
    assert logged() == []
    report = json.loads(run(*command, "noise", "--out", tmp_path / "wrong", "--json").stdout)
    assert report["accuracy"] == pytest.approx(model.score(frame, Y[::-1]))
    assert "is near chance" in logged()[0]


def test_the_next_version_keeps_all_that_the_old_manifest_had(tmp_path):
    frame = FRAME.assign(note="late")
    old = pack(BOOSTER, data=frame, out=tmp_path / "old", classes=["allow", "block"])
    edit(old / "laya.toml", 'kind = "classes"', 'kind = "classes"\nthreshold = 0.2')
    edit(old / "laya.toml", 'name = "a"', 'name = "a"\nsensitive = true\nclip = [-9, 9]')
    edit(old / "laya.toml", 'name = "city"', 'name = "city"\nmatch = "exact"\ndefault = "Ulm"')
    new = pack(BOOSTER.get_booster(), data=FRAME, from_bundle=old, out=tmp_path / "new")
    before, after = (tomllib.loads((path / "laya.toml").read_text()) for path in (old, new))
    assert after == before | {"version": "v2"}
    assert after["model"]["trained_as"] == ["0", "1"]


def test_repacking_drops_the_old_models_threshold_but_keeps_the_users(tmp_path):
    model = model_selection.FixedThresholdClassifier(encoded(forest()), threshold=0.3).fit(FRAME, Y)
    old = pack(model, data=FRAME, out=tmp_path / "old")
    new = pack(BOOSTER, data=FRAME, from_bundle=old, out=tmp_path / "new")
    found = [re.findall("(?m)^threshold.*", (f / "laya.toml").read_text()) for f in (old, new)]
    assert found == [["threshold = 0.3"], []]
    edit(old / "laya.toml", "threshold = 0.3", "threshold = 0.1")
    new = pack(model, data=FRAME, from_bundle=old, out=tmp_path / "newer")
    assert "threshold = 0.1\n" in (new / "laya.toml").read_text()
