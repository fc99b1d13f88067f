"""Scores that outlive a replica: snapshots on disk, and the shared tier on Redis."""

import numpy as np
import pytest

from laya_plugins import Runtime
from tests import texts
from tests.bundles import constant, fragile, spy
from tests.core.monitor.test_metrics import values
from tests.waiting import until

NO_BYPASS = {"bypass": "never"}


def amounts(*numbers):
    return np.array(numbers, float)[:, None]


@pytest.fixture
def saved(bundle, tmp_path):
    """Return a bundle, and the snapshot of a replica that has decided the amounts 0 to 9."""
    folder = bundle(cache=NO_BYPASS)
    with Runtime.load(folder, snapshot_dir=tmp_path / "snapshots") as runtime:
        runtime.decide_many(amounts(*range(10)))
    return folder, tmp_path / "snapshots/payments.npz"


def test_a_restart_keeps_the_hit_rate(bundle, tmp_path):
    folder = bundle(cache=NO_BYPASS | {"size": 2000})
    traffic = np.random.default_rng(0).zipf(1.1, (31_000, 1)) % 50_000 / 100
    uninterrupted = Runtime.load(folder)
    with Runtime.load(folder, snapshot_dir=tmp_path) as stopped:
        for part in np.split(traffic[:30_000], 1000):
            uninterrupted.decide_many(part), stopped.decide_many(part)
    restarted, cold = Runtime.load(folder, snapshot_dir=tmp_path), Runtime.load(folder)
    answers = [
        list(map(runtime.decide, traffic[30_000:])) for runtime in (uninterrupted, restarted, cold)
    ]
    hits = [sum(decision.source == "exact" for decision in decisions) for decisions in answers]
    assert hits[1] >= 0.98 * hits[0] > 1.2 * hits[2]
    assert [(d.probabilities, d.rung) for d in answers[1]] == [
        (d.probabilities, d.rung) for d in answers[2]
    ]


def test_a_snapshot_is_also_written_periodically(bundle, tmp_path):
    with Runtime.load(folder := bundle(), snapshot_dir=tmp_path, snapshot_seconds=0.01) as runtime:
        runtime.decide({"amount": 1})
        until((tmp_path / "payments.npz").exists)
        assert Runtime.load(folder, snapshot_dir=tmp_path).decide({"amount": 1}).source == "exact"


@pytest.mark.parametrize(
    ("parts", "sources"),
    [
        ({"rules": "rule r { when: amount == 0  then: force block }"}, ["rule", "exact"]),
        ({"cache": NO_BYPASS | {"size": 3}}, ["model", "exact"]),
        ({"cache": NO_BYPASS | {"mode": "similar"}}, ["exact", "exact"]),
        ({"cache": NO_BYPASS | {"ttl_seconds": 60}}, ["model", "model"]),
    ],
)
def test_a_snapshot_loads_after_rules_or_cache_options_change(saved, load, parts, sources):
    runtime = load({"snapshot_dir": saved[1].parent}, **parts)
    assert runtime.decide_many(amounts(0, 9)).sources == sources


def test_restored_entries_keep_their_age(bundle, tmp_path):
    with Runtime.load(bundle(cache={"ttl_seconds": 600}), snapshot_dir=tmp_path) as runtime:
        runtime.decide_many(amounts(1, 2))
        runtime._current().cache_state.exact.entries["stored_at"][0] -= 500
    runtime = Runtime.load(bundle(cache={"ttl_seconds": 400}), snapshot_dir=tmp_path)
    assert runtime.decide_many(amounts(1, 2)).sources == ["model", "exact"]


@pytest.mark.parametrize("parts", [{"onnx": constant(0.1, 0.9)}, {"version": "v2"}])
def test_another_models_snapshot_is_set_aside(saved, load, caplog, parts):
    before = saved[1].read_bytes()
    assert load({"snapshot_dir": saved[1].parent}, **parts).decide({"amount": 1}).source == "model"
    assert "another model or version" in caplog.text
    assert saved[1].with_suffix(".npz.set-aside").read_bytes() == before


