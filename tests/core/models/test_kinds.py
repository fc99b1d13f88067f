"""Multi-label models, score models, and feature encodings. Each model here returns its input."""

import io
import zlib

import numpy as np
import pytest

from laya_plugins import BundleError, RuleConflict
from shared_core.stages.parse import layout
from tests.bundles import feature, graph


def identity(width):
    return graph(f"g (double[N, {width}] x) => (double[N, {width}] y) {{ y = Identity(x) }}")


def labels(**parts):
    model = {"kind": "labels", "classes": ["spam", "abuse"], "thresholds": {"abuse": 0.25}}
    features = [feature("a", min=0, max=1), feature("b", min=0, max=1)]
    return {
        "onnx": identity(2),
        "model": model,
        "features": features,
        "actions": ["spam", "abuse", "review"],
    } | parts


def test_each_label_has_its_threshold(load):
    decisions = load(**labels()).decide_many([[0.5, 0.25], [0.4, 0.3], [0.1, 0.2]])
    assert [d.labels for d in decisions] == [("spam", "abuse"), ("abuse",), ()]
    assert decisions.actions == ["spam", "abuse", None]
    assert (decisions[2].error, decisions[2].source, decisions[2].confidence) == (
        None,
        "model",
        pytest.approx(0.8),
    )


def test_masks_apply_to_each_label(load):
    rules = (
        """rule a { when: a > 0.8 then: only abuse }  rule b { when: b == 1 then: force spam }"""
    )
    gates = [{"when": "margin < 0.01", "action": "review"}]
    decisions = load(**labels(rules=rules, gate=gates)).decide_many(
        [[0.9, 0.9], [0.9, 0], [0, 1], [0.505, 0]]
    )
    assert [d.labels for d in decisions] == [("abuse",), (), ("spam",), ("spam",)]
    assert decisions.actions == ["abuse", None, "spam", "review"]


def test_logits_of_labels_are_independent(load):
    parts = labels(features=[feature("a"), feature("b")])
    parts["model"]["scores"] = "logits"
    assert load(**parts).decide([0, 9]).probabilities == pytest.approx(
        {"spam": 0.5, "abuse": 1}, abs=1e-3
    )


def test_scores_without_bands(load):
    model = {"kind": "scores", "classes": None}
    runtime = load(onnx=identity(1), model=model, gate=[{"when": "score > 5", "action": "review"}])
    low, high = runtime.decide_many([[-3], [6]])
    assert (low.scores, low.action, low.error, low.probabilities) == (
        {"score": -3},
        None,
        None,
        None,
    )
    assert (high.action, high.gated) == ("review", True)
    assert load(onnx=identity(1), model=model, actions=None).decide([2]).scores == {"score": 2}


def test_bands_map_a_score_to_an_action(load):
    bands = [
        {"score": "risk", "below": 1, "action": "allow"},
        {"score": "risk", "below": 5, "action": "review"},
        {"action": "block"},
    ]
    parts = {
        "onnx": identity(2),
        "features": [feature("a"), feature("b")],
        "rules": "rule r { when: a > 0 then: forbid allow }",
    }
    parts["model"] = {"kind": "scores", "classes": ["value", "risk"], "bands": bands}
    runtime = load(**parts, fallback_actions=["review"])
    assert runtime.decide_many([[0, 0.9], [0, 1], [0, 5], [1, 0]]).actions == [
        "allow",
        "review",
        "block",
        "review",
    ]
    with pytest.raises(RuleConflict):
        load(**parts).decide([1, 0])


def npy(array):
    np.save(buffer := io.BytesIO(), np.array(array))
    return buffer.getvalue()


FILES = {"t.npy": npy([[1, 2], [3, 4]]), "u.npy": npy([0.1, 0.2, 0.9]), "v.txt": "a\r\nb\r\n"}
AB = {"type": "category", "values": ["a", "b"]}


@pytest.mark.parametrize("large", [False, True], ids=["small", "as_if_large"])
@pytest.mark.parametrize(
    ("keys", "value", "encoded"),
    [
        ({"clip": [0, 10], "mean": 4, "std": 2}, 99, [3]),
        ({"buckets": [10, 20]}, 10, [0, 1, 0]),
        ({"buckets": [10, 20], "encoding": "ordinal"}, 25, [2]),
        ({"period": 24}, 30, [1, 0]),
        ({"type": "time", "period": 86400}, "2026-03-01T12:00Z", [0, -1]),
        (
            {"type": "category", "encoding": "hashed", "size": 5},
            " Shop",
            np.eye(5)[zlib.crc32(b"shop") % 5],
        ),
        (AB | {"encoding": "lookup", "table": "t.npy"}, "B", [3, 4]),
        (AB | {"encoding": "lookup", "table": "t.npy"}, "z", [0, 0]),
        (AB | {"encoding": "lookup", "table": "u.npy", "values": "v.txt"}, "z", [0.9]),
        (AB | {"default": "b"}, None, [0, 1]),
    ],
)
def test_each_encoding_gives_the_expected_model_input(
    load, monkeypatch, large, keys, value, encoded
):
    if large:
        monkeypatch.setattr(layout, "MAX_ENUM_VALUES", 0)
        monkeypatch.setattr(layout, "MAPPED_FROM_BYTES", 0)
    model = {"kind": "scores", "classes": [f"c{n}" for n in range(len(encoded))]}
    runtime = load(
        onnx=identity(len(encoded)), model=model, features=[feature("x") | keys], files=FILES
    )
    decision = runtime.decide({"x": value})
    assert list(decision.scores.values()) == pytest.approx(list(encoded), abs=1e-6)
    assert decision.flags == (("unlisted:x",) if value == "z" else ())


def test_a_table_is_in_the_cache_key(load, bundle):
    parts = {"onnx": identity(1), "model": {"kind": "scores", "classes": None}}
    parts["features"] = [feature("x") | AB | {"encoding": "lookup", "table": "t.npy"}]
    runtime = load(**parts, files={"t.npy": npy([1, 2])})
    runtime.decide({"x": "a"})
    runtime.reload(bundle(**parts, files={"t.npy": npy([7, 2])}))
    assert runtime.decide({"x": "a"}).scores == {"score": 7}
    with pytest.raises(BundleError, match="a row for each of the 2 values"):
        load(**parts, files={"t.npy": npy([{"a": "pickle"}, {}])})
