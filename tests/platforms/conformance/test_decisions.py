"""Behaviour that every platform must share, tested through stock tritonclient and `Client`."""

import asyncio
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import numpy as np
import pandas as pd
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc

import laya_plugins as laya
from laya_plugins import AsyncClient, Client, Runtime
from tests import bundles
from tests.bundles import essence
from tests.platforms.servers import BEARER, HEADERS, KEY, batch_of, details, tensor
from tests.waiting import until


def infer(stock, model, records=None, headers=HEADERS, outputs=None, partial=False, **arrays):
    inputs = [
        tensor(name, values)
        for name, values in {"records": records, **arrays}.items()
        if values is not None
    ]
    requested = outputs and [triton.InferRequestedOutput(name) for name in outputs]
    parameters = {"partial": True} if partial else None
    return stock.infer(model, inputs, outputs=requested, headers=headers, parameters=parameters)


def send_concurrently(server, model, requests, **options):
    async def send():
        async with AsyncClient(server.address, model, api_key=KEY, timeout=60) as client:
            calls = [client.decide_many(records, **options) for records in requests]
            return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(send())


def amounts(*values):
    return [{"amount": value} for value in values]


def test_real_records_get_the_decisions_that_runtime_gives(server, stock, table):
    folder, records = table
    expected = Runtime.load(folder).decide_many(records)
    assert len(records) == 2000
    assert len(set(expected.actions)) == 3

    result = infer(stock, "table", records)
    assert list(map(essence, details(result))) == list(map(essence, expected))
    assert [action.decode() for action in result.as_numpy("action")[:, 0]] == expected.actions
    np.testing.assert_array_equal(result.as_numpy("probabilities"), expected.probabilities)
    confidences = np.array([[d.confidence] for d in expected], np.float32)
    np.testing.assert_array_equal(result.as_numpy("confidence"), confidences)

    with Client(server.address, "table", api_key=KEY) as client:
        answers = client.decide_many(pd.DataFrame(records))
    assert list(map(essence, answers)) == list(map(essence, expected))
    np.testing.assert_array_equal(answers.probabilities, expected.probabilities)


def test_concurrent_callers_are_batched_and_each_gets_its_own_answer(server, table):
    folder, records = table
    records = [record | {next(iter(record)): 31.5} for record in records[:640]]  # none is cached
    with Client(server.address, "table", api_key=KEY) as client, ThreadPoolExecutor(16) as pool:
        decisions = list(pool.map(client.decide, records))
    assert list(map(essence, decisions)) == list(
        map(essence, Runtime.load(folder).decide_many(records))
    )
    assert max(Counter(map(batch_of, decisions)).values()) > 1


@pytest.mark.parametrize("name", ["catboost", "calibrated"])
def test_a_packed_model_gives_the_originals_answers(server, converted, name):
    _, model, frame = converted[name]
    with Client(server.address, name, api_key=KEY, timeout=60) as client:
        decisions = client.decide_many(frame)
    assert decisions.actions == model.predict(frame).astype(str).tolist()
    np.testing.assert_allclose(decisions.probabilities, model.predict_proba(frame), atol=1e-4)
    assert {decision.rung for decision in decisions} == {"compiled"}


@pytest.mark.parametrize("model", ["tickets", "intents"])
def test_text_models(server, stock, text_models, model):
    folder, records = text_models[1][model]
    expected = Runtime.load(folder, model=text_models[0]).decide_many(records)
    assert len(set(expected.actions)) > 1
    answers = send_concurrently(server, model, [[record] for record in records[:100]])
    assert [answer.actions[0] for answer in answers] == expected.actions[:100]
    result = infer(stock, model, records)
    assert [decision["action"] for decision in details(result)] == expected.actions
    np.testing.assert_allclose(result.as_numpy("probabilities"), expected.probabilities, atol=1e-5)
    with pytest.raises(triton.InferenceServerException, match="field 'text' is 7"):
        infer(stock, model, [{"text": 7}])


def test_a_text_may_be_a_tensor_of_its_own(stock, text_models):
    folder, records = text_models[1]["tickets"]
    texts = [record["text"].encode() for record in records[:20]]
    expected = Runtime.load(folder).decide_many(records[:20]).actions
    assert [t.name for t in stock.get_model_metadata("tickets").inputs] == ["records", "text"]
    for others in (None, [{"unread": 1}] * 20):
        result = infer(stock, "tickets", others, text=texts)
        assert [decision["action"] for decision in details(result)] == expected
    answers = details(infer(stock, "tickets", [b"{", {}], text=texts[:2], partial=True))
    assert [answer["action"] for answer in answers] == [None, expected[1]]
    for inputs, message in [
        ({"text": [b"ok", b"\xff"]}, "row 1: a text is not UTF-8"),
        ({"text": texts, "records": [{}]}, "has 20 strings|batch size"),
        ({"txet": texts}, "txet"),
    ]:
        with pytest.raises(triton.InferenceServerException, match=message):
            infer(stock, "tickets", **inputs)


