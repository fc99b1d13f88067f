import gc
import json
import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import current_thread

import numpy as np
import pytest

from laya_plugins import BundleError, InvalidInput, RuleConflict, Runtime
from shared_core.api.settings import Settings
from shared_core.monitor.catalogue import METRICS
from shared_core.monitor.publisher import Publisher
from shared_core.runtime import registry
from tests.bundles import AMOUNT, constant, feature, fragile, rung
from tests.core.serving.test_batcher import decide_concurrently, request
from tests.core.stages.cache.test_similar import EAGER, XYZ
from tests.waiting import until

RULES = """
rule large { when: amount > 500  then: force block }
rule odd { when: amount > 400  then: add flag odd }
rule none { when: amount == 13  then: forbid [allow, block, review] }
"""


def values(runtime, name):
    """Return a metric's values, keyed by each series' label values joined with spaces."""
    series = runtime.stats()["metrics"].get(f"laya_{name}", [])
    return {" ".join(list(entry.values())[:-1]): entry["value"] for entry in series}


def histogram(runtime, name):
    return runtime.stats()["metrics"][f"laya_{name}"][0]


def test_the_counters_match_the_decisions_returned(load):
    runtime = load(rules=RULES, onnx=fragile(), fallback_actions=["review"])
    answers = [runtime.decide({"amount": amount}) for amount in (1, 1, 450, 600, -1)]
    answers += runtime.decide_many([{"amount": 2}, {}, {"amount": 13}, {"amount": 700}], "keep")
    for error, records in ((InvalidInput, [{}]), (RuleConflict, [{"amount": 900}, {"amount": 13}])):
        with pytest.raises(error):
            runtime.decide_many(records)
    with pytest.raises(InvalidInput):
        runtime.decide({})
    answered = [decision for decision in answers if not decision.error]
    assert values(runtime, "decisions_total") == Counter(
        f"v1 {decision.action} {decision.source}" for decision in answered
    )
    assert values(runtime, "rule_matches_total") == {"large": 2, "odd": 3}
    assert values(runtime, "request_errors_total") == {"InvalidInput": 2, "RuleConflict": 1}
    assert list(values(runtime, "failed_records_total").values()) == [1, 1, 0]
    assert values(runtime, "cache_hit_total") == {"exact": 1, "similar": 0}
    assert values(runtime, "cache_miss_total") == values(runtime, "cache_size") == {"": 3}
    assert histogram(runtime, "request_latency_seconds")["count"] == 9
    sizes = histogram(runtime, "batch_size")
    assert (sizes["count"], sizes["sum"], sizes["buckets"][2], sizes["buckets"][4]) == (6, 9, 5, 6)
    assert [name for name, on in values(runtime, "active_rung").items() if on] == ["cpu"]
    assert json.dumps(runtime.stats())


def test_a_refused_request_counts_as_an_error_and_not_as_decisions(load):
    runtime = load({"max_queue_rows": 20}, rules=RULES)
    decide_concurrently(
        runtime, [request(0, 3), request(12, 3), [{}], request(20, 5), request(0, 20)]
    )
    assert sum(values(runtime, "decisions_total").values()) == 8
    assert values(runtime, "request_errors_total") == dict.fromkeys(
        ["Overloaded", "RuleConflict", "InvalidInput"], 1
    )
    assert histogram(runtime, "request_latency_seconds")["count"] == 5
    assert values(runtime, "stage_seconds_total")["queue"] > 0


def test_no_count_is_lost_between_threads(load):
    runtime = load(rules=RULES)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(runtime.decide_many, [np.full((500, 1), 450.0)] * 400))
    assert values(runtime, "rule_matches_total") == {"odd": 200_000}


def test_the_latency_budget_has_a_bucket_and_stage_overruns_are_counted(load, monkeypatch):
    monkeypatch.setenv("LAYA_PLUGINS_STAGE_BUDGETS_MS", "model=1e-9, rules=1e9")
    runtime = load({"budget_ms": 7})
    runtime.decide({"amount": 1}), runtime.decide({"amount": 1})
    assert 0.007 in histogram(runtime, "request_latency_seconds")["buckets"]
    assert values(runtime, "stage_overruns_total") == {"rules": 0, "model": 1}
    spent = sum(values(runtime, "stage_seconds_total").values())
    assert spent == pytest.approx(histogram(runtime, "request_latency_seconds")["sum"])
    for variable, text in (settings := Settings.resolve()).as_environment().items():
        monkeypatch.setenv(variable, text)
    assert Settings.resolve() == settings
    with pytest.raises(BundleError, match="no stage 'modle'; did you mean 'model'"):
        load({"stage_budgets_ms": {"modle": 1}})


def test_counters_survive_a_reload_and_the_old_bundle_being_freed(load, bundle):
    runtime = load()
    runtime.decide({"amount": 1})
    for version in ("v1", "v2"):
        runtime.reload(bundle(version=version, actions=["review", "block", "allow"]))
        runtime.decide({"amount": 500})
        gc.collect()
    expected = {"v1 allow model": 1, "v1 block model": 1, "v2 block model": 1}
    assert values(runtime, "decisions_total") == values(runtime, "decisions_total") == expected
    assert values(runtime, "reloads_total") == {"done": 2, "refused": 0}


