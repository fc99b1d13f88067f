"""`pack` and `train` on backfilled data give bundles that compute their own windows."""

import runpy
import tomllib

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

from laya_plugins import InvalidInput, LayaError, Runtime, backfill, pack, train
from tests import checkpoints, commands
from tests.platforms.servers import ROOT
from tests.tools.build.test_backfill import definitions, payments
from tests.windows import window

TABLES = [
    window("recent", seconds=20),
    window("usual", "mean", current=False),
    window("blocks", when="action == 'block'"),
]
ANY_TIME = {"max_skew_seconds": 1e10}


@pytest.fixture
def filled(tmp_path):
    history = pd.DataFrame(payments(1500, cards=9)).fillna({"amount": 1}).assign(action="allow")
    frame = backfill(history, definitions(tmp_path, TABLES))
    return frame.assign(
        label=np.where(frame["recent"] + frame["amount"] / 30 > 6, "block", "allow")
    )


def decide(bundle, filled):
    with Runtime.load(bundle, **ANY_TIME) as runtime:
        return runtime.decide_many(filled[["payment", "card", "shop", "amount", "at"]])


def features(bundle):
    return {f["name"]: f for f in tomllib.loads((bundle / "laya.toml").read_text())["features"]}


def test_a_packed_model_scores_raw_records_as_it_scored_their_backfill(tmp_path, filled):
    columns = ["usual", "amount", "recent"]
    model = HistGradientBoostingClassifier(max_iter=20).fit(filled[columns], filled["label"])
    first = pack(model, data=filled, windows=tmp_path / "windows.toml", out=tmp_path / "first")
    expected = model.predict_proba(filled[columns])
    np.testing.assert_allclose(decide(first, filled).probabilities, expected, atol=1e-5)
    assert "action" not in features(first)
    assert [features(first)[name].get("optional") for name in ("usual", "recent")] == [None, False]

    file = tmp_path / "history.parquet"
    filled[::-1].to_parquet(file)
    assert commands.report("check", first, "--data", file)["passed"]
    assert commands.report("replay", first, file)["records"] == len(filled)

    columns = ["recent", "amount"]
    linear = LogisticRegression().fit(filled[columns], filled["label"])
    second = pack(linear, data=filled, from_bundle=first, out=tmp_path / "second")
    expected = linear.predict_proba(filled[columns])
    np.testing.assert_allclose(decide(second, filled).probabilities, expected, atol=1e-5)
    assert (features(second)["recent"]["optional"], features(second)["usual"]["model"]) == (
        False,
        False,
    )


def test_a_count_may_be_missing_only_if_the_user_says_so(tmp_path, filled):
    model = HistGradientBoostingClassifier(max_iter=2).fit(filled[["recent"]], filled["label"])
    required = pack(model, data=filled, windows=tmp_path / "windows.toml", out=tmp_path / "a")
    toml = definitions(tmp_path, [TABLES[0] | {"optional": True}])
    optional = pack(model, data=filled, windows=toml, out=tmp_path / "b")
    assert decide(optional, filled[:1].assign(card=None)).sources == ["model"]
    for old, is_optional in [(required, False), (optional, True)]:
        new = pack(model, data=filled, from_bundle=old, out=f"{old}-next")
        assert features(new)["recent"]["optional"] == is_optional


def test_a_backtest_reads_the_windows_that_backfill_wrote(tmp_path, filled):
    inputs, held_out = ["recent", "amount"], filled[::50]
    model = HistGradientBoostingClassifier(max_iter=30).fit(filled[inputs], filled["label"])
    bundle = pack(model, data=filled, windows=tmp_path / "windows.toml", out=tmp_path / "bundle")
    reports = []
    for frame in (held_out, held_out.drop(columns="recent")):
        frame.to_csv(file := tmp_path / "held_out.csv", index=False)
        reports.append(commands.report("evaluate", bundle, file, "--label", "label"))
    accuracy = model.score(held_out[inputs], held_out["label"])
    assert reports[0]["model_accuracy"] == pytest.approx(accuracy) != reports[1]["model_accuracy"]
    assert "counted from the file's first record" in reports[1]["notes"][0]["what"]


def test_the_next_version_can_add_a_window_and_its_key(tmp_path, filled):
    model = LogisticRegression().fit(filled[["amount"]], filled["label"])
    first = pack(model, data=filled[["amount"]], out=tmp_path / "first")
    model.fit(inputs := filled[["recent", "amount"]], filled["label"])
    toml = tmp_path / "windows.toml"
    second = pack(model, data=filled, windows=toml, from_bundle=first, out=tmp_path / "second")
    expected = model.predict_proba(inputs)
    np.testing.assert_allclose(decide(second, filled).probabilities, expected, atol=1e-5)


def test_a_model_may_not_read_the_id_or_the_time_of_a_window(tmp_path, filled):
    model = HistGradientBoostingClassifier(max_iter=2).fit(
        filled[["at", "recent"]], filled["label"]
    )
    with pytest.raises(LayaError, match="train it without that column"):
        pack(model, data=filled, windows=tmp_path / "windows.toml", out=tmp_path / "bundle")


def test_a_trained_network_reads_windows_and_can_be_trained_further(tmp_path, filled):
    checkpoints.need("torch")
    first, second, toml = tmp_path / "first", tmp_path / "second", tmp_path / "windows.toml"
    train(filled, label="label", drop="blocks", windows=toml, out=first, review_share=0)
    train(filled, label="label", from_bundle=first, out=second, epochs=2)
    for bundle in (first, second):
        assert features(bundle)["recent"]["type"] == "count"
        assert np.mean(decide(bundle, filled).actions == filled["label"]) > 0.93


def test_the_example_and_its_policy(tmp_path):
    example = runpy.run_path(ROOT / "examples/card_payments.py")
    precisions = example["build"](tmp_path / "payments")
    assert precisions["with windows"] > 5 * precisions["amount alone"]
    actions = example["steal_a_card"](tmp_path / "payments")
    assert (actions[0], actions[-1]) == ("allow", "block")

    cases = ROOT / "examples/card_policy/examples.csv"
    report = commands.report("rules", "test", tmp_path / "payments", cases)
    assert (report["failures"], report["coverage"], len(report["matches"])) == ([], 1, 31)
    for language in ("en", "zh"):
        text = commands.run(
            "rules", "to-text", tmp_path / "payments", "--language", language
        ).stdout
        (tmp_path / "sentences").write_text(text, encoding="utf-8")
        rules = commands.run("rules", "from-text", tmp_path / "payments", tmp_path / "sentences")
        (tmp_path / "payments/rules.laya").write_text(rules.stdout, encoding="utf-8")
        assert commands.report("rules", "test", tmp_path / "payments", cases) == report


def test_a_default_that_the_model_would_not_get_is_refused(tmp_path, filled):
    model = LogisticRegression().fit(filled[["amount", "recent"]], filled["label"])
    toml = definitions(tmp_path, [*TABLES, {"name": "amount", "type": "number", "default": 0}])
    with pytest.raises(LayaError, match="gives 'amount' a `default`"):
        pack(model, data=filled, windows=toml, out=tmp_path / "bundle")


def test_a_record_without_the_key_of_a_required_window_is_invalid(tmp_path, filled):
    model = LogisticRegression().fit(filled[["amount", "recent"]], filled["label"])
    bundle = pack(model, data=filled, windows=tmp_path / "windows.toml", out=tmp_path / "bundle")
    with pytest.raises(InvalidInput, match="'card' is missing"):
        decide(bundle, filled[:1].assign(card=None))