def replace_arrays(**arrays):
    def change(path):
        np.savez(path, **dict(np.load(path)) | arrays)

    return change


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[data.index(np.load(path)["scores"].tobytes()) + 1] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        lambda path: path.write_bytes(path.read_bytes()[:-40]),
        lambda path: path.write_bytes(b""),
        replace_arrays(format=2),
        replace_arrays(scores=np.zeros((10, 3))),
        replace_arrays(scores=np.full((10, 2), np.nan)),
        replace_arrays(rungs=np.full(10, 99)),
        replace_arrays(keys=np.array([print] * 10)),
    ],
)
def test_a_corrupt_snapshot_is_set_aside(saved, caplog, damage):
    damage(saved[1])
    assert Runtime.load(saved[0], snapshot_dir=saved[1].parent).decide([1]).source == "model"
    assert ("set aside" in caplog.text, saved[1].exists()) == (True, False)


def test_a_model_with_no_fingerprint_is_neither_saved_nor_shared(load, tmp_path, redis, caplog):
    settings = redis.settings | {"snapshot_dir": tmp_path / "s", "model": "tests.texts:Keywords"}
    with load(settings, **texts.KEYWORDS) as runtime:
        runtime.decide({"text": "hello"})
    assert "give the model a fingerprint" in caplog.text
    assert not [*(tmp_path / "s").iterdir(), *redis.client.keys("laya:scores:*")]


def test_one_replicas_score_is_anothers_hit(load, redis):
    parts = {
        "onnx": fragile(),
        "fallback_actions": ["review"],
        "cache": NO_BYPASS | {"ttl_seconds": 50},
    }
    with load(redis.settings, **parts) as first:
        expected = first.decide_many(amounts(1, 200, 5000))
    keys = redis.client.keys("laya:scores:*")
    assert [0 < redis.client.ttl(key) <= 50 for key in keys] == [True, True], (
        "fallbacks are not shared"
    )
    rules = "rule r { when: amount == 1  then: forbid allow }"
    with load(redis.settings, **parts, rules=rules) as second:
        calls, decisions = spy(second), second.decide_many(amounts(1, 200, 200, 7))
        assert (decisions.sources, calls) == (["exact"] * 3 + ["model"], [1])
        assert (decisions.actions[0], decisions[1].rung) == ("block", expected[1].rung)
        assert decisions[1].probabilities == expected[1].probabilities
        redis.client.flushall()
        assert second.decide([200]).source == "exact", "the hit was stored in the local cache"
        assert values(second, "shared_cache_hit_total") == {"": 2}


@pytest.mark.parametrize(
    ("parts", "settings"),
    [({"version": "v2"}, {}), ({"onnx": constant(0.5, 0.5)}, {}), ({}, {"share_cache": False})],
)
def test_nothing_is_shared_across_versions_or_models_or_with_sharing_off(
    load, redis, parts, settings
):
    with load(redis.settings) as first:
        first.decide([1])
    with load(redis.settings | settings, **parts) as second:
        assert second.decide([1]).source == "model"


def test_a_similar_hit_is_not_shared_and_a_malformed_value_is_a_miss(load, redis):
    from tests.core.stages.cache.test_similar import CONFIDENT_MODEL, EAGER, XYZ

    parts = {"features": XYZ, "onnx": CONFIDENT_MODEL, "cache": EAGER}
    with load(redis.settings, **parts) as first:
        assert [first.decide([x, 2, 3]).source for x in (1, 1.01)] == ["model", "similar"]
    [key] = redis.client.keys("laya:scores:*")
    for malformed in (b"short", b"\x01\x00" + np.float32([np.nan, 1]).tobytes()):
        redis.client.set(key, malformed)
        with load(redis.settings, **parts) as second:
            assert second.decide([1, 2, 3]).source == "model"


def test_a_replica_starts_without_redis_and_connects_later(load, redis):
    redis.kill()
    with load(redis.settings, cache=NO_BYPASS) as runtime:
        assert runtime.decide([1]).source == "model"
        redis.start()
        until(lambda: values(runtime, "redis_up") == {"": 1})
        runtime.decide([2])
    assert len(redis.client.keys("laya:scores:*")) == 1
