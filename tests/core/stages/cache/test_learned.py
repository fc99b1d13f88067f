"""Learned hits, compared with the model that the student learns from."""

import os
import shutil
import threading

import numpy as np
import pytest
from scipy import sparse

from laya_plugins import BundleError, Runtime
from shared_core.stages.cache.learned import student as students
from shared_core.stages.cache.learned import student_kernels
from shared_core.stages.cache.learned.feature_kernels import FLAG_BITS
from tests import texts
from tests.bundles import SAMPLES, constant, feature, linear, rule_only
from tests.core.stages.cache.test_similar import OPPOSITE_MEANINGS
from tests.texts import TOPIC_BUNDLE, TOPICS, Topics, tickets
from tests.waiting import until

LEARNED = {"mode": "learned", "bypass": "never", "max_disagreement": 0.01, "seed": 0}
SETTINGS = {"model": "tests.texts:Topics"}
CLASSES = np.array(list(TOPICS))


@pytest.fixture
def topics(load):
    def make(cache=None, settings=None, **parts):
        section = {k: v for k, v in (LEARNED | (cache or {})).items() if v is not None}
        return load(SETTINGS | (settings or {}), cache=section, **TOPIC_BUNDLE | parts)

    return make


def play(runtime, stream, **others):
    records = [{"text": text, **others} for text in stream]
    batches = (records[start : start + 32] for start in range(0, len(records), 32))
    return [decision for batch in batches for decision in runtime.decide_many(batch)]


def share(decisions, source="learned"):
    return np.mean([decision.source == source for decision in decisions])


def student_of(runtime):
    return runtime._current().cache_state.student


@pytest.mark.parametrize("seed", range(3))
def test_most_texts_stop_reaching_the_model_and_the_budget_is_kept(topics, seed):
    runtime, stream = topics({"seed": seed}), tickets(4000, seed=seed)[0]
    decisions, expected = play(runtime, stream), Topics().predict_proba(stream)
    assert share(decisions[2000:]) > 0.6
    assert np.mean([d.action for d in decisions] != CLASSES[expected.argmax(axis=1)]) <= 0.01
    assert {d.rung for d in decisions} == {"cpu"}
    stats = runtime.stats()
    assert stats["cache"]["learned_hits"] == round(4000 * share(decisions))
    assert stats["cache"]["audits"] > 0
    hits = {entry["source"]: entry["value"] for entry in stats["metrics"]["laya_cache_hit_total"]}
    assert hits["learned"] == stats["cache"]["learned_hits"]


def test_the_budget_is_kept_when_new_topics_arrive(topics):
    stream = tickets(2500, ["billing", "login"])[0] + tickets(1500, ["delivery", "returns"])[0]
    decisions, expected = play(topics(), stream), Topics().predict_proba(stream)
    assert min(share(decisions[2000:2500]), share(decisions[3500:])) > 0.5
    assert np.mean([d.action for d in decisions] != CLASSES[expected.argmax(axis=1)]) <= 0.01


def test_confidence_keeps_its_meaning_and_a_changed_gate_counts_against_the_budget(topics):
    runtime = topics(gate=[{"when": "confidence < 0.97", "action": "review"}])
    decisions = play(runtime, stream := tickets(6000)[0])
    scores = Topics().predict_proba(stream)
    expected = np.where(scores.max(axis=1) < 0.97, "review", CLASSES[scores.argmax(axis=1)])
    assert 0.1 < np.mean(expected == "review") < 0.5
    assert np.mean([d.action for d in decisions] != expected) <= 0.01
    hits = [row for row, decision in enumerate(decisions) if decision.source == "learned"]
    confidence = np.mean([decisions[row].confidence for row in hits])
    assert len(hits) > 1000
    assert confidence == pytest.approx(scores[hits].max(axis=1).mean(), abs=0.01)


def test_rules_and_never_reuse_bind_learned_hits(topics):
    runtime = topics(
        {"never_reuse": ["returns"]},
        features=[*TOPIC_BUNDLE["features"], rule_only("is_guest", "bool", default=False)],
        rules="rule guests { when: is_guest  then: forbid login }",
    )
    members = play(runtime, tickets(3000)[0])
    guests = play(runtime, tickets(1000, seed=1)[0], is_guest=True)
    assert {d.action for d in members if d.source == "learned"} == {"billing", "delivery", "login"}
    assert share(guests) > 0.2
    assert "login" not in {d.action for d in guests}


@pytest.fixture
def agreeable(load):
    """A student whose model always answers alike, so that only a refusal sends a text to it."""

    def make(**keys):
        parts = {"model": {"path": None}, "features": [feature("text", "text", **keys)]}
        runtime = load(
            {"model": "tests.texts:Keywords"}, cache=LEARNED, files={"words.txt": "@"}, **parts
        )
        play(runtime, ["please " * 20, *tickets(1500)[0]])
        return runtime

    return make


