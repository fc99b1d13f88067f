"""The five invariants of `docs/architecture.md`, over random rules, records and faults."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from laya_plugins import Runtime
from tests.bundles import AMOUNT, constant, essence, fragile, rule_only, write

ACTIONS = ["allow", "block", "review", "hold"]
EFFECT = st.tuples(
    st.sampled_from(["forbid", "only", "force"]),
    st.lists(st.sampled_from(ACTIONS), min_size=1, max_size=3, unique=True),
)
RULES = st.lists(st.tuples(st.integers(0, 3), EFFECT), max_size=5)
# 5000 makes the model raise, -1 makes it give NaN, and the last two are invalid.
AMOUNTS = st.sampled_from([1, 90, 110, 900, 5000, -1, "x", None])
RECORDS = st.lists(
    st.fixed_dictionaries({"amount": AMOUNTS, "tier": st.integers(0, 3)}), max_size=24
)
CACHES = st.sampled_from([{"mode": "off"}, {"size": 2}, {"size": 100}])


def runtime_for(folders, rules, cache, **settings):
    text = "".join(
        f"rule r{index} {{ when: tier == {tier} then: {kind} "
        + (actions[0] if kind == "force" else f"[{', '.join(actions)}]")
        + " }\n"
        for index, (tier, (kind, actions)) in enumerate(rules)
    )
    folder = write(
        folders.mktemp("invariant"),
        onnx=fragile(),
        features=[AMOUNT, rule_only("tier")],
        actions=ACTIONS,
        fallback_actions=["hold", "block"],
        gate=[{"when": "confidence < 0.7", "action": "review"}],
        rules=text,
        cache=cache,
    )
    return Runtime.load(folder, **settings)


@given(RULES, RECORDS, CACHES)
def test_1_no_answer_breaks_a_rule(tmp_path_factory, rules, records, cache):
    runtime = runtime_for(tmp_path_factory, rules, cache)
    for _ in range(2):  # the second time from the cache
        for record, decision in zip(records, runtime.decide_many(records, "keep"), strict=True):
            allowed, forced = set(ACTIONS), []
            for kind, actions in (effect for tier, effect in rules if tier == record["tier"]):
                allowed -= {"forbid": set(actions), "only": allowed - set(actions)}.get(kind, set())
                forced += actions[:1] if kind == "force" else []
            assert decision.action in allowed or decision.error
            if record["amount"] not in ("x", None) and (
                allowed_forced := [a for a in forced if a in allowed]
            ):
                assert decision.action == allowed_forced[0]


@given(
    st.lists(st.tuples(st.sampled_from([0.2, 0.6, 0.9]), st.sampled_from(["v1", "v2"])), max_size=5)
)
def test_2_no_answer_comes_from_another_version(tmp_path_factory, changes):
    folder = tmp_path_factory.mktemp("versions")
    runtime = Runtime.load(write(folder))
    for share, label in changes:
        runtime.reload(write(folder, onnx=constant(share, 1 - share), version=label))
        decisions = runtime.decide_many([[1], [2], [1]])
        assert np.allclose(decisions.probabilities[:, 0], share)
        assert {decision.version for decision in decisions} == {label}


@given(RULES, RECORDS, CACHES, st.integers(1, 9), st.randoms())
def test_3_and_4_a_record_gets_the_same_decision_in_any_batch(
    tmp_path_factory, rules, records, cache, batch_rows, random
):
    reference = runtime_for(tmp_path_factory, rules, cache)
    runtime = runtime_for(tmp_path_factory, rules, cache, batch_rows=batch_rows)
    for _ in range(2):
        random.shuffle(records)
        alone = [essence(reference.decide_many([record], "keep")[0]) for record in records]
        assert list(map(essence, runtime.decide_many(records, "keep"))) == alone
        for record, expected in zip(records, alone, strict=True):
            assert expected["error"] or essence(runtime.decide(record)) == expected


@given(RULES, RECORDS, CACHES)
def test_5_nothing_degrades_silently(tmp_path_factory, rules, records, cache):
    runtime = runtime_for(tmp_path_factory, rules, cache)
    for record, decision in zip(records, runtime.decide_many(records, "keep"), strict=True):
        assert (decision.version, decision.digest) == ("v1", runtime.digest)
        assert (decision.action is None) == bool(decision.error) == (decision.source is None)
        if decision.source == "rule":
            assert (decision.rung, bool(decision.rules)) == ("rules", True)
        elif decision.action and record["amount"] in (5000, -1):
            assert (decision.source, decision.rung, decision.probabilities) == (
                "fallback",
                "rules",
                None,
            )
        elif decision.action:
            assert (decision.rung, bool(decision.probabilities)) == ("cpu", True)
