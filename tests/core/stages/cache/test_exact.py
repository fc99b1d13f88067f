from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from laya_plugins import BundleError, Runtime
from tests.bundles import AMOUNT, constant, feature, fragile, rule_only, spy, write


def column(*amounts):
    return np.array(amounts, float).reshape(-1, 1)


def test_a_small_cache_stays_correct_and_its_memory_does_not_grow(load):
    runtime, uncached = load(cache={"size": 2, "bypass": "never"}), load(cache={"mode": "off"})
    for amount in [10, 100, 190] * 2:
        assert runtime.decide([amount]).probabilities == uncached.decide([amount]).probabilities
    memory = []
    for chunk in np.random.default_rng(0).uniform(0, 200, (100, 10_000, 1)):
        assert np.array_equal(
            runtime.decide_many(chunk).probabilities, uncached.decide_many(chunk).probabilities
        )
        memory.append(psutil.Process().memory_info().rss)
    # A leak shows in both spans. Another thread's single allocation shows in only one.
    assert min(memory[54] - memory[10], memory[99] - memory[54]) < 2_000_000
    entries, buckets = runtime._current().cache.entries, runtime._current().cache.buckets
    links = [link for link in [*buckets, *entries["next"]] if link]
    assert sorted(links) == [1, 2], "each entry is in the index exactly once"
    assert runtime.decide_many(chunk[-3:]).sources == ["model", "exact", "exact"]


@given(st.integers(1, 6), st.lists(st.integers(0, 9), max_size=60))
def test_eviction_follows_the_clock_algorithm(tmp_path_factory, size, amounts):
    runtime = Runtime.load(write(tmp_path_factory.mktemp("clock"), cache={"size": size}))
    keys, used, hand = [None] * size, [False] * size, 0
    for amount in amounts:
        assert runtime.decide([amount]).source == ("exact" if amount in keys else "model")
        if amount in keys:
            used[keys.index(amount)] = True
            continue
        while used[hand]:
            used[hand], hand = False, (hand + 1) % size
        keys[hand], hand = amount, (hand + 1) % size


def test_a_new_model_with_the_same_version_gets_no_old_scores(bundle):
    folder = bundle(onnx=constant(0.9, 0.1))
    runtime = Runtime.load(folder)
    before = runtime.decide({"amount": 1})
    (folder / "model.onnx").write_bytes(constant(0.1, 0.9))
    runtime.reload(folder)
    after = runtime.decide({"amount": 1})
    assert (before.action, after.action, after.source) == ("allow", "block", "model")
    assert before.digest != after.digest


@pytest.mark.parametrize(
    ("change", "source"),
    [
        ({"rules": "rule r { when: amount > 0 then: add flag x }"}, "exact"),
        ({"gate": [{"when": "margin < 1", "flag": "x"}]}, "exact"),
        ({"version": "v2"}, "model"),
        ({"features": [AMOUNT | {"std": 2}]}, "model"),
        ({"model": {"classes": ["block", "allow"]}}, "model"),
    ],
)
def test_a_reload_keeps_the_cache_only_if_the_scores_are_unchanged(load, bundle, change, source):
    runtime = load()
    before = runtime.decide({"amount": 1})
    runtime.reload(bundle(**change))
    after = runtime.decide({"amount": 1})
    assert after.source == source
    assert after.digest != before.digest


def test_a_failed_reload_leaves_the_old_bundle_serving(load, bundle):
    runtime = load()
    with pytest.raises(BundleError):
        runtime.reload(bundle(version="v2", rules="rule"))
    assert runtime.decide({"amount": 1}).version == "v1"


def test_ids_and_times_are_not_in_the_key(load):
    runtime = load(features=[AMOUNT, feature("order", "id"), feature("at", "time")])
    calls = spy(runtime)
    decisions = [runtime.decide({"amount": 1, "order": n, "at": n}) for n in (1, 2)]
    assert (calls, [d.source for d in decisions], decisions[1].rung) == (
        [1],
        ["model", "exact"],
        "compiled",
    )


def test_a_rule_overrides_a_cached_class(load):
    runtime = load(
        features=[AMOUNT, rule_only("listed", "bool")],
        rules="rule listed { when: listed then: forbid allow }",
    )
    assert runtime.decide({"amount": 1, "listed": False}).action == "allow"
    again = runtime.decide({"amount": 1, "listed": True})
    assert (again.action, again.source) == ("block", "exact")


def test_equal_rows_are_scored_once(load):
    runtime = load()
    calls = spy(runtime)
    decisions = runtime.decide_many([{"amount": 7}] * 64)
    assert (calls, decisions.sources) == ([1], ["model"] + ["exact"] * 63)
    assert len({decision.id for decision in decisions}) == 64


def test_fallback_answers_are_not_cached(load):
    runtime = load(onnx=fragile(), fallback_actions=["review"])
    for _ in range(2):
        assert runtime.decide_many(column(-1, -1)).sources == ["fallback"] * 2


def test_threads_share_a_cache(load):
    runtime = load(cache={"size": 16, "bypass": "never"})
    expected = load().decide_many(column(*range(64))).probabilities

    def work(seed):
        picks = np.random.default_rng(seed).integers(64, size=(100, 8))
        many = [runtime.decide_many(column(*pick)).probabilities for pick in picks]
        ones = [runtime.decide([pick]).probabilities["allow"] for pick in picks[:, 0]]
        return np.allclose(many, expected[picks]) and np.allclose(ones, expected[picks[:, 0], 0])

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))
