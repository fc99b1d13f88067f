"""Which records count as similar, with fixed thresholds under which one neighbour is enough."""

import json

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from laya_plugins import BundleError, Runtime
from shared_core.stages.cache.polarity import polarity
from shared_core.stages.cache.similar import index_kernels
from tests import texts
from tests.bundles import constant, feature, linear, rule_only, spy, write

EAGER = {"mode": "similar", "bypass": "never", "max_disagreement": "off", "seed": 0}
EAGER |= {"min_observations": 1}
XYZ = [feature(name) for name in "xyz"]
CONFIDENT_MODEL = constant(0.99, 0.01, width=3)


def sources(runtime, *records):
    return [runtime.decide(record).source for record in records]


@pytest.fixture
def load_tabular(load):
    def make(cache=None, features=XYZ, onnx=CONFIDENT_MODEL, **parts):
        return load(features=features, onnx=onnx, cache=EAGER | (cache or {}), **parts)

    return make


def test_a_near_record_gets_its_neighbours_scores(load_tabular):
    runtime = load_tabular(onnx=linear([[1, 0], [1, 0], [1, 0]], [0, 0]))
    first, calls = runtime.decide([1, 2, 3]), spy(runtime)
    second = runtime.decide([1.01, 2, 3])
    assert (second.source, second.rung, calls) == ("similar", "compiled", [])
    assert second.probabilities == first.probabilities
    assert sources(runtime, [3, 2, -1], [1, 2, 3]) == ["model", "exact"]
    counts = {"entries": 2, "hits": 2, "misses": 2, "similar_hits": 1}
    assert runtime.stats()["cache"] == counts | {"near": 1, "near_and_sure": 1}


def test_the_default_thresholds_limit_hits(load_tabular):
    near = [[1 + n / 100, 2, 3] for n in range(7)]
    defaults = {"min_observations": 5}
    assert sources(load_tabular(defaults), *near) == ["model"] * 5 + ["similar"] * 2
    assert "similar" not in sources(
        load_tabular(defaults, onnx=constant(0.94, 0.06, width=3)), *near
    )
    assert sources(load_tabular(), [1, 0, 0], [1, 0.45, 0], [1, -0.4, 0]) == [
        "model",
        "model",
        "similar",
    ]


def test_neighbours_must_agree(load_tabular):
    runtime = load_tabular({"min_observations": 2}, onnx=linear([[900, 0], [0, 0], [0, 0]], [0, 0]))
    assert sources(runtime, [0.1, 2, 3], [-0.1, 2, 3], [0.05, 2, 3]) == ["model"] * 3


@pytest.mark.parametrize("features", [XYZ, [feature("v", "vector", size=3)]])
def test_scaled_and_zero_vectors_are_not_similar(load_tabular, features):
    runtime = load_tabular(features=features)
    records = [1, 2, 3], [100, 200, 300], [0, 0, 0], [1e-30, 0, 0], [1e30, 1, 1], [0, 0, 0]
    decisions = [runtime.decide(record) for record in records]
    assert [d.source for d in decisions] == ["model"] * 5 + ["exact"]
    assert all(d.probabilities["allow"] == pytest.approx(0.99) for d in decisions)


def test_an_evicted_entry_is_not_found(load_tabular):
    model = linear([[9, 0], [0, 9], [0, 0]], [0, 0])
    runtime, uncached = (
        load_tabular({"size": 2}, onnx=model),
        load_tabular({"mode": "off"}, onnx=model),
    )
    a, b, c = np.array([[1.0, 0, 0], [0, 1, 0], [-1, 0, 0]])
    assert sources(runtime, a, b, c, a * 1.01) == ["model"] * 4
    for record in (a, b, c) * 2:
        assert runtime.decide(record).action == uncached.decide(record).action
    memory = []
    for chunk in np.random.default_rng(0).normal(size=(20, 10_000, 3)):
        runtime.decide_many(chunk)
        memory.append(psutil.Process().memory_info().rss)
    # A leak shows in both spans. Another thread's single allocation shows in only one.
    assert min(memory[9] - memory[4], memory[19] - memory[9]) < 1_300_000
    assert runtime.stats()["cache"]["entries"] == 2


def test_a_reload_keeps_neighbours_only_if_the_scores_are_unchanged(load_tabular, bundle):
    runtime, parts = load_tabular(), {"features": XYZ, "cache": EAGER}
    runtime.decide([1, 2, 3])
    runtime.reload(
        bundle(onnx=CONFIDENT_MODEL, rules="rule r { when: x > 0 then: add flag f }", **parts)
    )
    assert sources(runtime, [1.01, 2, 3]) == ["similar"]
    runtime.reload(bundle(onnx=constant(0.01, 0.99, width=3), **parts))
    after = runtime.decide([1.02, 2, 3])
    assert (after.source, after.action) == ("model", "block")


