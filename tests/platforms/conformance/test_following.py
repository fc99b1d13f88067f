"""Following a request through the trace, the log and OpenTelemetry, and seeing a server's state."""

import json
import os
import re
import subprocess

import pytest
from opentelemetry.sdk.trace import TracerProvider

from laya_plugins import InvalidInput, Runtime
from tests.platforms.servers import KEY, PROGRAM
from tests.waiting import until


def command(*arguments, key=KEY):
    environment = os.environ | {"LAYA_PLUGINS_API_KEY": key}
    return subprocess.run(
        [PROGRAM, *map(str, arguments)], env=environment, capture_output=True, text=True
    )


def test_a_request_id_comes_back_and_is_in_the_trace(server, client, http):
    body = {"records": [{"amount": 5}], "model": "payments"}
    reply = http.post("/v1/decide", json=body, headers={"x-request-id": "order-1042"})
    assert reply.headers["x-request-id"] == "order-1042"
    ids = {reply.json()["decisions"][0]["id"]}
    ids.add(client.decide({"amount": 6}, request_id="order-1042").id)

    def found():
        lines = command("audit", "find", server.trace, "order-1042").stdout.splitlines()
        return {json.loads(line)["id"] for line in lines}

    until(lambda: found() == ids)


def test_a_refusal_is_logged_as_json_with_its_request_id(server, client, http):
    with pytest.raises(InvalidInput):
        client.decide({"amount": "a-secret-value"}, request_id="order\n13")

    def logged():
        return re.findall(r'\{"time".*order.*\}', server.log.path.read_text(errors="replace"))

    until(logged)
    line = json.loads(logged()[0])
    assert (line["request_id"], line["error"]) == ("order\n13", "InvalidInput")
    assert "a-secret-value" not in server.log.path.read_text(errors="replace")


@pytest.mark.parametrize("transport", ["grpc", "http"])
def test_our_span_is_under_the_callers(client, http, collector, transport):
    record = {"amount": 123.25, "note": f"a-secret-value by {transport}"}
    with TracerProvider().get_tracer("caller").start_as_current_span("checkout") as parent:
        ids = parent.get_span_context()
        if transport == "grpc":
            decision = client.decide(record).to_dict()
        else:
            headers = {"traceparent": f"00-{ids.trace_id:032x}-{ids.span_id:016x}-01"}
            body = {"records": [record], "model": "payments"}
            [decision] = http.post("/v1/decide", json=body, headers=headers).json()["decisions"]

    def received():
        return [span for span in collector.spans if span.trace_id == ids.trace_id.to_bytes(16)]

    until(received)
    [span] = received()
    attributes = {pair.key.removeprefix("laya."): pair.value for pair in span.attributes}
    assert span.parent_span_id == ids.span_id.to_bytes(8)
    for name in ("action", "source", "rung", "version"):
        assert attributes[name].string_value == decision[name]
    assert {"queue_ms", "rules_ms", "cache_ms", "model_ms", "arbiter_ms"} <= attributes.keys()
    assert "secret" not in str(span)
    assert "123.25" not in str(span)


def test_status(server, folders):
    with Runtime.load(folders["payments"]) as runtime:
        digest = runtime.digest
    for address in filter(None, (server.address, server.url)):
        shown = json.loads(command("status", address, "--json").stdout)["models"]
        assert {model["name"]: model["digest"] for model in shown}["payments"] == digest
        refused = command("status", address, key="wrong")
        assert refused.returncode
        assert "Unauthorized" in refused.stderr
        assert not refused.stdout
        assert "UnknownModel" in command("status", address, "--model", "absent").stderr
    assert "for gRPC, give host:port" in command("status", f"http://{server.address}").stderr
    assert digest[:16] in command("status", server.address, "--model", "payments").stdout


def test_status_shows_a_refused_reload(server, folders):
    rules = folders["scores"] / "laya.toml"
    text = rules.read_text()
    try:
        rules.write_text(text + "\nnot toml")
        until(lambda: "laya.toml" in command("status", server.address, "--model", "scores").stdout)
    finally:
        rules.write_text(text)