def test_texts_of_every_length_get_their_own_answers(server, text_models):
    folder, records = text_models[1]["tickets"]
    mixed = [{"text": f"{r['text']} " * (1, 9, 40)[n % 3]} for n, r in enumerate(records[:30])] * 2
    answers = send_concurrently(server, "tickets", [[record] for record in mixed])
    expected = Runtime.load(folder).decide_many(mixed).probabilities
    np.testing.assert_allclose([a.probabilities[0] for a in answers], expected, atol=1e-5)


@pytest.mark.parametrize("model", ["labels", "scores"])
def test_the_other_kinds_of_output(server, folders, model):
    [answers] = send_concurrently(server, model, [amounts(1, 100)])
    expected = Runtime.load(folders[model]).decide_many(amounts(1, 100))
    assert list(map(essence, answers)) == list(map(essence, expected))


def test_every_input_tensor(server, stock, folders):
    embedding = np.array([[0.1, 0.2], [3, -1]], np.float32)
    records = [{"amount": 1, "embedding": row} for row in embedding]
    expected = list(map(essence, Runtime.load(folders["vectors"]).decide_many(records)))
    features = np.hstack([np.ones((2, 1)), embedding])
    for inputs in (
        {"records": [{"embedding": row} for row in embedding.tolist()]},
        {"records": amounts(1, 1), "embedding": embedding},
        {"embedding": embedding},
        {"features": features},
    ):
        assert list(map(essence, details(infer(stock, "vectors", **inputs)))) == expected
    with Client(server.address, "vectors", api_key=KEY) as client:
        for batch in (records, features):
            assert list(map(essence, client.decide_many(batch))) == expected
        assert essence(client.decide(features[0])) == expected[0]


def test_tensors_in_contents_as_go_and_java_send_them(server):
    request = service_pb2.ModelInferRequest(model_name="vectors", id="7")
    request.inputs.add(
        name="records", datatype="BYTES", shape=[1, 1], contents={"bytes_contents": [b"{}"]}
    )
    request.inputs.add(
        name="embedding", datatype="FP32", shape=[1, 2], contents={"fp32_contents": [5, 5]}
    )
    request.outputs.add(name="action")
    with grpc.insecure_channel(server.address) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        response = stub.ModelInfer(request, metadata=list(HEADERS.items()))
    assert (response.id, list(response.raw_output_contents)) == ("7", [b"\x05\0\0\0block"])


@pytest.mark.parametrize(
    "inputs",
    [
        {"features": np.ones((1, 2))},
        {"features": np.ones((1, 3)), "records": amounts(1)},
        {"embedding": np.ones((2, 2), np.float32), "records": amounts(1)},
        {"embeding": np.ones((1, 2), np.float32)},
        {"records": np.ones((1, 1), np.float32)},
        {"embedding": [b"text"]},
        {"features": [b"text"]},
        {"embedding": np.ones((1, 2), np.float32), "outputs": ["actions"]},
        {},
    ],
)
def test_a_malformed_request_is_an_invalid_argument(stock, inputs):
    with pytest.raises(triton.InferenceServerException) as caught:
        infer(stock, "vectors", **inputs)
    assert caught.value.status() == "StatusCode.INVALID_ARGUMENT"


def test_metadata(stock):
    assert stock.is_server_live()
    assert stock.is_server_ready()
    assert stock.get_server_metadata().name
    assert (stock.is_model_ready("vectors"), stock.is_model_ready("absent")) == (True, False)
    model = stock.get_model_metadata("vectors")
    assert {t.name: (t.datatype, *t.shape) for t in [*model.inputs, *model.outputs]} == {
        "records": ("BYTES", -1, 1),
        "embedding": ("FP32", -1, 2),
        "features": ("FP64", -1, 3),
        "action": ("BYTES", -1, 1),
        "confidence": ("FP32", -1, 1),
        "probabilities": ("FP32", -1, 2),
        "details": ("BYTES", -1, 1),
    }
    assert [t.name for t in stock.get_model_metadata("payments").inputs] == ["records"]


def test_only_the_outputs_asked_for_come_back(stock):
    response = infer(stock, "payments", amounts(1), outputs=["confidence"]).get_response()
    assert [output.name for output in response.outputs] == ["confidence"]


