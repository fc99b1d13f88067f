import itertools
import json

import numpy as np
import pytest

from shared_core.explain import counterfactuals
from shared_core.stages.rules import formatter, syntax
from tests.bundles import AMOUNT, by_amount, constant, essence, feature, fragile, rule_only

FEATURES = [
    AMOUNT | {"min": 0},
    rule_only("country", "category", values=["CN", "DE", "US"], default="DE"),
    rule_only("age", optional=True),
    rule_only("note", "text", default=""),
    rule_only("trusted", "bool", default=False),
]
RULES = """
rule risky { when: country in ["CN"] && !trusted  then: set risk = "HIGH", add flag far }
rule strict { when: risk == "HIGH" && amount > 50  then: forbid allow }
rule young { when: age < 18 || !(amount < 9000 && !trusted || trusted)  if_missing: skip
             then: force review }
rule urgent { when: contains(note, "wire")  then: force block }
"""
GATE = [{"when": "confidence < 0.6", "action": "review", "flag": "unsure"}]


@pytest.fixture
def runtime(load):
    return load(features=FEATURES, rules=RULES, gate=GATE)


def changes(explanation):
    """Return the value and the action of each counterfactual, by feature."""
    return {change.feature: (change.value, change.action) for change in explanation.counterfactuals}


def test_an_explanation_reports_every_step(runtime):
    record = {"amount": "60", "country": " cn "}
    explanation = runtime.explain(record)
    assert essence(runtime.decide(record)).items() <= essence(explanation).items()
    assert explanation.inputs == {
        "amount": 60,
        "country": "CN",
        "age": None,
        "note": "",
        "trusted": False,
    }
    risky, strict, young, urgent = explanation.rule_checks
    assert [c.matched for c in explanation.rule_checks] == [True, True, False, False]
    assert [(c.text, c.result, c.values) for c in strict.when.parts] == [
        ('risk == "HIGH"', True, {"risk": "HIGH"}),
        ("amount > 50", True, {"amount": 60}),
    ]
    assert (young.when.result, [c.result for c in young.when.parts]) == (None, [None, False])
    assert (risky.then, urgent.when.result) == ('set risk = "HIGH", add flag far', False)
    assert explanation.mask == {"allow": ("strict",), "block": (), "review": ()}
    assert explanation.masked_scores == {"allow": 0, "block": explanation.probabilities["block"]}
    assert explanation.gate_checks[0].when.values == {
        "confidence": pytest.approx(explanation.confidence)
    }
    assert explanation.action == "review"
    assert explanation.reason == "gate[0] matched, and replaced the model's answer"
    assert json.loads(json.dumps(explanation.to_dict()))["mask"]["allow"] == ["strict"]
    assert "unknown age < 18    (age = missing)" in str(explanation)


def test_counterfactuals_are_minimal_and_give_the_stated_action(runtime):
    record = {"amount": 60, "country": "CN"}
    by_feature = changes(runtime.explain(record))
    assert by_feature == {
        "amount": (50, "allow"),
        "country": ("DE", "allow"),
        "trusted": (True, "allow"),
        "note": ("wire", "block"),
    }
    for name, (value, action) in by_feature.items():
        assert runtime.decide(record | {name: value}).action == action
    by_feature = changes(runtime.explain({"amount": 1, "age": 40, "note": "please wire it"}))
    assert by_feature == {
        "note": ("please  it", "allow"),
        "age": (17.99, "review"),
        "amount": (9000, "review"),
    }


@pytest.mark.parametrize("amount", [0, 3.5, 99.9, 100.1, 1e7])
def test_the_models_decision_boundary_is_found(load, amount):
    [(value, action)] = changes(load().explain({"amount": amount})).values()
    assert (value, action) == ((100.01, "block") if amount < 100 else (100, "allow"))


def test_explaining_changes_no_stats_and_writes_no_trace(load, tmp_path):
    runtime = load({"trace_dir": tmp_path / "trace"}, onnx=fragile(), fallback_actions=["review"])
    before = runtime.stats()
    assert runtime.explain({"amount": 5000}).source == "fallback"
    assert changes(runtime.explain({"amount": 900})) == {"amount": (100, "allow")}
    assert runtime.stats() == before
    runtime.close()
    assert not list(tmp_path.glob("trace/trace-*"))


def test_a_failed_record_is_explained_with_its_error(load):
    runtime = load(rules="rule none { when: amount == 13  then: forbid [allow, block, review] }")
    assert "field 'amount' is 'x'" in str(runtime.explain({"amount": "x"}))
    explanation = runtime.explain({"amount": 13})
    assert (explanation.error[:14], explanation.mask["review"]) == ("[RuleConflict]", ("none",))
    assert changes(explanation)["amount"][1] == "allow"


@pytest.mark.parametrize("kind", ["labels", "scores"])
def test_models_of_labels_and_scores_are_explained(load, kind):
    gate = [{"when": f"{'p' if kind == 'labels' else 'score'}.block > 0.9", "action": "review"}]
    explanation = load(model={"kind": kind}, gate=gate).explain(np.array([200.0]))
    assert (explanation.action, explanation.gate_checks[0].matched) == ("review", True)
    assert changes(explanation)["amount"][0] == pytest.approx(143.94)


def test_a_fallback_that_rules_cause_is_a_counterfactual(load):
    runtime = load(
        model={"kind": "scores", "bands": [{"action": "allow"}]},
        rules="rule r { when: amount > 1000  then: forbid allow }",
        fallback_actions=["review"],
    )
    assert changes(runtime.explain({"amount": 999})) == {"amount": (1000.01, "review")}


def test_a_feature_may_share_its_name_with_a_gate_signal(load):
    rules = "rule low { when: margin < 0  then: force block }"
    runtime = load(features=[feature("margin")], rules=rules, onnx=constant(0.9, 0.1))
    assert runtime.explain({"margin": -1}).rule_checks[0].when.result is True


def test_features_not_searched_before_the_deadline_are_listed(load):
    pipeline = load(features=[AMOUNT, feature("other")], onnx=by_amount(2))._current().dry_run()
    clock = itertools.count(0, 10).__next__
    search = counterfactuals.CounterfactualSearch(
        pipeline, {"amount": 1.0, "other": 1.0}, ("allow", None), clock
    )
    assert search.run() == ([], ["amount", "other"])


def test_control_characters_in_a_record_are_escaped(runtime):
    text = str(runtime.explain({"amount": 1, "note": "\x1b[2J\u202e\nMask\ud800"}))
    assert text.replace("\n", "").isprintable()
    assert text.splitlines().count("Mask") == 1


@pytest.mark.parametrize(
    "text",
    [
        "a - (b - c) * 2 / (d / e) > -1.5",
        '(a || b) && !(c && d) && `e f` not in ["x", 1] || !g',
        "(a && b) && !(c == 1) && !(!d)",
        'contains_any(note, @bad) && `in` == "退\\"款\\n" && 7 in @ids',
    ],
)
def test_formatting_a_parsed_condition_gives_the_same_text(text):
    assert formatter.condition(syntax.parse_condition(text)) == text
