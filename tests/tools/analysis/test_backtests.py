"""`evaluate` with costs, against plain pandas and a brute-force search."""

import html
import itertools
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy import stats

from laya_plugins import Runtime, pack
from laya_plugins.analysis.evaluation import accuracy, thresholds
from tests import data
from tests.bundles import AMOUNT, feature, linear, rule_only, write
from tests.commands import report, run

COSTS = """
[allow]
block = "amount + 15"
[block]
allow = "max(amount / 10, 12)"
[review]
allow = 2
block = 2
"""
RULES = """
rule vip { when: amount < 5 if_missing: skip then: force allow }
rule "<b>big</b>" { when: amount > 400 if_missing: skip then: set risky = true }
rule careful { when: risky if_missing: skip then: forbid allow }
rule trial { mode: shadow when: amount > 300 if_missing: skip then: force review }
gate unsure { when: confidence < 0.7 then: action review }
"""


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """A folder of bundles, costs and labelled data, and the records with the model's scores."""
    folder, frame = tmp_path_factory.mktemp("backtest"), data.mixed(6000)
    labels = frame.pop("label") == "yes"
    frame = frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "category"))
    model = xgboost.XGBClassifier(
        n_estimators=3, max_depth=3, learning_rate=1, enable_categorical=True, n_jobs=1
    )
    model.fit(frame, labels)
    frame = frame.assign(
        p=model.predict_proba(frame)[:, 1].astype(float),
        amount=np.random.default_rng(0).exponential(120, len(frame)).round(2),
        at=pd.date_range("2026-03-01", periods=len(frame), freq="11min"),
        order_id=[f"o{n}" for n in range(len(frame))],
        truth=np.where(labels, "block", "allow"),
    )
    bundle = pack(
        model,
        data=frame.drop(columns=["p", "truth"]),
        classes=["allow", "block"],
        out=folder / "old",
        name="payments",
    )
    manifest = (bundle / "laya.toml").read_text()
    (bundle / "laya.toml").write_text(manifest.replace("actions = [\n", 'actions = ["review",', 1))
    (shutil.copytree(bundle, folder / "new") / "rules.laya").write_text(RULES)
    (folder / "costs.toml").write_text(COSTS)
    frame.to_parquet(folder / "data.parquet")
    return folder, frame


def actions(frame, off=(), low=None, high=0.5):
    """The policy of `RULES`, without those named in `off`. `low` replaces its gate with a band."""
    p, amount = frame.p.to_numpy(), frame.amount.to_numpy()
    is_masked = (amount > 400) & ("careful" not in off)
    is_blocked = is_masked | (p >= high)
    is_unsure = np.where(is_blocked, p, 1 - p) < 0.7 if low is None else (p >= low) & (p < high)
    chosen = np.where(
        is_unsure & ("unsure" not in off), "review", np.where(is_blocked, "block", "allow")
    )
    return np.where((amount < 5) & ("vip" not in off), "allow", chosen)


def costs(frame, given):
    is_bad, amount = frame.truth.to_numpy() == "block", frame.amount.to_numpy()
    wrong = np.where(
        is_bad, (given == "allow") * (amount + 15), (given == "block") * np.maximum(amount / 10, 12)
    )
    return pd.Series(wrong + 2 * (given == "review"), frame.index)


def backtest(folder, *options, bundle="new", source="data.parquet"):
    common = ["--label", "truth", "--costs", folder / "costs.toml"]
    return report("evaluate", folder / bundle, folder / source, *common, *options)