def test_ids_rules_and_equal_rows(load_tabular):
    runtime = load_tabular(
        {"reuse_threshold": 0},
        features=[*XYZ, feature("order", "id"), rule_only("listed", "bool")],
        rules="rule listed { when: listed then: forbid allow }",
    )
    record, calls = {"x": 1, "y": 2, "z": 3, "listed": False}, spy(runtime)
    runtime.decide_many([record | {"order": n} for n in range(64)])
    near = runtime.decide(record | {"x": 1.01, "order": "other", "listed": True})
    assert (calls, near.source, near.action) == ([1], "similar", "block")


@pytest.mark.parametrize(
    ("tenant", "one", "same", "different"),
    [
        (feature("tenant", "id"), "a", " a", "b"),
        (rule_only("tenant", "category"), "acme", "ACME", "bolt"),
        (rule_only("tenant"), 7, "7", 7.001),
    ],
)
def test_records_are_similar_only_if_their_exact_match_features_are_equal(
    load_tabular, tenant, one, same, different
):
    runtime = load_tabular(features=[*XYZ, tenant | {"match": "exact"}])
    pairs = enumerate((one, different, same))
    records = [{"x": 1 + n / 100, "y": 2, "z": 3, "tenant": name} for n, name in pairs]
    assert sources(runtime, *records) == ["model", "model", "similar"]


def test_never_reuse_applies_to_the_final_action(load_tabular):
    gate = [{"when": "x > 1.5", "action": "review"}]
    runtime = load_tabular({"never_reuse": ["review"]}, gate=gate)
    assert sources(runtime, [1.4, 2, 3], [1.45, 2, 3], [1.6, 2, 3]) == ["model", "similar", "model"]


def test_entries_expire(load_tabular):
    runtime, now = load_tabular({"ttl_seconds": 10}), [100.0]
    runtime._current().cache_state.exact._clock = lambda: now[0]
    assert sources(runtime, [1, 2, 3], [1.01, 2, 3], [1, 2, 3]) == ["model", "similar", "exact"]
    now[0] += 11
    assert sources(runtime, [1, 2, 3], [1, 2, 3]) == ["model", "exact"]
    now[0] += 11
    assert sources(runtime, [1.01, 2, 3]) == ["model"]


def test_max_bytes_limits_the_memory(load_tabular):
    state = load_tabular({"max_bytes": 1_000_000})._current().cache_state
    arrays = state.exact.entries, state.exact.buckets, state.exact.scores
    allocated = sum(getattr(array, "nbytes", 0) for array in (*arrays, *state.lsh._insert.args))
    assert 900_000 < allocated <= 1_000_000


def statistics(**effects):
    quantiles = np.linspace(0, 1000, 99).tolist()
    features = {name: {"effect": e, "quantiles": quantiles} for name, e in effects.items()}
    return {"stats.json": json.dumps({"format": 1, "rows": 9, "actions": {}, "features": features})}


def test_statistics_say_which_features_matter(load_tabular):
    runtime = load_tabular(files=statistics(x=0.3, y=0.0, z=0.0))
    records = [900, 10, 10], [900, 990, 500], [600, 10, 10]
    assert sources(runtime, *records) == ["model", "similar", "model"]


def test_a_cyclic_feature_is_compared_modulo_its_period(load_tabular):
    features = [feature("at", "time", period=86400), feature("x")]
    runtime = load_tabular(features=features)
    assert sources(runtime, [3600, 1], [3601 + 86400 * 999, 1]) == ["model", "similar"]


def test_a_scale_is_learned_from_traffic_and_refitted(load_tabular):
    """Before scaling, the differences between these records are mostly in the ignored `y`."""
    runtime = load_tabular(
        onnx=linear([[0, 3000], [0, 0], [0, 0]], [0, 0]), cache={"min_observations": 5}
    )
    traffic = np.random.default_rng(0).normal(size=(9000, 3)) * [0.01, 1000, 1]
    runtime.decide_many(traffic[:3000])
    later = runtime.decide_many(traffic[3000:])
    assert later.sources.count("similar") > 3000
    assert np.mean((np.array(later.actions) == "block") != (traffic[3000:, 0] > 0)) < 0.02


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"cache": {"never_reuse": ["blok"]}}, "cache.never_reuse has 'blok'"),
        ({"cache": {"max_disagreement": 2}}, "cache.max_disagreement"),
        ({"cache": {"max_bytes": 5}}, "raise max_bytes"),
        ({"cache": {"encoder": "e.onnx"}}, "go together"),
        ({"cache": {"encoder": "e.onnx", "tokenizer": "t.json"}}, "is for a text"),
        ({"model": {"kind": "scores"}}, "add `bands`"),
        ({"features": [f | {"match": "exact"} for f in XYZ]}, 'set mode = "exact"'),
        ({"features": [feature("t", "text", mask=["("])]}, "not a regular expression"),
        ({"files": {"stats.json": "{"}}, "stats.json: .* delete the file"),
    ],
)
def test_an_invalid_configuration_is_refused(load_tabular, parts, message):
    with pytest.raises(BundleError, match=message):
        load_tabular(**parts)