ERRORS = [
    (laya.InvalidInput, 422, amounts(1, "a lot"), "row 1: field 'amount' is 'a lot'; expected"),
    (laya.InvalidInput, 422, amounts(float("inf")), "field 'amount' is inf"),
    (laya.RuleConflict, 422, amounts(13), "['one', 'other']"),
    (laya.Unavailable, 503, amounts(7000), "no rung"),
    (laya.InvalidInput, 413, amounts(1) * 4097, "4"),
    (laya.InvalidInput, 413, [{"amount": 1, "note": "x" * 100_001}], "max_text_chars"),
    (
        laya.InvalidInput,
        413,
        [{"amount": 1, "x": json.loads("[" * 32 + "]" * 32)}],
        "max_json_depth",
    ),
    (laya.InvalidInput, 413, [{"amount": 1, "x": "x" * 2**20}] * 17, "max_request_bytes"),
]
each_error = pytest.mark.parametrize(
    ("kind", "status", "records", "words"), ERRORS, ids=range(len(ERRORS))
)


@each_error
def test_errors_on_grpc(server, stock, client, kind, status, records, words):
    with pytest.raises(laya.LayaError) as typed:
        client.decide_many(records)
    assert type(typed.value) is kind
    assert words in str(typed.value)
    with pytest.raises(triton.InferenceServerException) as raw:
        infer(stock, "payments", records)
    assert raw.value.status() == f"StatusCode.{kind.grpc_code}"
    refused_by_triton = server.platform == "triton" and len(records) > 4096
    assert refused_by_triton or raw.value.message().startswith(f"[{kind.__name__}] ")
    assert ".py" not in raw.value.message()


@each_error
def test_errors_on_http(post, kind, status, records, words):
    response = post(content=json.dumps({"model": "payments", "records": records}))
    assert response.status_code == status
    assert response.json()["error"].startswith(f"[{kind.__name__}] ")
    assert words in response.text


def test_an_unknown_model(server, stock):
    with pytest.raises(laya.UnknownModel), Client(server.address, "absent", api_key=KEY) as client:
        client.decide({"amount": 1})
    with pytest.raises(triton.InferenceServerException) as caught:
        infer(stock, "absent", amounts(1))
    assert caught.value.status() == "StatusCode.NOT_FOUND"


@pytest.mark.parametrize("key", [None, "wrong"])
def test_a_wrong_api_key(server, stock, key):
    with (
        pytest.raises(laya.Unauthorized),
        Client(server.address, "payments", api_key=key) as client,
    ):
        client.decide({"amount": 1})
    with pytest.raises(triton.InferenceServerException) as caught:
        infer(stock, "payments", amounts(1), headers=key and dict.fromkeys(HEADERS, key))
    code = "UNAVAILABLE" if server.platform == "triton" else "UNAUTHENTICATED"
    assert caught.value.status() == f"StatusCode.{code}"


def test_the_client_takes_its_key_from_the_environment(server, monkeypatch):
    monkeypatch.setenv("LAYA_PLUGINS_API_KEY", KEY)
    with Client(server.address, "payments") as client:
        assert client.decide({"amount": 1}).action == "allow"


def test_http_requires_the_api_key_too(server):
    if server.url is None:
        pytest.skip("there is no HTTP in process")
    path, body, rejected_status = "/v1/decide", {"model": "payments", "records": amounts(1)}, 401
    if server.platform == "triton":
        records = {
            "name": "records",
            "datatype": "BYTES",
            "shape": [1, 1],
            "data": ['{"amount": 1}'],
        }
        path, body, rejected_status = "/v2/models/payments/infer", {"inputs": [records]}, 403
    statuses = [
        httpx.post(server.url + path, json=body, headers=headers, trust_env=False).status_code
        for headers in ({}, {"Authorization": "Bearer wrong"}, BEARER)
    ]
    assert statuses == [rejected_status, rejected_status, 200]


def test_http_decides_records_and_rejects_malformed_bodies(post, folders):
    records = [{"amount": 500}, {"amount": 1, "note": "我要退款"}, {}]
    response = post(json={"model": "payments", "records": records, "partial": True})
    expected = Runtime.load(folders["payments"]).decide_many(records, errors="keep")
    assert list(map(essence, response.json()["decisions"])) == list(map(essence, expected))
    assert post(json={"model": "payments", "records": []}).json() == {"decisions": []}
    assert post(json={"model": "absent", "records": []}).status_code == 404
    for body in (b"", b"[]", b'{"record": []}', b'{"records": [{}]}', b'{"records": 1}', b"\xff"):
        assert post(content=body).status_code == 422


