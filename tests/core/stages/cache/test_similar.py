"""Which records count as similar, under fixed thresholds that any one neighbour can meet."""

import json

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from laya_plugins import BundleError, Runtime
from shared_core.stages.cache.similar import index_kernels
from shared_core.stages.cache.similar.polarity import polarity
from tests import texts
from tests.bundles import constant, feature, linear, rule_only, spy, write

EAGER = {"mode": "similar", "bypass": "never", "max_disagreement": "off", "seed": 0}
EAGER |= {"min_observations": 1}
XYZ = [feature(name) for name in "xyz"]
SURE = constant(0.99, 0.01, width=3)


def sources(runtime, *records):
    return [runtime.decide(record).source for record in records]


@pytest.fixture
def table(load):
    def make(cache=None, features=XYZ, onnx=SURE, **parts):
        return load(features=features, onnx=onnx, cache=EAGER | (cache or {}), **parts)

    return make


def test_a_near_record_gets_its_neighbours_scores(table):
    runtime = table(onnx=linear([[1, 0], [1, 0], [1, 0]], [0, 0]))
    first, calls = runtime.decide([1, 2, 3]), spy(runtime)
    second = runtime.decide([1.01, 2, 3])
    assert (second.source, second.rung, calls) == ("similar", "cpu", [])
    assert second.probabilities == first.probabilities
    assert sources(runtime, [3, 2, -1], [1, 2, 3]) == ["model", "exact"]
    counts = {"entries": 2, "hits": 2, "misses": 2, "similar_hits": 1}
    assert runtime.stats()["cache"] == counts | {"near": 1, "near_and_sure": 1}


def test_the_default_thresholds(table):
    near = [[1 + n / 100, 2, 3] for n in range(7)]
    defaults = {"min_observations": 5}
    assert sources(table(defaults), *near) == ["model"] * 5 + ["similar"] * 2
    assert "similar" not in sources(table(defaults, onnx=constant(0.94, 0.06, width=3)), *near)
    assert sources(table(), [1, 0, 0], [1, 0.45, 0], [1, -0.4, 0]) == ["model", "model", "similar"]


def test_neighbours_must_agree(table):
    runtime = table({"min_observations": 2}, onnx=linear([[900, 0], [0, 0], [0, 0]], [0, 0]))
    assert sources(runtime, [0.1, 2, 3], [-0.1, 2, 3], [0.05, 2, 3]) == ["model"] * 3


@pytest.mark.parametrize("features", [XYZ, [feature("v", "vector", size=3)]])
def test_case_3_magnitude_and_zero(table, features):
    runtime = table(features=features)
    records = [1, 2, 3], [100, 200, 300], [0, 0, 0], [1e-30, 0, 0], [1e30, 1, 1], [0, 0, 0]
    decisions = [runtime.decide(record) for record in records]
    assert [d.source for d in decisions] == ["model"] * 5 + ["exact"]
    assert all(d.probabilities["allow"] == pytest.approx(0.99) for d in decisions)


def test_case_4_an_evicted_entry_is_not_found(table):
    model = linear([[9, 0], [0, 9], [0, 0]], [0, 0])
    runtime, plain = table({"size": 2}, onnx=model), table({"mode": "off"}, onnx=model)
    a, b, c = np.array([[1.0, 0, 0], [0, 1, 0], [-1, 0, 0]])
    assert sources(runtime, a, b, c, a * 1.01) == ["model"] * 4
    for record in (a, b, c) * 2:
        assert runtime.decide(record).action == plain.decide(record).action
    memory = []
    for chunk in np.random.default_rng(0).normal(size=(20, 10_000, 3)):
        runtime.decide_many(chunk)
        memory.append(psutil.Process().memory_info().rss)
    assert memory[-1] - memory[4] < 4_000_000
    assert runtime.stats()["cache"]["entries"] == 2


def test_case_5_a_reload_keeps_neighbours_only_if_the_scores_stand(table, bundle):
    runtime, parts = table(), {"features": XYZ, "cache": EAGER}
    runtime.decide([1, 2, 3])
    runtime.reload(bundle(onnx=SURE, rules="rule r { when: x > 0 then: add flag f }", **parts))
    assert sources(runtime, [1.01, 2, 3]) == ["similar"]
    runtime.reload(bundle(onnx=constant(0.01, 0.99, width=3), **parts))
    after = runtime.decide([1.02, 2, 3])
    assert (after.source, after.action) == ("model", "block")


def test_cases_6_to_8_ids_rules_and_equal_rows(table):
    runtime = table(
        {"reuse_threshold": 0},
        features=[*XYZ, feature("order", "id"), rule_only("listed", "bool")],
        rules="rule listed { when: listed then: forbid allow }",
    )
    record, calls = {"x": 1, "y": 2, "z": 3, "listed": False}, spy(runtime)
    runtime.decide_many([record | {"order": n} for n in range(64)])
    near = runtime.decide(record | {"x": 1.01, "order": "other", "listed": True})
    assert (calls, near.source, near.action) == ([1], "similar", "block")


@pytest.mark.parametrize(
    ("tenant", "one", "same", "other"),
    [
        (feature("tenant", "id"), "a", " a", "b"),
        (rule_only("tenant", "category"), "acme", "ACME", "bolt"),
        (rule_only("tenant"), 7, "7", 7.001),
    ],
)
def test_a_feature_that_must_be_equal(table, tenant, one, same, other):
    runtime = table(features=[*XYZ, tenant | {"match": "exact"}])
    pairs = enumerate((one, other, same))
    records = [{"x": 1 + n / 100, "y": 2, "z": 3, "tenant": name} for n, name in pairs]
    assert sources(runtime, *records) == ["model", "model", "similar"]


