"""In-process tests of `laya` checkpoints. The conformance tests cover them on servers."""

import asyncio
import contextlib
import gc
import gzip
import json
import shutil
import weakref

import numpy as np
import pytest
from backports import zstd

from laya_plugins import BundleError, LayaError, Runtime, pack
from shared_core.models import checkpoint_model
from shared_core.protocol.endpoint import Endpoint
from shared_core.serving.service import Service
from tests import checkpoints
from tests.checkpoints import CHOICE, NOUL, QUESTIONS, STATES, upstream
from tests.commands import lines, report, run
from tests.waiting import until

checkpoints.need("laya")

RECORDS = [{"state": state} for state in STATES]


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    import laya

    root = tmp_path_factory.mktemp("packed")
    source = checkpoints.tiny(root / "tiny")
    for name, question in QUESTIONS.items():
        pack(source, question=question, out=root / name)
    return root, laya.load(str(source))


def edited_copy(packed, tmp_path, name, rules="", extra_toml=""):
    folder = shutil.copytree(packed[0] / name, tmp_path / name)
    text = (folder / "laya.toml").read_text().replace("actions = [\n", 'actions = ["review",', 1)
    (folder / "laya.toml").write_text(text + extra_toml)
    (folder / "rules.laya").write_text(rules)
    return folder