def test_a_partial_request_returns_an_error_for_each_bad_record(stock, client):
    records = amounts(1, "x", 13, 500)
    decisions = client.decide_many(records, errors="keep")
    assert decisions.actions == ["allow", None, None, "block"]
    assert decisions[1].error.startswith("[InvalidInput] row 1:")
    result = infer(stock, "payments", [*records, b"\xff{", b""], partial=True)
    assert result.as_numpy("action")[:, 0].tolist() == [b"allow", b"", b"", b"block", b"", b""]
    assert np.isnan(result.as_numpy("probabilities")[1:3]).all()


def test_text_in_any_script(stock, client):
    decision = client.decide({"amount": 1, "note": "我要退款 🙂"})
    assert (decision.action, decision.rules, decision.flags) == ("人工审核", ("退款",), ("可疑",))
    result = infer(stock, "payments", [{"amount": 1, "note": "退款"}])
    assert result.as_numpy("action")[0, 0].decode() == "人工审核"
    with pytest.raises(laya.InvalidInput, match="'很多"):
        client.decide({"amount": "很多" * 500})


def test_a_fault_on_one_rung_is_answered_by_the_next(stock, client):
    records = amounts(2, 5000, -1, 200)
    rungs = ["cpu", "rules", "rules", "cpu"]
    assert [decision.rung for decision in client.decide_many(records)] == rungs
    assert [decision["rung"] for decision in details(infer(stock, "payments", records))] == rungs


def test_a_full_queue_refuses_some_requests_and_answers_the_rest(server):
    """On a busy machine the requests may arrive one by one, so the burst is repeated."""
    slow, kinds = np.ones((4096, 1)), set()

    async def burst():
        options = {"api_key": KEY, "timeout": 120, "retries": 0}
        async with AsyncClient(server.address, "slow", **options) as client:
            calls = [client.decide_many(slow[:rows]) for rows in (4096, *[50] * 100)]
            kinds.update(map(type, await asyncio.gather(*calls, return_exceptions=True)))

    until(lambda: asyncio.run(burst()) or laya.Overloaded in kinds, seconds=300)
    assert kinds == {laya.Decisions, laya.Overloaded}


def test_a_deadline_that_passes_before_the_answer(server):
    with Client(server.address, "slow", api_key=KEY, timeout=120, retries=10) as client:
        client.decide([1.0])
        with pytest.raises(laya.DeadlineExceeded):
            client.decide_many(np.ones((4096, 1)), timeout=0.005)  # it takes about a second
        assert client.decide([1.0]).source == "model"


def test_one_malformed_request_among_good_ones(server):
    requests = [amounts(n) for n in range(20, 51)]
    requests.insert(15, amounts("x"))
    answers = send_concurrently(server, "payments", requests)
    assert str(answers.pop(15)).startswith("[InvalidInput] row 0:")
    assert [answer.actions for answer in answers] == [["allow"]] * 31


def test_a_burst_and_then_a_lone_request(server, client):
    answers = send_concurrently(server, "payments", [amounts(n) for n in range(200, 400)])
    assert [answer.actions for answer in answers] == [["block"]] * 200
    assert client.decide({"amount": 1}).id.endswith("-0")


def test_the_model_sees_at_most_batch_rows(server):
    answers = send_concurrently(server, "small", [amounts(*range(50))] * 5)
    answers += send_concurrently(server, "small", [amounts(*range(4096))])
    assert [answer.sources for answer in answers] == [["model"] * n for n in [50] * 5 + [4096]]


def test_a_rung_that_hangs_fails_over_and_then_recovers(server, folders):
    control = folders["faulty"].parent / "fault"
    with Client(server.address, "faulty", api_key=KEY, retries=0, timeout=60) as client:
        assert client.decide({"amount": 1}).rung == "cuda"
        control.write_text("hang")
        try:
            during = client.decide_many(amounts(1, 200))
        finally:
            control.unlink()
        assert [(d.action, d.rung) for d in during] == [("allow", "cpu"), ("block", "cpu")]
        until(lambda: client.decide({"amount": 1}).rung == "cuda")


def test_a_watched_folder_is_reloaded_and_a_canary_is_promoted(server, folders):
    def versions():
        return {decision.version for decision in client.decide_many(amounts(*range(64)))}

    with Client(server.address, "changing", api_key=KEY, retries=0, timeout=60) as client:
        bundles.write(folders["changing"], name="changing", version=server.platform)
        until(lambda: versions() == {server.platform})
        bundles.write(server.candidate, name="changing", version="next")
        until(lambda: versions() == {server.platform, "next"})
        until(lambda: versions() == {"next"})
