import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from laya_plugins import BundleError, Runtime
from shared_core.models import tokens
from tests import texts
from tests.bundles import AMOUNT, essence, feature, linear, spy

KEYWORDS = {"model": "tests.texts:Keywords"}


def records(*items):
    return [{"text": text} for text in items]


def test_a_classifier_gives_each_text_its_own_answer_whatever_the_padding(load):
    inputs = records("refund", "thanks " * 40 + "refund", "", "退 \ud800", "so many thanks")
    together = load(**texts.classifier_parts()).decide_many(inputs)
    assert together.actions == ["block", "allow", "allow", "block", "allow"]
    alone = load(**texts.classifier_parts())
    assert [essence(alone.decide(record)) for record in inputs] == list(map(essence, together))


def test_a_cached_text_skips_the_model_and_keeps_its_truncation_flag(load):
    runtime = load(**texts.classifier_parts(max_tokens=4))
    calls = spy(runtime)
    inputs = records("a b c d refund", "a b c refund", "a b c d refund")
    for sources in (["model", "model", "exact"], ["exact"] * 3):
        decisions = runtime.decide_many(inputs)
        assert decisions.sources == sources
        assert [d.flags for d in decisions] == [("truncated",), (), ("truncated",)]
    assert (calls, decisions.actions) == ([2], ["allow", "block", "allow"])


def test_the_tokenizer_is_in_the_cache_key(load, bundle):
    parts = texts.classifier_parts()
    runtime = load(**parts)
    assert runtime.decide({"text": "refund"}).action == "block"
    runtime.reload(
        bundle(**parts | {"files": {"tokenizer.json": texts.TOKENIZER.replace("refund", "x")}})
    )
    assert runtime.decide({"text": "refund"}).action == "allow"


@pytest.mark.parametrize(("pooling", "logit"), [("mean", 1 + 2 / 3), ("first", 1.0)])
def test_an_encoder_feeds_a_head_beside_other_features(load, pooling, logit):
    text = feature(
        "text", "text", tokenizer="t.json", encoder="e.onnx", pooling=pooling, normalize=False
    )
    runtime = load(
        features=[AMOUNT, text],
        onnx=linear([[0, 1], [0, 0], [0, 1]], [0, 0]),
        files={"t.json": texts.TOKENIZER, "e.onnx": texts.ENCODER},
    )
    inputs = [{"amount": 1, "text": "thanks refund refund"}, {"amount": 0, "text": "a b c d e"}]
    allow, block = runtime.decide_many(inputs).probabilities[0]
    assert np.log(block / allow) == pytest.approx(logit, abs=1e-5)


def test_a_text_needs_a_tokenizer(load):
    with pytest.raises(BundleError, match="needs a `tokenizer`"):
        load(features=[feature("text", "text")])


@given(st.lists(st.integers(0, 300), min_size=1, max_size=80))
def test_groups_hold_each_text_once_and_little_padding(lengths):
    groups = list(tokens.by_length([[0] * length for length in lengths]))
    assert sorted(i for group in groups for i in group) == list(range(len(lengths)))
    for sizes in ([lengths[i] for i in group] for group in groups):
        assert len(sizes) * max(sizes) - sum(sizes) <= tokens.CALL_COST_IN_TOKENS


def test_a_python_model_is_served_and_cached(load):
    runtime = load(KEYWORDS, **texts.KEYWORDS)
    decisions = runtime.decide_many(records("我要退款", "hello", "hello"))
    assert (decisions.actions, decisions.sources) == (
        ["block", "allow", "allow"],
        ["model", "model", "exact"],
    )


@pytest.mark.parametrize(("fingerprint", "source"), [(None, "model"), ("abc", "exact")])
def test_a_reload_keeps_a_python_models_cache_only_with_a_fingerprint(
    bundle, monkeypatch, fingerprint, source
):
    monkeypatch.setattr(texts.Keywords, "fingerprint", fingerprint, raising=False)
    runtime = Runtime.load(folder := bundle(**texts.KEYWORDS), **KEYWORDS)
    runtime.decide({"text": "hello"})
    runtime.reload(folder)
    assert runtime.decide({"text": "hello"}).source == source


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "LAYA_PLUGINS_MODEL"),
        ({"model": "absent:f"}, "ModuleNotFound"),
        ({"model": "time:monotonic"}, "model"),
    ],
)
def test_a_missing_or_unusable_python_model_is_refused(load, settings, message):
    with pytest.raises(BundleError, match=message):
        load(settings, **texts.KEYWORDS)
