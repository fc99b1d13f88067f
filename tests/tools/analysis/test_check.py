import json

import numpy as np
import pytest

from shared_core.api.rungs import RUNGS
from shared_core.stages.ladder.rung import Rung
from tests import bundles
from tests.bundles import AMOUNT, fragile, linear, rule_only
from tests.tools.cli.test_commands import run


@pytest.fixture(autouse=True)
def few_records(monkeypatch):
    monkeypatch.setattr("laya_plugins.cli.check.CHECKED_RECORDS", 300)
    monkeypatch.setattr("laya_plugins.analysis.check.model.TIMED_RECORDS", 20)
    monkeypatch.setenv("LAYA_PLUGINS_BUDGET_MS", "5000")


def faults(*arguments):
    result = run("check", *arguments, "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == (not report["passed"])
    problems = [
        " ".join(finding.values()) for finding in report["findings"] if finding["level"] != "ok"
    ]
    assert report["passed"] == all(finding.startswith("warning") for finding in problems)
    return problems


def rules(*pairs):
    return "\n".join(
        f"rule r{n} {{ when: {when} then: {then} }}" for n, (when, then) in enumerate(pairs)
    )


def gates(*whens):
    return [{"when": when, "action": "review"} for when in whens]


def test_a_correct_bundle_passes(bundle):
    parts = {"rules": rules(("amount > 9", "only allow"), ("amount < 9", "only block"))}
    folder = bundle(gate=gates("confidence < 0.4", "margin < 0.2"), **parts)
    assert faults(folder) == []
    assert "batch-mates" in run("check", folder).stdout


@pytest.mark.parametrize(
    ("parts", "finding"),
    [
        ({"onnx": bundles.by_amount(3)}, "error load model.onnx: input 'x' takes 3 values"),
        ({"rules": "rule"}, "error load rules.laya"),
        ({"rules": rules(("amount > 5 && amount < 3", "force block"))}, "error dead rules"),
        (
            {"rules": rules(("amount > 900", "only allow"), ("amount > 999", "forbid allow"))},
            "no action is left",
        ),
        ({"rules": rules(("amount > 900", "force allow, forbid allow"))}, "error conflicts where"),
        (
            {"rules": rules(("amount > 9", "force allow"), ("amount > 99", "forbid allow"))},
            "is overruled",
        ),
        (
            {"rules": rules(("amount > 9", "force allow"), ("amount > 99", "force block"))},
            "file order",
        ),
        ({"gate": gates("confidence > 1")}, "gate[0] can never fire"),
        ({"gate": gates("confidence < 0.4")}, "gate[0] can never fire"),
        ({"gate": gates("entropy > 0.7")}, "gate[0] can never fire"),
        ({"gate": gates("margin < 0.5", "margin < 0.2 && amount > 1")}, "gate[1] never acts"),
        ({"onnx": bundles.fragile(), "fallback_actions": ["review"]}, "the model fails on"),
    ],
)
def test_each_fault_is_reported(bundle, parts, finding):
    (problem,) = faults(bundle(**parts))
    assert finding in problem


def test_strict_fails_on_warnings_and_the_latency_budget_is_enforced(bundle, monkeypatch):
    folder = bundle(rules=rules(("amount > 9", "force allow"), ("amount > 99", "force block")))
    assert [run("check", folder, *flags).exit_code for flags in ([], ["--strict"])] == [0, 1]
    monkeypatch.setenv("LAYA_PLUGINS_BUDGET_MS", "0.000001")
    assert faults(bundle())[0].startswith("error latency")


def test_batch_dependence_is_found_on_real_records(bundle, tmp_path):
    coupled = bundles.graph("""g (float[N, 1] x) => (float[N, 1] p) <float k = {50}> {
        most = ReduceMax<keepdims = 0>(x)  over = Sub(most, k)  more = Relu(over)
        y = Sub(x, more)  p = Sigmoid(y) }""")
    (tmp_path / "data.csv").write_text("amount\n1\n2\n100\n")
    (problem,) = faults(bundle(onnx=coupled), "--data", tmp_path / "data.csv")
    assert problem.startswith("error batch-mates")


def test_rungs_that_disagree_are_an_error(bundle, monkeypatch):
    real_post_init = Rung.__post_init__

    def skewed(rung):
        real_post_init(rung)
        score, factor = rung.score, np.float32(0.999 if rung.name == "reference" else 1)
        rung.score = lambda *arguments: score(*arguments) * factor

    monkeypatch.setattr(Rung, "__post_init__", skewed)
    assert faults(bundle())[0].startswith("error rungs compiled and reference differ")


def test_against_lists_each_change_with_its_cause(bundle, tmp_path):
    (data := tmp_path / "data.csv").write_text("amount,tier\n1,0\n90,0\n2,1\n90,2\n900,0\n")
    new = bundle(
        onnx=linear([[0, 0.05]], [0, -4]),
        features=[AMOUNT | {"max": 500}, rule_only("tier")],
        rules=rules(("tier == 1", "force review"), ("tier == 2", "forbid allow")),
        gate=gates("tier == 2 && p.block < 0.5"),
    )
    flags = ["--against", bundle(), "--data", data, "--json"]
    report = json.loads(run("check", new, *flags).stdout)
    assert [(c["first_lines"], c["to"], c["cause"]) for c in report["changes"]] == [
        ([3], "block", "model"),
        ([4], "review", "rules"),
        ([5], "block", "both"),
        ([6], "[InvalidInput]", "schema"),
    ]
    retrained = bundle(onnx=linear([[0, 0.05]], [0, -4]))
    assert [
        run("check", retrained, *flags, "--max-disagreement", n).exit_code for n in (0.4, 0.3)
    ] == [
        0,
        1,
    ]


@pytest.mark.parametrize("with_bundle", [False, True])
def test_doctor(bundle, monkeypatch, with_bundle):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    report = json.loads(run("doctor", *[bundle(onnx=fragile())] * with_bundle, "--json").stdout)
    assert list(report["rungs"]) == list(RUNGS)
    assert report["rungs"]["cpu"] == "up"
    assert report["rungs"]["compiled"].startswith("down" if with_bundle else "up")
    assert 'pip install ".[ray]"' in report["platforms"]["ray"]


def test_a_value_that_is_not_listed_is_named(bundle):
    features = [AMOUNT, rule_only("country", "category", values=["DE", "GB"])]
    folder = bundle(
        features=features, rules='rule r { when: country in ["de", "UK"] then: forbid allow }'
    )
    assert (
        "the rules test country for 'UK', which its values do not list"
        in run("check", folder, "--json").stdout
    )