@contextlib.contextmanager
def gc_disabled():
    """Disable garbage collection.

    A server may run for hours without a full collection, and a checkpoint takes gigabytes.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def post(service, body, **headers):
    async def chunks():
        yield body if isinstance(body, bytes) else json.dumps(body).encode()

    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    reply = asyncio.run(Endpoint(service).http("POST", "/v1/systemone", headers, chunks()))
    return reply.status, json.loads(reply.body)


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_bundle_matches_laya_for_single_records_and_batches(packed, name):
    expected = np.array([upstream(packed[1], state, QUESTIONS[name])[0] for state in STATES])
    assert np.ptp(expected, axis=0).max() > 0.1, "the states must get different answers"
    assert abs(expected[-1] - expected[-2]).max() > 0.01, "a list is truncated from its start"
    single_decisions = list(map(Runtime.load(packed[0] / name).decide, RECORDS))
    batch_decisions = Runtime.load(packed[0] / name).decide_many(RECORDS)
    for probabilities in (
        [list(d.probabilities.values()) for d in single_decisions],
        batch_decisions.probabilities,
    ):
        np.testing.assert_allclose(probabilities, expected, rtol=0, atol=1e-4)
    assert [d.flags for d in batch_decisions] == [()] * (len(STATES) - 2) + [("truncated",)] * 2
    assert {(d.rung, d.source) for d in batch_decisions} == {("cpu", "model")}


def test_parallel_layout_option_order_and_custom_labels(tmp_path):
    import laya

    source = checkpoints.tiny(tmp_path / "parallel", option_layout="parallel")
    agent, labels = laya.load(str(source)), {"true": "sales", "false": "tech"}
    for number, question in enumerate(
        [CHOICE | {"option_order": [2, 0, 1]}, NOUL | {"labels": labels}]
    ):
        runtime = Runtime.load(pack(source, question=question, out=tmp_path / str(number)))
        expected = [upstream(agent, state, question)[0] for state in STATES]
        np.testing.assert_allclose(runtime.decide_many(RECORDS).probabilities, expected, atol=1e-4)


def test_bundles_share_one_copy_of_a_checkpoint_until_they_close(packed, tmp_path, monkeypatch):
    second_bundle = pack(
        checkpoints.tiny(tmp_path / "other", seed=1), question=NOUL, out=tmp_path / "b"
    )
    monkeypatch.setattr(checkpoint_model, "_agents", loaded := weakref.WeakValueDictionary())
    folders = [*(packed[0] / name for name in QUESTIONS), second_bundle]
    with gc_disabled():
        runtimes = [Runtime.load(folder, rungs=["cpu"]) for folder in folders]
        assert len(loaded) == 2
        assert len({runtime._current().bundle.model_digest for runtime in runtimes}) == 4
        for runtime in runtimes:
            runtime.decide(RECORDS[0])
            runtime.close()
        until(lambda: not loaded)


def test_a_checkpoint_runs_on_cuda_if_available(packed):
    runtime = Runtime.load(packed[0] / "team")
    assert runtime.rungs["cuda"].startswith("down") or runtime.decide(RECORDS[0]).rung == "cuda"


def test_the_cache_the_trace_and_explanations(packed, tmp_path):
    folder = edited_copy(
        packed, tmp_path, "team", 'rule r { when: contains(state, "today") then: forbid tech }'
    )
    with Runtime.load(folder, trace_dir=tmp_path / "trace") as runtime:
        runtime.decide_many(RECORDS)
        assert set(runtime.decide_many(RECORDS).sources) == {"exact"}
        assert runtime.explain({"state": checkpoints.WORDS}).mask["tech"] == ("r",)
        assert runtime.decide_many([{"state": 7}, {}], "keep").actions == [None, None]
    found = report("audit", "verify", tmp_path / "trace")
    assert (found["passed"], found["decided_again"]["same"]) == (True, 2 * len(STATES))


def test_the_pack_command_packs_a_checkpoint(packed, tmp_path):
    (file := tmp_path / "q.json").write_text(json.dumps({"team": CHOICE}), encoding="utf-16")
    data = lines(tmp_path / "states", RECORDS)
    assert (
        run(
            "pack",
            packed[0] / "tiny",
            "--question",
            file,
            "--data",
            data,
            "--out",
            tmp_path / "team",
        ).exit_code
        == 0
    )
    assert report("diff", packed[0] / "team", tmp_path / "team")["changes"] == []
    assert (tmp_path / "team/stats.json").exists()
    assert report("check", tmp_path / "team", "--data", data)["findings"]
    assert "--question" in str(run("pack", packed[0] / "tiny", "--out", tmp_path / "x").exception)


@pytest.mark.parametrize(
    ("question", "message"),
    [
        (QUESTIONS, "3 questions"),
        ({"type": "box"}, "'box'"),
        ({"type": "choice", "instructions": "?"}, "needs `criteria`"),
        (CHOICE | {"criteria": ["only"]}, "two or more"),
        (NOUL | {"criteria": {"maybe": "x"}}, "'true'/'false'"),
        ("absent.json", "No such file"),
    ],
)
def test_an_invalid_question_is_rejected(packed, tmp_path, question, message):
    with pytest.raises(LayaError, match=message):
        pack(packed[0] / "tiny", question=question, out=tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_bundle_fetches_nothing_and_runs_no_code(packed, tmp_path):
    folder = edited_copy(packed, tmp_path, "team")
    (config := folder / "tiny/encoder/config.json").write_text('{"auto_map": {}}')
    with pytest.raises(BundleError, match="auto_map"):
        Runtime.load(folder)
    config.unlink()
    with pytest.raises(BundleError, match="has no file 'tiny/encoder/config"):
        Runtime.load(folder)


@pytest.mark.parametrize(
    ("name", "effect", "expected"),
    [
        ("team", "force sales", {"choice": "sales", "confidence": 1, "action": "sales"}),
        ("team", "only [tech, review]", {"choice": "tech", "action": "tech"}),
        (
            "team",
            "forbid billing, force review",
            {"choice": "tech", "confidence": 0, "action": "review"},
        ),
        ("team", "only review", {"choice": "review"}),
        ("refund", "force true", {"noul": 1}),
        ("refund", "forbid true", {"noul": 0, "action": "false"}),
        ("refund", "force review", {"noul": 0.5, "action": "review"}),
        ("urgency", "only [2, review]", {"score": 2}),
    ],
)
def test_no_answer_breaks_a_rule(packed, tmp_path, name, effect, expected):
    tier = '[[features]]\nname = "tier"\ntype = "category"\nmodel = false\n'
    folder = edited_copy(
        packed, tmp_path, name, f'rule r {{ when: tier == "gold" then: {effect} }}', tier
    )
    body = {"state": STATES[0], "tier": "gold", "questions": {"q": QUESTIONS[name]}}
    _, reply = post(Service([Runtime.load(folder)]), body)
    assert expected.items() <= reply["answers"]["q"].items()
    assert reply["answers"]["q"]["decision"]["rules"] == ["r"]


def test_requests_are_routed_by_model_name_and_question(packed, tmp_path):
    second_bundle = pack(
        checkpoints.tiny(tmp_path / "big", seed=1), question=NOUL, out=tmp_path / "second"
    )
    service = Service(
        [
            Runtime.load(folder)
            for folder in (packed[0] / "refund", packed[0] / "team", second_bundle)
        ]
    )

    def answering_model(model, **questions):
        status, reply = post(service, {"state": "x", "model": model, "questions": questions})
        return reply.get("model") or f"{status} {reply['error']}"

    with_default_criteria = NOUL | {"criteria": {"true": None}}
    assert [
        answering_model(name, q=with_default_criteria) for name in ("tiny", "big", "second")
    ] == ["tiny", "big", "big"]
    assert (answering_model("jev-latest", q=CHOICE), answering_model("team", a=CHOICE, b=NOUL)) == (
        "tiny",
        "tiny",
    )
    assert "set model to one of: refund, second" in answering_model("jev-latest", q=NOUL)
    assert "422 [InvalidInput] question 'q' is packed with tiny, and not" in answering_model(
        "big", q=CHOICE
    )
    assert (
        answering_model("tinny", q=CHOICE)
        == "404 [UnknownModel] no model 'tinny'; did you mean 'tiny'?"
    )


def test_compressed_oversized_and_malformed_request_bodies(packed):
    service = Service([Runtime.load(packed[0] / "refund", max_request_bytes=10_000)])
    body = json.dumps({"state": "x\ud800", "questions": {"q": NOUL}}).encode()
    for encoding, compress in (("zstd", zstd.compress), ("gzip", gzip.compress)):
        payloads = [
            compress(body),
            compress(body + b" " * 10**7 * (encoding == "zstd") + b" " * 10**6),
            compress(body)[:-4],
            body,
        ]
        assert [post(service, payload, content_encoding=encoding)[0] for payload in payloads] == [
            200,
            413,
            422,
            422,
        ]
    assert post(service, body, content_encoding="br")[0] == 422
    for invalid_body in (b"", [], {"state": "x"}, {"state": "x", "questions": {"q": 7}}):
        assert post(service, invalid_body)[0] == 422
    assert (
        "question 'q': field 'state' is missing"
        in post(service, {"questions": {"q": NOUL}})[1]["error"]
    )


def test_a_checkpoint_teaches_a_student(packed, tmp_path):
    random = np.random.default_rng(0)
    states = [" ".join(random.choice(checkpoints.WORDS[:6], 5)) for _ in range(2000)]
    folder = pack(packed[0] / "tiny", question=NOUL, teach=states[:1500], out=tmp_path / "m")
    with (folder / "laya.toml").open("a") as manifest:
        manifest.write("max_disagreement = 0.05\nmax_action_loss = 0.2\nseed = 0\n")
    records = [{"state": state} for state in states[1500:]]
    decisions = Runtime.load(folder).decide_many(records)
    expected = Runtime.load(packed[0] / "refund").decide_many(records).actions
    assert decisions.sources.count("learned") > 50
    assert np.mean(np.array(decisions.actions) != expected) <= 0.05