def test_totals_equal_a_pandas_calculation(history):
    folder, frame = history
    result, given = backtest(folder, "--positive", "block"), actions(frame)
    paid, cost = costs(frame, given), result["cost"]
    assert cost["total"] == pytest.approx(paid.sum())
    by_action = {row["action"]: row["cost"] for row in cost["by_action"]}
    assert by_action == pytest.approx(paid.groupby(given).sum().to_dict())
    weeks = frame["at"].dt.to_period("W").dt.start_time.dt.strftime("%Y-%m-%d")
    by_week = {row["week"]: row["cost"] for row in cost["by_week"]}
    assert by_week == pytest.approx(paid.groupby(weeks).sum().to_dict())

    vip, big, careful, trial, unsure = result["rules_and_gates"]
    for row, name in ((vip, "vip"), (big, "careful"), (careful, "careful"), (unsure, "unsure")):
        without = actions(frame, [name])
        assert row["decided_alone"] == (without != given).sum()
        assert row["saves"] == pytest.approx(costs(frame, without).sum() - paid.sum())
    switched_on = np.where(frame.amount > 300, "review", given)
    assert trial["saves"] == pytest.approx(paid.sum() - costs(frame, switched_on).sum())
    is_bad = frame.truth[frame.amount > 300] == "block"
    assert [trial[key] for key in ("matched", "positives", "precision", "shadow")] == [
        len(is_bad),
        is_bad.sum(),
        pytest.approx(is_bad.mean()),
        True,
    ]
    assert vip["precision"] == pytest.approx((frame.truth[frame.amount < 5] == "allow").mean())


def with_text(folder, text, name):
    """Do what the suggestion says."""
    bundle, lines = shutil.copytree(folder / "new", folder / name), text.split("\n")
    threshold = "".join(line for line in lines if line.startswith("threshold"))
    manifest = (bundle / "laya.toml").read_text()
    (bundle / "laya.toml").write_text(manifest.replace("[model]", f"[model]\n{threshold}"))
    gates = "".join(line for line in lines if line.startswith("gate"))
    (bundle / "rules.laya").write_text(RULES.partition("gate unsure")[0] + gates)
    return name


@pytest.mark.parametrize("share", [0, 0.05, 0.4])
def test_the_thresholds_are_the_best_of_a_brute_force_search(history, share):
    folder, frame = history
    best, lowest = backtest(folder, "--review-share", share)["suggested_thresholds"], np.inf
    for low, high in itertools.combinations_with_replacement([*np.unique(frame.p), 1], 2):
        given = actions(frame, low=low, high=high)
        if (given == "review").mean() <= share:
            lowest = min(lowest, costs(frame, given).sum())
    assert (best["cost"], best["replaces"]) == (pytest.approx(lowest), ["unsure"])
    assert best["review_share"] <= share
    pasted = backtest(folder, bundle=with_text(folder, best["text"], f"pasted{share}"))
    assert pasted["cost"]["total"] == pytest.approx(lowest)


def test_merged_scores_and_sampled_records_keep_the_totals(history, monkeypatch):
    folder, _ = history
    exact = backtest(folder)
    monkeypatch.setattr(thresholds, "MAX_SCORES", 16)
    monkeypatch.setattr(accuracy, "MAX_SAMPLED_SCORES", 1000)
    result = backtest(folder)
    assert sum(row["records"] for row in result["calibration"]) <= 600
    assert [result[k] for k in ("cost", "confusion")] == [exact[k] for k in ("cost", "confusion")]
    best = result["suggested_thresholds"]
    pasted = backtest(folder, bundle=with_text(folder, best["text"], "merged"))
    assert pasted["cost"]["total"] == pytest.approx(best["cost"])