def test_never_reuse_is_about_the_final_action(table):
    gate = [{"when": "x > 1.5", "action": "review"}]
    runtime = table({"never_reuse": ["review"]}, gate=gate)
    assert sources(runtime, [1.4, 2, 3], [1.45, 2, 3], [1.6, 2, 3]) == ["model", "similar", "model"]


def test_entries_expire(table):
    runtime, now = table({"ttl_seconds": 10}), [100.0]
    runtime._current().cache_state.exact._clock = lambda: now[0]
    assert sources(runtime, [1, 2, 3], [1.01, 2, 3], [1, 2, 3]) == ["model", "similar", "exact"]
    now[0] += 11
    assert sources(runtime, [1, 2, 3], [1, 2, 3]) == ["model", "exact"]
    now[0] += 11
    assert sources(runtime, [1.01, 2, 3]) == ["model"]


def test_a_cap_in_bytes(table):
    memory = table({"max_bytes": 1_000_000})._current().cache_state
    arrays = memory.exact.entries, memory.exact.buckets, memory.exact.scores
    held = sum(getattr(array, "nbytes", 0) for array in (*arrays, *memory.lsh._insert.args))
    assert 900_000 < held <= 1_000_000


def statistics(**effects):
    quantiles = np.linspace(0, 1000, 99).tolist()
    features = {name: {"effect": e, "quantiles": quantiles} for name, e in effects.items()}
    return {"stats.json": json.dumps({"format": 1, "rows": 9, "actions": {}, "features": features})}


def test_statistics_say_which_features_matter(table):
    runtime = table(files=statistics(x=0.3, y=0.0, z=0.0))
    records = [900, 10, 10], [900, 990, 500], [600, 10, 10]
    assert sources(runtime, *records) == ["model", "similar", "model"]


def test_a_cyclic_feature_counts_by_its_phase(table):
    features = [feature("at", "time", period=86400), feature("x")]
    runtime = table(features=features)
    assert sources(runtime, [3600, 1], [3601 + 86400 * 999, 1]) == ["model", "similar"]


def test_a_scale_is_learned_and_learned_again(table):
    """As they come, these records differ only in `y`, which the model ignores."""
    runtime = table(onnx=linear([[0, 3000], [0, 0], [0, 0]], [0, 0]), cache={"min_observations": 5})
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
def test_mistakes(table, parts, message):
    with pytest.raises(BundleError, match=message):
        table(**parts)


@given(st.integers(1, 40), st.integers(0, 2**32))
def test_the_search_is_the_plain_one_over_a_bucket(size, seed):
    from shared_core.stages.cache.kernels import ENTRY, MISS

    points = (np.random.default_rng(seed).normal(size=(9, size)) + 2).astype(np.float32)
    spots, sketches = np.zeros(9, index_kernels.SPOT), np.empty(points.shape, np.int8)
    spots["group"] = 1
    index_kernels.sketch(points, sketches, spots)
    assert np.allclose(sketches * spots["step"][:, None], points, atol=np.abs(points).max() / 250)

    keys, misses = np.zeros((9, index_kernels.TABLES), np.uint64), np.zeros(8, MISS)
    misses["place"] = range(8)
    index = np.zeros((1024, 8), np.uint32), 15, np.zeros_like(spots), np.zeros_like(sketches)
    index_kernels.insert(*index, misses, spots, sketches, keys)
    found, scratch = np.empty((1, 3), index_kernels.NEIGHBOUR), np.empty(384, np.int32)
    own = spots[8:], sketches[8:], keys
    index_kernels.search(*index, np.zeros(8, ENTRY), scratch, 0.0, *own, found)

    *stored, asked = sketches * spots["step"][:, None].astype(float)
    norms, norm = np.linalg.norm(stored, axis=1), np.linalg.norm(asked)
    distances = np.linalg.norm(stored - asked, axis=1) / np.sqrt(norms * norm)
    fit = (np.maximum(norms / norm, norm / norms) <= 1.5) & (stored @ asked >= norms * norm / 4)
    expected = [*np.sort(distances[fit]), np.inf, np.inf, np.inf][:3]
    assert np.allclose(found[0]["distance"], expected, atol=2e-3)


@pytest.fixture(scope="module")
def text_bundle(tmp_path_factory):
    def make(cache=None, **keys):
        loose = {"reuse_threshold": 0, "similarity_threshold": 0.3} | (cache or {})
        parts = texts.classifier_parts(**keys)
        parts["files"] |= {"small.onnx": texts.ENCODER}
        return Runtime.load(write(tmp_path_factory.mktemp("text"), cache=EAGER | loose, **parts))

    return make


TURNED = [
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
def test_cases_1_to_3_texts_that_look_alike_and_are_not(text_bundle, cache):
    for pair in TURNED:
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
def test_texts_that_are_alike(text_bundle, first, second):
    runtime = text_bundle(mask=[r"ORD-\d+"])
    assert sources(runtime, {"text": first}, {"text": second}) == ["model", "similar"]


def test_an_encoder_finds_other_words_for_the_same(text_bundle):
    records = {"text": "refund"}, {"text": "退"}, {"text": "thanks"}
    encoder = {"encoder": "small.onnx", "tokenizer": "tokenizer.json"}
    assert sources(text_bundle(encoder), *records) == ["model", "similar", "model"]
    assert sources(text_bundle(), *records) == ["model"] * 3


@given(st.text(max_size=30))
def test_any_text_has_a_polarity_that_fits_a_word(text):
    assert 0 <= polarity(text)[1] < 2**64
