"""Checkpoints of the `laya` model, in process. The conformance tests serve them."""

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


def edited(packed, tmp_path, name, rules="", more=""):
    folder = shutil.copytree(packed[0] / name, tmp_path / name)
    text = (folder / "laya.toml").read_text().replace("actions = [\n", 'actions = ["review",', 1)
    (folder / "laya.toml").write_text(text + more)
    (folder / "rules.laya").write_text(rules)
    return folder


@contextlib.contextmanager
def without_collection():
    """A server may go for hours without a full one, and a checkpoint takes gigabytes."""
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
def test_it_agrees_with_predict_alone_and_in_batches(packed, name):
    expected = np.array([upstream(packed[1], state, QUESTIONS[name])[0] for state in STATES])
    assert np.ptp(expected, axis=0).max() > 0.1, "or agreeing would prove nothing"
    assert abs(expected[-1] - expected[-2]).max() > 0.01, "a list is cut at its start"
    alone = list(map(Runtime.load(packed[0] / name).decide, RECORDS))
    together = Runtime.load(packed[0] / name).decide_many(RECORDS)
    for own in ([list(d.probabilities.values()) for d in alone], together.probabilities):
        np.testing.assert_allclose(own, expected, rtol=0, atol=1e-4)
    assert [d.flags for d in together] == [()] * (len(STATES) - 2) + [("truncated",)] * 2
    assert {(d.rung, d.source) for d in together} == {("cpu", "model")}


def test_upstreams_other_forms(tmp_path):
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
    other = pack(checkpoints.tiny(tmp_path / "other", seed=1), question=NOUL, out=tmp_path / "b")
    monkeypatch.setattr(checkpoint_model, "_agents", loaded := weakref.WeakValueDictionary())
    folders = [*(packed[0] / name for name in QUESTIONS), other]
    with without_collection():
        runtimes = [Runtime.load(folder, rungs=["cpu"]) for folder in folders]
        assert len(loaded) == 2
        assert len({own._current().bundle.model_digest for own in runtimes}) == 4
        for runtime in runtimes:
            runtime.decide(RECORDS[0])
            runtime.close()
        until(lambda: not loaded, 20)


def test_it_runs_on_cuda_where_there_is_any(packed):
    runtime = Runtime.load(packed[0] / "team")
    assert runtime.rungs["cuda"].startswith("down") or runtime.decide(RECORDS[0]).rung == "cuda"


def test_the_cache_the_trace_and_explanations(packed, tmp_path):
    folder = edited(
        packed, tmp_path, "team", 'rule r { when: contains(state, "today") then: forbid tech }'
    )
    with Runtime.load(folder, trace_dir=tmp_path / "trace") as runtime:
        runtime.decide_many(RECORDS)
        assert set(runtime.decide_many(RECORDS).sources) == {"exact"}
        assert runtime.explain({"state": checkpoints.WORDS}).mask["tech"] == ("r",)
        assert runtime.decide_many([{"state": 7}, {}], "keep").actions == [None, None]
    found = report("audit", "verify", tmp_path / "trace")
    assert (found["passed"], found["decided_again"]["same"]) == (True, 2 * len(STATES))


def test_the_command(packed, tmp_path):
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
    ("question", "words"),
    [
        (QUESTIONS, "3 questions"),
        ({"type": "box"}, "'box'"),
        ({"type": "choice", "instructions": "?"}, "needs `criteria`"),
        (CHOICE | {"criteria": ["only"]}, "two or more"),
        (NOUL | {"criteria": {"maybe": "x"}}, "'true'/'false'"),
        ("absent.json", "No such file"),
    ],
)
def test_a_question_that_is_none(packed, tmp_path, question, words):
    with pytest.raises(LayaError, match=words):
        pack(packed[0] / "tiny", question=question, out=tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_bundle_fetches_nothing_and_runs_no_code(packed, tmp_path):
    folder = edited(packed, tmp_path, "team")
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
    folder = edited(
        packed, tmp_path, name, f'rule r {{ when: tier == "gold" then: {effect} }}', tier
    )
    body = {"state": STATES[0], "tier": "gold", "questions": {"q": QUESTIONS[name]}}
    _, reply = post(Service([Runtime.load(folder)]), body)
    assert expected.items() <= reply["answers"]["q"].items()
    assert reply["answers"]["q"]["decision"]["rules"] == ["r"]


def test_which_bundle_answers(packed, tmp_path):
    other = pack(checkpoints.tiny(tmp_path / "big", seed=1), question=NOUL, out=tmp_path / "second")
    service = Service(
        [Runtime.load(own) for own in (packed[0] / "refund", packed[0] / "team", other)]
    )

    def asked(model, **questions):
        status, reply = post(service, {"state": "x", "model": model, "questions": questions})
        return reply.get("model") or f"{status} {reply['error']}"

    spelled = NOUL | {"criteria": {"true": None}}
    assert [asked(own, q=spelled) for own in ("tiny", "big", "second")] == ["tiny", "big", "big"]
    assert (asked("jev-latest", q=CHOICE), asked("team", a=CHOICE, b=NOUL)) == ("tiny", "tiny")
    assert "set model to one of: refund, second" in asked("jev-latest", q=NOUL)
    assert "422 [InvalidInput] question 'q' is packed with tiny, and not" in asked("big", q=CHOICE)
    assert asked("tinny", q=CHOICE) == "404 [UnknownModel] no model 'tinny'; did you mean 'tiny'?"


def test_bodies(packed):
    service = Service([Runtime.load(packed[0] / "refund", max_request_bytes=10_000)])
    body = json.dumps({"state": "x\ud800", "questions": {"q": NOUL}}).encode()
    for encoding, compress in (("zstd", zstd.compress), ("gzip", gzip.compress)):
        sent = [
            compress(body),
            compress(body + b" " * 10**7 * (encoding == "zstd") + b" " * 10**6),
            compress(body)[:-4],
            body,
        ]
        assert [post(service, own, content_encoding=encoding)[0] for own in sent] == [
            200,
            413,
            422,
            422,
        ]
    assert post(service, body, content_encoding="br")[0] == 422
    for bad in (b"", [], {"state": "x"}, {"state": "x", "questions": {"q": 7}}):
        assert post(service, bad)[0] == 422
    assert (
        "question 'q': field 'state' is missing"
        in post(service, {"questions": {"q": NOUL}})[1]["error"]
    )
