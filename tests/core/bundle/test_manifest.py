import pytest

from laya_plugins import BundleError, Runtime
from tests.bundles import AMOUNT, feature


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"fallback_action": ["review"]},
            "unknown key 'fallback_action'; did you mean 'fallback_actions'",
        ),
        ({"cache": {"sise": 3}}, "cache: unknown key 'sise'; did you mean 'size'"),
        ({"cache": {"mode": "exakt"}}, "cache.mode: 'exakt' is not a choice; did you mean 'exact'"),
        ({"cache": {"size": 0}}, "cache.size"),
        (
            {"features": [feature("a", maen=1)]},
            "features[0]: unknown key 'maen'; did you mean 'mean'",
        ),
        ({"features": [feature("a", "numbr")]}, "did you mean 'number'"),
        ({"features": [feature("a", std=0)]}, "features[0].std (a)"),
        ({"features": [feature("a", min=2, max=1)]}, "min is above max"),
        ({"features": [feature("a", min=2, default=1)]}, "default is outside"),
        ({"features": [feature("a", "category")]}, "needs `values`"),
        ({"features": [feature("a", "category", values=["x", "x"])]}, "lists 'x' twice"),
        ({"features": [feature("a", "vector")]}, "add the key `size`"),
        ({"features": [AMOUNT, AMOUNT]}, "lists 'amount' twice"),
        ({"features": [AMOUNT, feature("b")]}, "takes 1 values a record, but the features give 2"),
        ({"features": [feature("a", "id")]}, "no feature reaches the model"),
        ({"version": None}, "add the key `version`"),
        ({"version": 3}, "version: Expected `str`"),
        ({"format": 2}, "upgrade laya-plugins"),
        ({"name": "../x"}, "no slash"),
        ({"actions": ["allow"]}, "model.classes has 'block', which is not an action"),
        ({"fallback_actions": ["hold"]}, "fallback_actions has 'hold'"),
        ({"gate": [{"when": "confidence < 1"}]}, "gate[0]: a gate needs"),
        ({"model": {"path": "absent.onnx"}}, "has no file 'absent.onnx'"),
        ({"model": {"path": "../model.onnx"}}, "outside the bundle"),
        ({"model": {"path": "/etc/hostname"}}, "outside the bundle"),
        ({"onnx": b"not a model"}, "model.onnx: cannot be read as ONNX"),
        ({"files": {"laya.toml": "name = "}}, "not valid TOML"),
        ({"files": {"laya.toml": b"a = 1\nname = '\xe9'"}}, "laya.toml:2: not UTF-8"),
    ],
)
def test_a_manifest_error_says_what_is_wrong_and_where(load, overrides, message):
    with pytest.raises(BundleError, match=r"^\[BundleError\]") as caught:
        load(**overrides)
    assert message in str(caught.value)


def test_a_link_cannot_lead_out_of_the_bundle(bundle):
    inside, outside = bundle(), bundle()
    (inside / "model.onnx").unlink()
    (inside / "model.onnx").symlink_to(outside / "model.onnx")
    with pytest.raises(BundleError, match="outside the bundle"):
        Runtime.load(inside)


def test_a_folder_without_a_manifest_is_refused(tmp_path):
    with pytest.raises(BundleError, match="is not a bundle"):
        Runtime.load(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_boms_and_windows_line_endings_do_not_change_the_bundle(bundle, encoding):
    folder = bundle(rules="# note\nrule big {\n when: amount > 5\n then: force review\n}\n")
    before = Runtime.load(folder).digest
    for name in ("laya.toml", "rules.laya"):
        text = (folder / name).read_text().replace("\n", "\r\n")
        (folder / name).write_bytes(text.encode(encoding))
    runtime = Runtime.load(folder)
    assert (runtime.decide({"amount": 6}).action, runtime.digest) == ("review", before)


def test_actions_default_to_the_classes(load):
    assert load(actions=None).decide({"amount": 500}).action == "block"


def test_settings_come_from_keywords_then_the_environment(load, monkeypatch):
    monkeypatch.setenv("LAYA_PLUGINS_RUNGS", "cpu")
    assert list(load().rungs) == ["cpu"]
    assert list(load({"rungs": ["cpu", "rules"]}).rungs) == ["cpu", "rules"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_row": 4}, "did you mean 'batch_rows'"),
        ({"batch_rows": "many"}, "LAYA_PLUGINS_BATCH_ROWS"),
        ({"rungs": ["gpu"]}, "no rung 'gpu'"),
    ],
)
def test_an_invalid_setting_is_refused(load, settings, message):
    with pytest.raises(BundleError, match=message):
        load(settings)


def test_a_misspelt_variable_is_reported(load, monkeypatch, caplog):
    monkeypatch.setenv("LAYA_PLUGINS_APIKEY", "secret")
    load()
    assert "did you mean 'LAYA_PLUGINS_API_KEY'" in caplog.text
    assert "secret" not in caplog.text