def is_refused(runtime, text):
    before = runtime.stats()["cache"]["near"]
    source = runtime.decide({"text": text}).source
    return source == "model" and runtime.stats()["cache"]["near"] == before


@pytest.mark.parametrize("order", [1, -1])
def test_a_known_text_with_its_meaning_reversed_is_refused(agreeable, order):
    for known, reversed_text in (pair[::order] for pair in OPPOSITE_MEANINGS if all(pair)):
        (runtime := agreeable()).decide({"text": known})
        assert is_refused(runtime, reversed_text), reversed_text


def test_a_negation_or_number_is_refused_even_if_other_texts_have_it(agreeable):
    runtime = agreeable()
    known = ["please close my savings account today", "send 10 euros to my brother"]
    play(runtime, [*known, "the shop does not close", "wait 900 days"])
    assert is_refused(runtime, "please do not close my savings account today")
    assert is_refused(runtime, "send 900 euros to my brother")
    assert not is_refused(runtime, "hello, please close my savings account today")
    assert not is_refused(runtime, "please send 10 euros to my brother")


def test_text_unlike_any_seen_is_refused(agreeable):
    runtime = agreeable()
    for text in ("Wo bleibt meine Rückzahlung", "明天天气怎么样", "zzqx vvkj", "invoice " * 2000):
        assert is_refused(runtime, text), text


def test_a_mask_hides_a_number(agreeable):
    runtime = agreeable(mask=[r"ORD-\d+"])
    runtime.decide({"text": "my parcel ORD-123"})
    assert not is_refused(runtime, "my parcel ORD-98765")


def test_a_text_that_the_model_may_truncate_goes_to_it(load):
    runtime = load(cache=LEARNED, **texts.classifier_parts(max_tokens=12))
    random = np.random.default_rng(0)
    sizes = random.integers(3, 16, 3000)
    stream = [" ".join(random.choice(["refund"] * 9 + [*"abcdefgh"], size)) for size in sizes]
    decisions = play(runtime, stream)
    assert share(decisions) > 0.05
    assert [bool(d.flags) for d in decisions] == (sizes > 12).tolist()


def test_exact_features_have_a_student_each(topics):
    tenant = rule_only("tenant", "id", match="exact")
    runtime = topics(features=[*TOPIC_BUNDLE["features"], tenant])
    assert share(play(runtime, tickets(3000)[0], tenant="a")[-500:]) > 0.5
    assert share(play(runtime, tickets(32, seed=1)[0], tenant="b")) == 0


@pytest.mark.parametrize(
    ("model", "answer"),
    [
        ({}, "action"),
        ({"threshold": 0.2}, "action"),
        ({"kind": "labels"}, "labels"),
        (
            {
                "kind": "scores",
                "bands": [{"below": 0.5, "action": "allow"}, {"action": "review"}],
            },
            "action",
        ),
    ],
)
def test_tables_and_every_kind_of_output(load, model, answer):
    parts = {
        "features": [feature("x"), feature("y"), feature("c", "category", values=["a", "b"])],
        "onnx": linear([[4, 0], [0, 1], [2, 0], [0, 2]], [0, 0]),
        "model": model,
    }
    random = np.random.default_rng(0)
    records = [
        {"x": x, "y": y, "c": "ab"[c > 0]} for x, y, c in random.normal(size=(6000, 3)).tolist()
    ]
    decisions, expected = (load(cache=c, **parts).decide_many(records) for c in (LEARNED, {}))
    changed = [
        getattr(a, answer) != getattr(b, answer) for a, b in zip(decisions, expected, strict=True)
    ]
    assert share(decisions) > 0.3
    assert np.mean(changed) <= 0.01


def design_matrix(student):
    records, features, *_ = student.examples()
    rows = np.repeat(np.arange(len(records)), records["count"])
    values = (1 + (features & 1)) * (1 - (features & 2).astype(int)) * records["scale"][rows]
    columns = (features >> FLAG_BITS) % len(student.weights)
    return sparse.csr_matrix((values, (rows, columns)), (len(records), len(student.weights)))


def test_the_weights_are_ridge_regression_on_the_examples_that_are_kept(topics, monkeypatch):
    monkeypatch.setattr(students, "REPLAYS", 300)
    runtime = topics({"size": 200, "max_disagreement": 1e-9})
    play(runtime, tickets(700)[0])
    student = student_of(runtime)
    matrix, targets = design_matrix(student), student.examples().targets
    assert 150 < matrix.shape[0] == runtime.stats()["cache"]["examples"] <= 200
    assert student.uses.sum() == len(student.examples().features)
    gram = (matrix @ matrix.T).toarray() + student_kernels.RIDGE * np.eye(len(targets))
    assert np.allclose(student.weights, matrix.T @ np.linalg.solve(gram, targets), atol=0.05)


