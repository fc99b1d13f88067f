import math
import pickle

import numpy as np
import pytest

from laya_plugins import BundleError, InvalidInput, RuleConflict, Unavailable
from tests.bundles import constant, graph

RECORD = {"amount": 1}
UNSURE_GATE = {"when": "confidence < 0.6", "action": "review"}


def matching_rules(*effects):
    return "".join(f"rule r{i} {{ when: amount > 0 then: {e} }}\n" for i, e in enumerate(effects))


def test_probabilities_are_not_renormalised(load):
    decision = load(
        onnx=constant(0.99, 0.01), rules=matching_rules("forbid allow"), gate=[UNSURE_GATE]
    ).decide(RECORD)
    assert (decision.action, decision.gated, decision.source) == ("review", True, "model")
    assert decision.confidence == pytest.approx(0.01)
    assert decision.probabilities == pytest.approx({"allow": 0.99, "block": 0.01})


@pytest.mark.parametrize(
    ("effects", "action", "source", "flags"),
    [
        (["force review", "force block"], "review", "rule", ("overruled:r1",)),
        (["force review", "force block priority: 1"], "block", "rule", ("overruled:r0",)),
        (["force block", "forbid block"], "allow", "model", ("overruled:r0",)),
        (["force block", "force review", "forbid block"], "review", "rule", ("overruled:r0",)),
        (["forbid [allow, block]"], "review", "rule", ()),
        (["only [block, review]", "only [allow, block]"], "block", "rule", ()),
        (["forbid allow, add flag a", "add flag a, add flag b"], "block", "model", ("a", "b")),
    ],
)
def test_precedence(load, effects, action, source, flags):
    decision = load(onnx=constant(0.9, 0.1), rules=matching_rules(*effects)).decide(RECORD)
    assert (decision.action, decision.source, decision.flags) == (action, source, flags)
    assert decision.rung == ("rules" if source == "rule" else "compiled")
    assert (decision.probabilities is None) == (decision.confidence is None) == (source == "rule")


def test_the_first_gate_that_the_mask_allows_wins_and_all_add_flags(load):
    gates = [
        {"when": "p.allow > 0.5", "action": a, "flag": a} for a in ("review", "block", "allow")
    ]
    decision = load(
        onnx=constant(0.9, 0.1), rules=matching_rules("forbid review"), gate=gates
    ).decide(RECORD)
    assert (decision.action, decision.flags) == ("block", ("review", "block", "allow"))


def test_gates_do_not_run_without_the_model(load):
    gates = [{"when": "confidence < 0.6", "flag": "x"}]
    assert load(rules=matching_rules("force allow"), gate=gates).decide(RECORD).flags == ()


@pytest.mark.parametrize(
    ("signal", "value"),
    [
        ("confidence", 0.7),
        ("margin", 0.5),
        ("logit_margin", math.log(3.5)),
        ("entropy", -sum(p * math.log(p) for p in (0.2, 0.7, 0.1))),
        ("p.review", 0.1),
        ("score + amount", 3),
    ],
)
def test_gates_can_read_each_signal(load, signal, value):
    when = f"{signal} > {value - 1e-4} && {signal} < {value + 1e-4}"
    runtime = load(
        onnx=constant(0.2, 0.7, 0.1),
        model={"classes": ["allow", "block", "review"]},
        rules=matching_rules("set score = 2"),
        gate=[{"when": when, "flag": "hit", "if_missing": "skip"}],
    )
    assert runtime.decide(RECORD).flags == ("hit",)


CERTAIN_MODEL = graph("""certain (float[N, 1] x) => (float[N, 2] p)
    <float[1, 2] w = {0, 0}, float[2] b = {1, 0}> { p = Gemm(x, w, b) }""")


def test_a_class_of_probability_zero_is_never_chosen(load):
    parts = {"onnx": CERTAIN_MODEL, "rules": matching_rules("forbid allow")}
    decision = load(**parts, fallback_actions=["allow", "review"]).decide(RECORD)
    assert (decision.action, decision.source, decision.rung) == ("review", "fallback", "compiled")
    with pytest.raises(RuleConflict, match=r"\['r0'\] leave only \['block', 'review'\]"):
        load(**parts).decide(RECORD)


def test_a_conflict_names_its_rules(load):
    runtime = load(
        rules=matching_rules("only allow", "add flag x", "forbid allow"),
        fallback_actions=["review"],
    )
    with pytest.raises(RuleConflict, match=r"^\[RuleConflict\] row 1: the rules \['r0', 'r2'\]"):
        runtime.decide_many([{"amount": 0}, RECORD])


def test_errors_keep_returns_failed_rows_instead_of_raising(load):
    runtime = load(rules="rule no { when: amount == 5 then: forbid [allow, block, review] }")
    records = [RECORD, {"amount": "x"}, {"amount": 5}, {"amount": 500}]
    with pytest.raises(InvalidInput, match="row 1"):
        runtime.decide_many(records)
    decisions = runtime.decide_many(records, errors="keep")
    assert decisions.actions == ["allow", None, None, "block"]
    assert decisions.sources == ["model", None, None, "model"]
    assert [d.error and d.error[:21] for d in decisions[1:]] == [
        "[InvalidInput] row 1:",
        "[RuleConflict] row 2:",
        None,
    ]
    assert np.isnan(decisions.probabilities).all(axis=1).tolist() == [False, True, True, False]
    with pytest.raises(ValueError, match="raise"):
        runtime.decide_many(records, errors="ignore")


def test_decisions_are_a_sequence(load):
    decisions = load().decide_many([RECORD, {"amount": 500}])
    assert (len(decisions), decisions[-1].action, decisions[::-1].actions) == (
        2,
        "block",
        ["block", "allow"],
    )
    assert list(pickle.loads(pickle.dumps(decisions))) == list(decisions)
    assert load().decide_many([]).probabilities.shape == (0, 2)
    with pytest.raises(IndexError):
        decisions[2]


def test_a_closed_runtime_raises_unavailable(load):
    with load() as runtime:
        pass
    with pytest.raises(Unavailable, match="closed"):
        runtime.decide(RECORD)


def test_the_error_for_an_invalid_gate_names_the_gate(load):
    with pytest.raises(BundleError, match=r"laya.toml: gate\[1\]: .* did you mean 'p.block'"):
        load(gate=[UNSURE_GATE, {"when": "p.blok > 0", "flag": "x"}])


def test_the_second_of_two_classes_wins_at_or_above_the_threshold(load):
    gate = [{"when": "margin < 0.05", "flag": "near"}]
    rules = "rule r { when: amount == 90 then: forbid block }"
    runtime = load(model={"threshold": 0.3}, gate=gate, rules=rules)
    # The probability of `block` is 0.3 at an amount of 83.05.
    decisions = runtime.decide_many([{"amount": amount} for amount in (83, 83.1, 99, 90)])
    assert decisions.actions == ["allow", "block", "block", "allow"]
    assert [decision.flags for decision in decisions] == [("near",), ("near",), (), ()]
    assert [d.confidence for d in decisions] == [d.probabilities[d.action] for d in decisions]
    assert "from a probability of 0.3" in runtime.explain({"amount": 99}).reason