def test_a_trace_with_late_outcomes_against_the_old_policy(history):
    folder, frame = history
    with Runtime.load(folder / "old", trace_dir=folder / "trace") as runtime:
        served = np.array(runtime.decide_many(frame).actions)
        runtime.decide_many([{"amount": "much"}], errors="keep")
    known = frame[(served != "block") & (frame.index % 3 > 0)]
    revised = known[:5].assign(truth="block" if known.truth.iloc[0] == "allow" else "allow")
    rows = pd.concat(
        [
            revised,
            known.sample(frac=1, random_state=0),
            pd.DataFrame({"order_id": ["x"], "truth": "allow"}),
        ]
    )
    rows[["truth", "order_id"]].to_csv(folder / "late.csv", index=False)
    joined = "--outcomes", folder / "late.csv", "--id", "order_id", "--against", folder / "old"
    result = backtest(folder, *joined, "--report", folder / "page.html", source="trace")

    assert [result[key] for key in ("records", "skipped", "no_outcome")] == [
        len(known),
        1,
        len(frame) - len(known),
    ]
    new, old = costs(known, actions(known)), costs(known, served[known.index])
    cost = result["against"]["measures"][0]
    assert (cost["new"], cost["old"]) == pytest.approx((new.sum(), old.sum()))
    interval = np.array(stats.ttest_rel(new, old).confidence_interval()) * len(known)
    assert cost["change_interval"] == pytest.approx(interval, abs=0.003 * np.ptp(interval))
    assert backtest(folder, *joined)["cost"] == result["cost"]
    notes = " ".join(note["what"] for note in result["notes"])
    assert all(
        text in notes
        for text in ("blocked usually never", "5 row(s) are replaced", "1 row(s) match no")
    )

    page = (folder / "page.html").read_text()
    assert (page.count("<svg"), "<b>" in page, "src=" in page) == (2, False, False)
    assert html.escape("<b>big</b>") in page
    arguments = (
        folder / "new",
        folder / "trace",
        "--label",
        "truth",
        "--costs",
        folder / "costs.toml",
    )
    assert f"{new.sum():,.0f}" in run("evaluate", *arguments, *joined).stdout
    assert "--outcomes" in str(run("evaluate", *arguments).exception)
    completed = frame.assign(truth=known.truth).fillna({"truth": "allow"})
    total = backtest(folder, *joined, "--default-label", "allow", source="trace")["cost"]["total"]
    assert total == pytest.approx(costs(completed, actions(frame)).sum())


def test_a_trace_gives_the_windows_that_it_recorded(bundle, tmp_path):
    features = [
        AMOUNT,
        feature("card", "id"),
        feature("n", "id"),
        {"name": "uses", "type": "count", "by": "card", "id": "n", "window": "1h", "model": False},
    ]
    folder = bundle(
        features=features, rules="rule burst { when: uses > 2 if_missing: skip then: force block }"
    )
    with Runtime.load(folder, trace_dir=tmp_path / "trace") as runtime:
        decisions = runtime.decide_many([{"amount": 1, "card": "c", "n": n} for n in range(4)])
    pd.DataFrame({"id": [decisions[3].id], "truth": "block"}).to_csv(tmp_path / "late.csv")
    options = "--label", "truth", "--outcomes", tmp_path / "late.csv", "--id", "id"
    [burst] = report("evaluate", folder, tmp_path / "trace", *options)["rules_and_gates"]
    assert (burst["matched"], burst["no_outcome"]) == (1, decisions.actions.count("block") - 1)
    (folder / "rules.laya").write_text(
        "rule day { when: uses[1d] > 2 if_missing: skip then: force block }"
    )
    error = run("evaluate", folder, tmp_path / "trace", *options).exception
    assert "no readable value for uses[1d]" in str(error)