def test_without_a_seed_it_learns_in_another_thread(topics, monkeypatch):
    threads, fit = set(), student_kernels.fit
    monkeypatch.setattr(
        student_kernels, "fit", lambda *a: (threads.add(threading.current_thread().name), fit(*a))
    )
    runtime = topics({"seed": None})
    play(runtime, tickets(1500)[0])
    until(lambda: (stats := runtime.stats()["cache"])["examples"] >= stats["misses"])
    assert threads == {"laya-student"}
    assert share(play(runtime, tickets(500, seed=1)[0])) > 0.1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_goes_on_learning(load):
    runtime = load(cache=LEARNED | {"seed": 0}, **texts.classifier_parts())
    student_of(runtime)._is_inline = False
    play(runtime, tickets(50)[0])
    if not (child := os.fork()):
        try:
            play(runtime, tickets(300, seed=1)[0])
            until(lambda: student_of(runtime).count > 100)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_seed_repeats_a_run(topics):
    first, second = (play(topics(), tickets(2000)[0]) for _ in range(2))
    assert [(d.source, d.confidence) for d in first] == [(d.source, d.confidence) for d in second]


@pytest.mark.parametrize(
    ("change", "is_kept"),
    [
        ({"rules": 'rule r { when: text == "x"  then: add flag x }'}, True),
        ({"version": "v2"}, False),
    ],
)
def test_the_student_outlives_a_reload_or_restart_only_under_the_same_version(
    topics, bundle, tmp_path, change, is_kept
):
    settings = {"snapshot_dir": tmp_path / "snapshots"}
    changed = bundle(cache=LEARNED, **TOPIC_BUNDLE | change)
    with topics(settings=settings) as stopped:
        play(stopped, tickets(2500)[0])
        examples = stopped.stats()["cache"]["examples"]
    play(reloaded := topics(), tickets(2500)[0])
    reloaded.reload(changed)
    for runtime in (reloaded, Runtime.load(changed, **SETTINGS | settings)):
        assert runtime.stats()["cache"]["examples"] == examples * is_kept
        assert (share(play(runtime, tickets(128, seed=1)[0])) > 0.3) == is_kept


def test_the_words_of_a_sensitive_text_are_not_saved(topics, tmp_path):
    features = [feature("text", "text", sensitive=True)]
    with topics(settings={"snapshot_dir": tmp_path / "s"}, features=features) as runtime:
        play(runtime, tickets(50)[0])
    assert [path.name for path in (tmp_path / "s").iterdir()] == ["payments.npz"]


def with_changed(name, change):
    def damage(path):
        arrays = dict(np.load(path))
        change(arrays[name])
        np.savez(path, **arrays)

    return damage


@pytest.mark.parametrize(
    "damage",
    [
        None,
        lambda path: path.write_bytes(path.read_bytes()[:999]),
        with_changed("records", lambda records: records["start"].fill(2**62)),
        with_changed("targets", lambda targets: targets.fill(np.nan)),
        with_changed("format", lambda version: version.fill(2)),
    ],
)
def test_a_student_of_format_1_opens_and_a_damaged_one_is_set_aside(topics, tmp_path, damage):
    path = shutil.copy(SAMPLES / "student-format-1.npz", tmp_path / "payments.student.npz")
    if damage:
        damage(path)
    runtime = topics(settings={"snapshot_dir": tmp_path})
    if damage:
        assert (runtime.stats()["cache"]["examples"], path.exists()) == (0, False)
    else:
        play(fresh := topics({"max_disagreement": 1e-9}), tickets(60)[0])
        stored, expected = student_of(runtime).examples(), student_of(fresh).examples()
        assert np.array_equal(stored.features, expected.features)
        assert np.array_equal(stored.records, expected.records)
        assert np.allclose(stored.targets, expected.targets, atol=1e-5)


@pytest.mark.parametrize(
    ("cache", "message"),
    [
        ({"max_disagreement": "off"}, "learned hits need a budget"),
        ({"ttl_seconds": 5}, "`ttl_seconds` does not apply"),
        ({"student": "absent.npz"}, "absent.npz"),
    ],
)
def test_an_invalid_configuration_is_refused(load, cache, message):
    with pytest.raises(BundleError, match=message):
        load(cache=LEARNED | cache, onnx=constant(0.5, 0.5))
