"""Hostile requests, key rotation and shutdown, on each platform as `serve` starts it."""

import contextlib
import gzip
import json
import os
import re
import signal
import socket
import threading
import time
from types import SimpleNamespace
from unittest import mock

import grpc
import httpx
import psutil
import pytest

from laya_plugins import Client, Overloaded, Unauthorized, Unavailable
from shared_core.protocol import client_codec, open_inference
from tests import bundles
from tests.platforms import faulty
from tests.platforms.test_serve import PLATFORMS, alive, read_until, serving
from tests.waiting import until

MB = 1024 * 1024
KEY, FILE_KEY = "the-fixed-key", "a-key-in-the-file"
INFER = "/v2/models/payments/infer"


@pytest.fixture(scope="module", params=PLATFORMS)
def served(request, tmp_path_factory):
    """One server for all the tests of a platform. The last test stops it."""
    root = tmp_path_factory.mktemp("faults")
    (root / "keys").write_text(f"{FILE_KEY}\n")
    settings = {"model": "tests.platforms.faulty:load", "trace_dir": root / "trace"}
    settings |= {"api_key": KEY, "api_key_file": root / "keys"}
    settings |= {"max_request_bytes": 2 * MB, "max_queue_bytes": 4 * MB}
    environment = {f"LAYA_PLUGINS_{name.upper()}": str(value) for name, value in settings.items()}
    folder = bundles.write(root / "bundle", **faulty.parts(root / "fault"))
    with contextlib.ExitStack() as stack:
        with mock.patch.dict(os.environ, environment):
            process, address, output = stack.enter_context(serving(request.param, folder))
        url = re.search(r"HTTP at (\S+)", output)[1]
        http = stack.enter_context(httpx.Client(base_url=url, timeout=120, trust_env=False))
        channel = stack.enter_context(grpc.insecure_channel(address))
        yield SimpleNamespace(
            platform=request.param,
            root=root,
            process=process,
            address=address,
            http=http,
            channel=channel,
            metrics_url=re.search(r"Metrics are at (\S+)", output)[1],
        )


def post(served, content=None, key=KEY, path=None, **headers):
    """Send a body over HTTP, by default one valid record, on the platform's own route."""
    tensor = {"name": "records", "datatype": "BYTES", "shape": [1, 1], "data": ['{"amount": 1}']}
    valid = {"inputs": [tensor]} if served.platform == "triton" else {"records": [{"amount": 1}]}
    path = path or (INFER if served.platform == "triton" else "/v1/decide")
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers["Authorization"] = f"Bearer {key}"
    return served.http.post(path, content=content or json.dumps(valid), headers=headers)


def method(channel, name):
    return channel.unary_unary(f"/{open_inference.SERVICE}/{name}")


def start_call(served, padding=0):
    records = [{"amount": 1, "padding": "x" * padding}]
    request = client_codec.encode_request("payments", records, ["details"])
    metadata = [(open_inference.API_KEY_HEADER, KEY)]
    return method(served.channel, "ModelInfer").future(request, metadata=metadata)


@contextlib.contextmanager
def busy_model(served):
    """Yield a call that is inside the model, and stays there until the block ends."""
    (served.root / "hanging").unlink(missing_ok=True)
    (served.root / "fault").write_text("hang")
    try:
        call = start_call(served)
        until((served.root / "hanging").exists)
        yield call
    finally:
        (served.root / "fault").unlink()


def is_accepted(served, key):
    with Client(served.address, "payments", api_key=key, timeout=60) as client:
        try:
            return bool(client.decide({"amount": 1}))
        except Unauthorized:
            return False


def test_a_key_is_rotated_without_a_restart(served):
    assert [is_accepted(served, key) for key in (KEY, FILE_KEY, "new", "")] == [1, 1, 0, 0]
    assert [post(served, key=key).is_success for key in (KEY, FILE_KEY, "new")] == [1, 1, 0]
    (served.root / "keys").write_text(f"{FILE_KEY}\nnew\n")
    until(lambda: is_accepted(served, FILE_KEY) and is_accepted(served, "new"))
    (served.root / "keys").write_text("new\n")
    until(lambda: not is_accepted(served, FILE_KEY) and not post(served, key=FILE_KEY).is_success)
    assert (is_accepted(served, "new"), post(served, key="new").status_code) == (True, 200)