def test_with_more_classes_it_suggests_a_gate_on_confidence(bundle, tmp_path):
    random, classes = np.random.default_rng(0), np.array(["a", "b", "c"])
    amounts = random.normal(size=200).round(1)
    frame = pd.DataFrame(
        {
            "amount": amounts,
            "truth": classes[np.digitize(amounts + random.normal(0, 0.3, 200), [-0.5, 0.5])],
        }
    )
    frame.to_csv(tmp_path / "data.csv", index=False)
    folder = bundle(
        onnx=linear([[-4, 0, 4]], [-2.1, 0, -1.9]),
        model={"classes": list("abc")},
        actions=[*"abc", "person"],
    )
    wrong = "".join(f"[{a}]\n" + "".join(f"{t} = 9\n" for t in "abc" if t != a) for a in "abc")
    (tmp_path / "costs.toml").write_text(wrong + "[person]\na = 2\nb = 2\nc = 2")
    best = backtest(tmp_path, "--review-share", 0.3, bundle=folder, source="data.csv")[
        "suggested_thresholds"
    ]
    scores = Runtime.load(folder).decide_many(frame).probabilities
    paid, confidence = 9 * (classes[scores.argmax(axis=1)] != frame.truth), scores.max(axis=1)
    lowest = min(
        np.where(confidence < t, 2, paid).sum()
        for t in confidence
        if (confidence < t).mean() <= 0.3
    )
    assert best["cost"] == lowest < paid.sum()
    (folder / "rules.laya").write_text(best["text"])
    (folder / "laya.toml").write_text(
        (folder / "laya.toml").read_text() + '\n[rules]\npath = "rules.laya"'
    )
    assert backtest(tmp_path, bundle=folder, source="data.csv")["cost"]["total"] == lowest


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[alow]\nblock = 1", "'alow' is not an action; did you mean 'allow'"),
        ("[allow]\nblok = 1", "[allow] blok: the label 'blok' is not a class"),
        ('[allow]\nblock = "amont + 1"', "did you mean 'amount'"),
        ('[allow]\nblock = "amount > 1"', "is not a number"),
        ('[allow]\nblock = "1,5"', "[allow] block: column 2"),
        ("[allow]\nblock = nan", "is not a cost"),
        ("allow = 1", "write [allow]"),
        ("", "has no costs"),
    ],
)
def test_a_mistake_in_the_costs_is_named(bundle, tmp_path, text, message):
    (tmp_path / "costs.toml").write_text(text)
    result = run(
        "evaluate", bundle(), "none.csv", "--label", "truth", "--costs", tmp_path / "costs.toml"
    )
    assert message in str(result.exception)


def test_a_cost_that_cannot_be_computed_is_reported(bundle, tmp_path):
    folder = bundle(features=[AMOUNT, rule_only("fee", optional=True)])
    (tmp_path / "costs.toml").write_text('[allow]\nblock = "-fee * -2"')
    (tmp_path / "data.json").write_text(
        json.dumps([{"amount": 1, "fee": fee, "truth": "block"} for fee in (3, None)])
    )
    result = backtest(tmp_path, bundle=folder, source="data.json")
    assert (result["cost"]["total"], result["notes"][0]["what"][:11]) == (6, "1 record(s)")


def test_inputs_that_would_give_wrong_figures_are_refused(tmp_path):
    parts = {"features": [AMOUNT, feature("order", "id")], "model": {"trained_as": ["0", "1"]}}
    folder = write(tmp_path / "new", **parts)
    with Runtime.load(folder, trace_dir=tmp_path / "trace") as runtime:
        runtime.decide_many([{"amount": 200, "order": order} for order in (1, 2)])

    def evaluate(outcomes, *options):
        (tmp_path / "late.csv").write_text(f"order,bad\n{outcomes}")
        joined = "--outcomes", tmp_path / "late.csv", "--id", "order", "--default-label", "allow"
        return run("evaluate", folder, tmp_path / "trace", "--label", "bad", *joined, *options)

    assert json.loads(evaluate("1,TRUE\n2.0,1.0", "--json").stdout)["accuracy"] == 1
    assert "no row's order matches a record's, which look like" in str(evaluate("#1,1").exception)
    other = write(tmp_path / "old", model={"classes": ["0", "1"]}, actions=None)
    assert "has other classes" in str(evaluate("1,1", "--against", other).exception)
    [file] = (tmp_path / "trace").glob("trace-*")
    shutil.copy(file, f"{file}.bak")
    assert "is a copy of" in str(evaluate("1,1").exception)