def test_records_that_reach_each_similarity_threshold_are_counted(load):
    runtime = load(features=XYZ, onnx=constant(0.9, 0.1, width=3), cache=EAGER)
    confident = load(features=XYZ, onnx=constant(0.99, 0.01, width=3), cache=EAGER)
    for tested, expected_over_threshold in ((runtime, 0), (confident, 1)):
        for record in ([1, 2, 3], [1.01, 2, 3], [-3, 2, -1]):
            tested.decide(record)
        assert values(tested, "similarity_pass_total") == {"": 1}
        assert values(tested, "reuse_threshold_over_total") == {"": expected_over_threshold}
    guarded = load(cache={"mode": "similar", "max_disagreement": 0.02})
    assert values(guarded, "cache_disagreement_budget_ratio") == {"": 0.02}


def test_answers_are_rechecked_in_the_background_and_never_by_stats(load, monkeypatch):
    monkeypatch.setattr(registry, "RECHECK_SECONDS", 0.01)
    runtime, threads = load({"recheck_share": 1}), []
    score = rung(runtime).score
    rung(runtime).score = lambda *rows: threads.append(current_thread().name) or score(*rows)
    runtime.decide({"amount": 1})
    until(lambda: values(runtime, "decision_consistency_ratio") == {"": 1})
    assert threads == [current_thread().name, "laya-rechecks"]


def test_rechecks_bypass_the_cache(load, monkeypatch):
    monkeypatch.setattr(registry, "RECHECK_SECONDS", 3600)
    runtime = load({"recheck_share": 1})
    for _ in range(3):
        runtime.decide({"amount": 1})
    runtime._registry.recheck()
    assert values(runtime, "decision_consistency_ratio") == {"": 1}
    rung(runtime).score = lambda _, rows: np.tile(np.float32([0, 1]), (len(rows), 1))
    assert runtime.decide({"amount": 1}).action == "allow"
    runtime._registry.recheck()
    assert values(runtime, "decision_consistency_ratio") == {"": 0.75}
    assert values(runtime, "cache_miss_total") == {"": 1}


def test_drift_is_measured_on_the_latest_records(bundle):
    feature_statistics = {
        "amount": {"quantiles": np.linspace(1, 99, 99).tolist()},
        "kind": {"shares": {"a": 0.5, "b": 0.5}},
        "v": {"mean": [0, 0], "std": [1, 1]},
        "note": {"length_quantiles": [2] * 50 + [4] * 49},
    }
    statistics = {"format": 1, "rows": 999, "actions": {"allow": 1}}
    statistics["features"] = {
        name: stats | {"effect": 0} for name, stats in feature_statistics.items()
    }
    features = [AMOUNT, feature("kind", "category", values=["a", "b"], model=False)]
    features += [feature("v", "vector", size=2, model=False), feature("note", "text", model=False)]
    folder = bundle(features=features, files={"stats.json": json.dumps(statistics)})
    runtime, random = Runtime.load(folder, drift_window=600), np.random.default_rng(0)

    def send(max_amount, kinds, shift, notes):
        runtime._current().recorder.window.next_sample_at = -math.inf  # resets the rate limit
        columns = {
            "amount": random.uniform(0, max_amount, 5000),
            "kind": random.choice(kinds, 5000),
        }
        columns |= {"v": random.normal(shift, 1, (5000, 2)), "note": random.choice(notes, 5000)}
        runtime.decide_many([{k: column[n] for k, column in columns.items()} for n in range(5000)])
        return values(runtime, "feature_drift_psi") | values(runtime, "action_drift_psi")

    assert values(runtime, "feature_drift_psi") == {}
    usual = send(100, ["a", "b"], 0, ["ab", "abcd"])
    assert usual.keys() == {*feature_statistics, ""}
    assert max(usual.values()) < 0.1
    assert min(send(200, ["a", "c"], 1, ["ab", "abcdef"]).values()) > 0.4


def test_metrics_can_be_off(load):
    runtime = load({"metrics": False})
    runtime.decide({"amount": 1})
    assert runtime.stats()["metrics"] == {}


def test_only_changes_are_published():
    class Sink(list):
        add = set = observe = lambda self, name, labels, *arguments: self.append(
            (name[5:], *arguments)
        )

    first = {("laya_cache_miss_total",): 2, ("laya_cache_size",): 2}
    first["laya_batch_size",] = np.array([[2, 0], [2, 0.0]])
    second = {("laya_cache_miss_total",): 2, ("laya_batch_size",): np.array([[2, 2], [2, 7.0]])}
    publisher = Publisher({"m": lambda: first}, sink := Sink())
    publisher.close()
    assert sink == [("cache_miss_total", 2), ("cache_size", 2), ("batch_size", 1, 2)]
    sink.clear()
    publisher._publish("m", second, publisher._sent["m"])
    assert sink == [("batch_size", 3.5, 2), ("cache_size", pytest.approx(math.nan, nan_ok=True))]


def test_counters_and_only_counters_end_in_total():
    for name, metric in METRICS.items():
        assert name.endswith("_total") == (metric.kind == "counter")