@given(st.integers(1, 40), st.integers(0, 2**32))
def test_the_search_matches_brute_force_within_a_bucket(size, seed):
    from shared_core.stages.cache.kernels import ENTRY, MISS

    points = (np.random.default_rng(seed).normal(size=(9, size)) + 2).astype(np.float32)
    infos, sketches = np.zeros(9, index_kernels.POINT_INFO), np.empty(points.shape, np.int8)
    infos["group"] = 1
    index_kernels.sketch(points, sketches, infos)
    assert np.allclose(sketches * infos["step"][:, None], points, atol=np.abs(points).max() / 250)

    keys, misses = np.zeros((9, index_kernels.TABLES), np.uint64), np.zeros(8, MISS)
    misses["position"] = range(8)
    index = np.zeros((1024, 8), np.uint32), 15, np.zeros_like(infos), np.zeros_like(sketches)
    index_kernels.insert(*index, misses, infos, sketches, keys)
    neighbours, scratch = np.empty((1, 3), index_kernels.NEIGHBOUR), np.empty(384, np.int32)
    query = infos[8:], sketches[8:], keys
    index_kernels.search(*index, np.zeros(8, ENTRY), scratch, 0.0, *query, neighbours)

    *stored, query_point = sketches * infos["step"][:, None].astype(float)
    norms, norm = np.linalg.norm(stored, axis=1), np.linalg.norm(query_point)
    distances = np.linalg.norm(stored - query_point, axis=1) / np.sqrt(norms * norm)
    is_eligible = (np.maximum(norms / norm, norm / norms) <= 1.5) & (
        stored @ query_point >= norms * norm / 4
    )
    expected = [*np.sort(distances[is_eligible]), np.inf, np.inf, np.inf][:3]
    assert np.allclose(neighbours[0]["distance"], expected, atol=2e-3)


@pytest.fixture(scope="module")
def text_bundle(tmp_path_factory):
    def make(cache=None, **options):
        loose = {"reuse_threshold": 0, "similarity_threshold": 0.3} | (cache or {})
        parts = texts.classifier_parts(**options)
        parts["files"] |= {"small.onnx": texts.ENCODER}
        return Runtime.load(write(tmp_path_factory.mktemp("text"), cache=EAGER | loose, **parts))

    return make


OPPOSITE_MEANINGS = [
    ("turn on alerts", "turn off alerts"),
    ("I want a refund", "I do not want a refund"),
    ("我要退款", "我不要退款"),
    ("refund 10 euros", "refund 1000 euros"),
    ("my card has arrived today", "my card hasn’t arrived today"),
    ("please activate my new card", "please deactivate my new card"),
    ("please enable the alerts", "please turn off the alerts"),
    ("I subscribed to the letter", "I unsubscribed to the letter"),
    ("I am buying some shares", "I am selling some shares"),
    ("buy gold and sell silver", "sell gold and buy silver"),
    ("I want a refund, not a swap", "I want a swap, not a refund"),
    ("book one room for us", "book two rooms for us"),
    ("my balance is 50", "my balance is -50"),
    ("move 10 to account 20", "move 20 to account 10"),
    ("请帮我打开消息提醒", "请帮我关闭消息提醒"),
    ("我要退款十元", "我要退款一百元"),
    ("我要退款１０元", "我要退款１００元"),
    ("我的余额是-50元", "我的余额是50元"),
    ("my balance is -$50", "my balance is $50"),
    ("send 5k to the shop", "send 5m to the shop"),
    ("I can´t log in today", "I can log in today"),
    ("this app is useful to me", "this app is useless to me"),
    ("move it from savings to checking", "move it from checking to savings"),
    ("", " hello"),
]


@pytest.mark.parametrize("cache", [{}, {"encoder": "small.onnx", "tokenizer": "tokenizer.json"}])
def test_lookalike_texts_with_different_meanings_do_not_hit(text_bundle, cache):
    for pair in OPPOSITE_MEANINGS:
        for first, second in (pair, pair[::-1]):
            assert sources(text_bundle(cache), {"text": first}, {"text": second}) == ["model"] * 2


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Where is my refund?", "hi, where is my refund"),
        ("I don't want 10 euros", "I dont want 10 euros, thanks"),
        ("请问我的退款什么时候到账", "你们我的退款什么时候到账啊"),
        ("track order ORD-123", "track order ORD-98765"),
    ],
)
def test_texts_with_the_same_meaning_hit(text_bundle, first, second):
    runtime = text_bundle(mask=[r"ORD-\d+"])
    assert sources(runtime, {"text": first}, {"text": second}) == ["model", "similar"]


def test_an_encoder_matches_paraphrases(text_bundle):
    records = {"text": "refund"}, {"text": "退"}, {"text": "thanks"}
    encoder = {"encoder": "small.onnx", "tokenizer": "tokenizer.json"}
    assert sources(text_bundle(encoder), *records) == ["model", "similar", "model"]
    assert sources(text_bundle(), *records) == ["model"] * 3


@given(st.text(max_size=30))
def test_the_antonym_bits_of_any_text_fit_in_64_bits(text):
    assert 0 <= polarity(text)[1] < 2**64