def test_tritons_other_routes_work_through_the_proxy(served):
    if served.platform != "triton":
        pytest.skip("only Triton has a proxy")
    body = json.dumps({"records": '{"amount": 1}'})
    for route in ("generate", "generate_stream"):
        assert '"allow"' in post(served, body, path=f"/v2/models/payments/{route}").text
    assert post(served, "{}", path="/v2/repository/index").json()[0]["name"] == "payments"
    assert served.http.get("/v2/models/payments").json()["name"] == "payments"
    assert "[Unauthorized]" in served.http.get("/v2/logging").text
    record = b'{"amount": 1, "note": "%s"}' % (b"[" * 1000)
    tensor = {"name": "records", "datatype": "BYTES", "shape": [1, 1]}
    tensor["parameters"] = {"binary_data_size": len(data := open_inference.pack_strings([record]))}
    header = json.dumps({"inputs": [tensor]}).encode()
    reply = post(served, iter([header, data]), Inference_Header_Content_Length=str(len(header)))
    assert '"allow"' in reply.text


def test_a_huge_grpc_message_is_refused(served):
    error = start_call(served, 40 * MB).exception()
    if served.platform == "triton":  # it has no limit of its own, and `docs/triton.md` says so
        assert "max_request_bytes" in error.details()
    else:  # by gRPC itself, from the length that precedes the message
        assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert start_call(served).result()


@pytest.mark.parametrize(("key", "statuses"), [(KEY, [b"413"]), ("wrong", [b"401", b"403"])])
def test_a_huge_http_body_is_refused_before_it_is_sent(served, key, statuses):
    path = INFER if served.platform == "triton" else "/v1/decide"
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {key}\r\n"
    with socket.create_connection(("127.0.0.1", served.http.base_url.port), 120) as connection:
        connection.sendall(f"{head}Content-Length: {200 * MB}\r\n\r\n{{".encode())
        assert connection.recv(4096).split()[1] in statuses


def test_a_body_that_inflates_is_refused(served):
    assert (
        post(served, gzip.compress(b" " * (100 * MB)), Content_Encoding="gzip").status_code == 413
    )


def test_deep_json_is_refused_and_the_server_lives(served):
    deep, before = b"[" * 200_000, psutil.Process(served.process.pid).children()
    replies = [post(served, deep), post(served, gzip.compress(deep), Content_Encoding="gzip")]
    if served.platform == "triton":
        for path in (INFER, "/v2/models/payments/generate", "/v2/repository/index", "/v2/logging"):
            for length in ("1", "200000", "-1", "4294967297"):
                replies.append(
                    post(served, deep, path=path, Inference_Header_Content_Length=length)
                )
        config = {"parameters": {"config": deep.decode()}}
        replies.append(post(served, json.dumps(config), path="/v2/repository/models/payments/load"))
    assert all(reply.is_error and reply.json()["error"] for reply in replies)
    assert (post(served).status_code, alive(before)) == (200, before)


def test_the_queue_is_bounded_in_bytes(served):
    with busy_model(served):
        calls = [start_call(served, MB) for _ in range(8)]
        if served.platform == "triton":  # the model sees its queue only after the running batch
            until(lambda: triton_pending(served) == 8)
        else:
            until(lambda: sum(call.done() for call in calls) == 5)
    errors = [client_codec.error_from_rpc(e, "") for call in calls if (e := call.exception())]
    assert [(type(e), "max_queue_bytes" in str(e)) for e in errors] == [(Overloaded, True)] * 5


def triton_pending(served):
    metrics = served.http.get(served.metrics_url).text
    return int(re.search(r"^nv_inference_pending_request_count\S* (\d+)", metrics, re.M)[1])


def test_sigterm_answers_the_calls_in_flight_even_if_it_comes_twice(served):
    def is_refusing():
        with grpc.insecure_channel(served.address, [("grpc.use_local_subchannel_pool", 1)]) as new:
            ready = method(new, "ServerReady").future(b"")
            return ready.exception() or not ready.result()

    def keep_http_busy():
        while served.process.poll() is None:
            with contextlib.suppress(httpx.TransportError):
                served.http.get("/v2/models/payments")
            time.sleep(0.05)

    descendants = psutil.Process(served.process.pid).children(recursive=True)
    threading.Thread(target=keep_http_busy, daemon=True).start()
    with busy_model(served) as first:
        calls = [first, *(start_call(served) for _ in range(4))]
        method(served.channel, "ServerReady")(b"")  # so the calls before it have arrived
        served.process.send_signal(signal.SIGTERM)
        read_until(served.process, "Finishing the calls in flight")
        served.process.send_signal(signal.SIGTERM)
        until(is_refusing)
        late_client = Client(served.address, "payments", api_key=KEY, retries=0)
        with late_client, pytest.raises(Unavailable):  # a client then tries its next address
            late_client.decide({"amount": 1})
    answers = [client_codec.parse_decision(call.result()) for call in calls]
    served.process.communicate(timeout=120)
    assert (served.process.returncode, alive(descendants)) == (0, [])
    trace = b"".join(file.read_bytes() for file in (served.root / "trace").glob("trace-*"))
    assert [answer.id.encode() in trace for answer in answers] == [True] * 5
    assert all(b'"type":"seal"' in file.read_bytes() for file in served.root.glob("trace/trace-*"))
