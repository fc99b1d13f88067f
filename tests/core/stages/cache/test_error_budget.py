"""The disagreement budget on hard synthetic traffic, compared with runs that have no cache."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from laya_plugins import Runtime
from tests.bundles import feature, fragile, linear, rule_only, write

XYZ = [feature(name) for name in "xyz"]
SMOOTH = linear([[0, 6], [0, 3], [0, 0]], [0, 0])
RANDOM = np.random.default_rng(0)
TRAFFIC = RANDOM.normal(size=(12_000, 3))


def noise(rows):
    """Return a pseudo-random number for each row, which is the same for equal rows."""
    return np.sin(rows @ [1e5, 2e5, 3e5]) * 1e4 % 1


class ConfidentModel:
    def __init__(self, blocks):
        self.predict_proba = lambda rows: np.where(blocks(rows)[:, None], [0, 1.0], [1.0, 0])


def half_noisy_model():
    return ConfidentModel(lambda rows: np.where(rows[:, 2] > 0, noise(rows) < 0.5, rows[:, 0] > 0))


def rare_block_model():
    return ConfidentModel(lambda rows: noise(rows) < 0.01)


def replay(folder, traffic, **settings):
    runtime = Runtime.load(folder, **settings)
    decided = [runtime.decide_many(part) for part in np.split(traffic, len(traffic) // 40)]
    return runtime, [decision for part in decided for decision in part]


@pytest.fixture
def compare(bundle):
    """Return a function that replays traffic with and without the cache.

    It returns the runtime, masks of the similar hits and the changed answers, and the true actions.
    """

    def run(cache, traffic=TRAFFIC, factory=None, **parts):
        parts = {"features": XYZ, "onnx": SMOOTH} | parts
        settings = {"model": f"{__name__}:{factory.__name__}"} if factory else {}
        parts |= {"model": {"path": None}} if factory else {}
        section = {"mode": "similar", "bypass": "never", "seed": 1} | cache
        runtime, decisions = replay(bundle(cache=section, **parts), traffic, **settings)
        _, truth = replay(bundle(cache={"mode": "off"}, **parts), traffic, **settings)
        pairs = list(zip(decisions, truth, strict=True))
        hits = np.array([decision.source == "similar" for decision in decisions])
        changed = np.array([(a.action, a.labels) != (b.action, b.labels) for a, b in pairs])
        assert not changed[~hits].any()
        return runtime, hits, changed, np.array([true.action for true in truth])

    return run


def test_a_larger_budget_gives_more_hits(compare):
    shares = []
    for budget in (0.001, 0.02):
        runtime, hits, changed, _ = compare({"max_disagreement": budget})
        stats = runtime.stats()["cache"]
        assert changed.mean() <= budget
        assert stats["similar_hits"] == hits.sum() == len(hits) - stats["misses"]
        assert 0 < stats["audits"] < stats["misses"]
        shares.append(hits.mean())
    assert 0.3 < shares[0] < shares[1]
    assert stats["disagreement"] == pytest.approx(changed.mean(), abs=0.006)


@pytest.mark.parametrize(
    "parts",
    [
        {"gate": [{"when": "p.block > 0.001 && p.block < 0.02", "action": "review"}]},
        {"gate": [{"when": "confidence < 0.99999 && z > 0", "action": "review"}]},
        {"rules": "rule r { when: z > 0 then: forbid allow }"},
        {"model": {"kind": "labels", "thresholds": {"allow": 0.001, "block": 0.3}}},
        {
            "model": {
                "kind": "scores",
                "bands": [{"below": 0.01, "action": "block"}, {"action": "allow"}],
            }
        },
    ],
    ids=["band of p", "gate on a feature", "mask", "labels", "scores"],
)
def test_the_budget_applies_to_the_final_answer(compare, parts):
    _, hits, changed, _ = compare({"max_disagreement": 0.005}, **parts)
    assert hits.mean() > 0.1
    assert changed.mean() <= 0.005


def test_hits_stop_on_unpredictable_traffic_and_resume_afterwards(compare):
    easy, hard = TRAFFIC[TRAFFIC[:, 2] < 0][:5000], TRAFFIC[TRAFFIC[:, 2] > 0][:2000]
    easy_again = easy + RANDOM.normal(size=easy.shape) * [0.1, 0.1, 0]
    traffic = np.concatenate([easy, hard, easy_again])
    _, hits, changed, _ = compare({"max_disagreement": 0.005}, traffic, half_noisy_model)
    assert changed.mean() <= 0.005
    assert hits[3000:5000].mean() > 0.3
    assert hits[6000:7000].mean() < 0.05
    assert hits[10_000:].mean() > 0.2


def test_max_action_loss_protects_a_rare_action(compare):
    """The overall budget alone would allow every record of the rare action to be changed."""
    lost = {}
    for share in (0.05, 1):
        cache = {"max_disagreement": 0.05, "max_action_loss": share}
        runtime, _, changed, truth = compare(cache, factory=rare_block_model)
        lost[share] = changed[truth == "block"].sum()
    assert lost[0.05] < 0.05 * (truth == "block").sum() + 25 < lost[1] / 2
    assert runtime.stats()["cache"]["action_loss"]["block"] > 0.2


def test_fixed_thresholds_also_apply_under_a_budget(compare):
    cache = {"max_disagreement": 0.02, "never_reuse": ["block"], "reuse_threshold": 0.9999}
    runtime, hits, _, _ = compare(cache)
    later = [d for d in runtime.decide_many(TRAFFIC * 1.001) if d.source == "similar"]
    assert hits.any()
    assert {d.action for d in later} == {"allow"}
    assert min(d.confidence for d in later) >= 0.9999


def test_a_seed_makes_a_run_reproducible(compare):
    first, same, different = (compare({"seed": seed}, TRAFFIC[:2000])[1] for seed in (1, 1, 2))
    assert (first == same).all()
    assert (first != different).any()


def test_hits_stop_when_the_model_cannot_run_audits(load):
    cache = {"mode": "similar", "bypass": "never", "seed": 0, "max_disagreement": 0.01}
    runtime = load(onnx=fragile(), fallback_actions=["review"], cache=cache)
    assert runtime.decide_many(RANDOM.uniform(1, 900, (4000, 1))).sources.count("similar") > 2000
    runtime._current().ladder.breaker.active = ()
    assert set(runtime.decide_many(RANDOM.uniform(1, 900, (2000, 1))).sources) == {"fallback"}


def test_no_similar_hit_breaks_a_rule_in_any_thread(tmp_path):
    rules = "rule r { when: listed then: only [block, review] }"
    cache = {"mode": "similar", "bypass": "never", "max_disagreement": 0.05, "size": 500}
    features = [*XYZ, rule_only("listed", "bool")]
    runtime = Runtime.load(
        write(tmp_path, onnx=SMOOTH, features=features, rules=rules, cache=cache)
    )
    traffic = np.column_stack([TRAFFIC, RANDOM.random(len(TRAFFIC)) < 0.5])
    with ThreadPoolExecutor(6) as pool:
        decided = [
            d for part in pool.map(runtime.decide_many, np.split(traffic, 600)) for d in part
        ]
    listed = [d for d, row in zip(decided, traffic, strict=True) if row[3]]
    assert "allow" not in {d.action for d in listed}
    assert sum(d.source == "similar" for d in listed) > 1000
    stats = runtime.stats()["cache"]
    assert stats["hits"] + stats["misses"] == len(traffic)
