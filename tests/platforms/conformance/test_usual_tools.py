"""Other people's clients and tools work on every platform, with no file from us."""

import base64
import json
import os
import subprocess

import grpc
import jsonschema
import numpy as np
import pytest
import tritonclient.http as triton_http
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.utils import InferenceServerException

from laya_plugins import Runtime
from shared_core.protocol import http as routes
from tests.platforms.servers import BEARER, EXAMPLES, HEADERS, KEY, ROOT
from tests.programs import need_program

OUTSIDE = ROOT / "tests/platforms/outside"
RECORDS = [{"amount": 5}, {"amount": 900}, {"amount": 5, "note": "请退款"}]
OPEN_ROUTES = {
    "/v2",
    "/v2/health/live",
    "/v2/health/ready",
    "/v2/models/{model}/ready",
    "/v2/models/{model}/versions/{version}/ready",
}


@pytest.fixture(scope="module")
def expected(folders):
    with Runtime.load(folders["payments"]) as runtime:
        return runtime.decide_many(RECORDS)


def run(*command, **options):
    need_program(str(command[0]))
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    return done.stdout


def run_outside(program, *arguments, cwd):
    """Run a program of the environment that `outside/requirements.txt` describes."""
    programs = ROOT / ".venv/outside/bin"
    paths = {"PYTHONPATH": f"{ROOT}:{cwd}", "PATH": f"{programs}:{os.environ['PATH']}"}
    return run(programs / program, *arguments, cwd=cwd, env=os.environ | paths)


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"a bare {name} in JSON"))


def test_grpcurl(server, expected):
    def grpcurl(target, *options):
        key = "triton-grpc-protocol-api-key: " + KEY
        return run("grpcurl", "-plaintext", "-H", key, *files, *options, server.address, target)

    # Triton's server is built without reflection.
    is_triton = server.platform == "triton"
    files = ("-import-path", EXAMPLES, "-proto", "inference.proto") if is_triton else ()
    assert "inference.GRPCInferenceService" in grpcurl("list").split()
    if not is_triton:
        assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    record = json.dumps(RECORDS[1]).encode()
    request = {
        "model_name": "payments",
        "id": "order-7",
        "inputs": [{"name": "records", "datatype": "BYTES", "shape": [1, 1]}],
        "outputs": [{"name": "action"}],
    }
    request["inputs"][0]["contents"] = {"bytes_contents": [base64.b64encode(record).decode()]}
    reply = json.loads(
        grpcurl("inference.GRPCInferenceService/ModelInfer", "-d", json.dumps(request))
    )
    [output] = reply.get("raw_output_contents") or reply["rawOutputContents"]
    action = base64.b64decode(output)[4:].decode()
    assert (reply["id"], action) == ("order-7", expected[1].action)


def test_a_kubernetes_grpc_probe(server):
    with grpc.insecure_channel(server.address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == reply.SERVING


def test_the_model_config_that_perf_analyzer_reads(stock):
    config = stock.get_model_config("vectors", headers=HEADERS).config
    assert config.max_batch_size >= 64
    assert {i.name: list(i.dims) for i in config.input}["embedding"] == [2]


@pytest.mark.parametrize("is_binary", [True, False])
def test_tritonclient_over_http(server, http, expected, is_binary):
    texts = np.array([[json.dumps(record).encode()] for record in RECORDS], object)
    records = triton_http.InferInput("records", texts.shape, "BYTES")
    records.set_data_from_numpy(texts, is_binary)
    outputs = [triton_http.InferRequestedOutput(n, is_binary) for n in ("action", "probabilities")]
    with triton_http.InferenceServerClient(server.url.removeprefix("http://")) as client:
        assert client.is_server_ready()
        assert client.is_model_ready("payments")
        assert not client.is_model_ready("absent")
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
        assert client.get_model_metadata("payments", headers=BEARER)["name"] == "payments"
        assert client.get_model_config("payments", headers=BEARER)["max_batch_size"] >= 64
        result = client.infer("payments", [records], "", outputs, "order-7", headers=dict(BEARER))
        with pytest.raises(InferenceServerException, match="absent"):
            client.infer("absent", [records], headers=dict(BEARER))
    actions = [a.decode() if is_binary else a for a in result.as_numpy("action").ravel()]
    assert (actions, result.get_response()["id"]) == (expected.actions, "order-7")
    np.testing.assert_array_equal(result.as_numpy("probabilities"), expected.probabilities)


def test_json_holds_null_where_the_model_did_not_answer(http):
    tensor = {"name": "records", "datatype": "BYTES", "shape": [1, 1]}
    body = {"inputs": [tensor | {"data": [json.dumps(RECORDS[2])]}]}
    outputs = strict_json(http.post("/v2/models/payments/infer", json=body).text)["outputs"]
    assert {output["name"]: output["data"] for output in outputs}["confidence"] == [None]


@pytest.mark.parametrize("body", [b"\0", b"{}", b'{"inputs": 1}', b'{"inputs": [{"name": 1}]}'])
def test_a_malformed_body_is_the_callers_error(http, body):
    reply = http.post("/v2/models/payments/infer", content=body)
    assert (reply.status_code // 100, list(reply.json())) == (4, ["error"])


def test_the_path_and_the_body_cannot_name_different_models(http):
    reply = http.post("/v1/models/payments/decide", json={"records": RECORDS, "model": "labels"})
    assert (reply.status_code, "another model" in reply.text) == (422, True)


def test_the_kserve_sdk_and_our_client_in_its_process(server, http, expected, tmp_path):
    arguments = server.url, server.address, KEY, json.dumps(RECORDS[1])
    output = run_outside("python", OUTSIDE / "kserve_client.py", *arguments, cwd=tmp_path)
    action = expected[1].action
    assert json.loads(output.splitlines()[-1]) == {
        "probes": [True] * 6,
        "rest": ["order-7", action],
        "grpc": ["order-7", action],
        "ours": action,
    }


def test_a_client_generated_from_the_openapi_page(server, http, expected, tmp_path):
    (tmp_path / "openapi.json").write_text(http.get("/openapi.json").text)
    (tmp_path / "config.yml").write_text("post_hooks: []")
    options = "--path openapi.json --config config.yml --meta none --output-path generated"
    run_outside(
        "openapi-python-client", "generate", "--fail-on-warning", *options.split(), cwd=tmp_path
    )
    arguments = server.url, KEY, str(RECORDS[1]["amount"])
    output = run_outside("python", OUTSIDE / "generated_client.py", *arguments, cwd=tmp_path)
    assert output.strip() == expected[1].action


def test_schemathesis_finds_no_server_error(server, http, tmp_path):
    page = http.get("/openapi.json").json()
    typed = [path for path in page["paths"] if path.startswith("/v1/models/")]
    for path in typed:
        # The others are slow, or have no fallback for a number on which their model gives NaN.
        if path.split("/")[3] not in ("payments", "table", "catboost", "tickets"):
            del page["paths"][path]
    (tmp_path / "openapi.json").write_text(json.dumps(page))
    options = "--max-examples 10 --seed 1 --phases fuzzing --suppress-health-check all"
    checks = "--checks not_a_server_error,response_schema_conformance"
    authority = "--url", server.url, "--header", f"Authorization: Bearer {KEY}"
    output = run_outside(
        "st", "run", "openapi.json", *authority, *f"{options} {checks}".split(), cwd=tmp_path
    )
    assert f"Tested: {len(page['paths'])}" in output


def test_the_schemas_describe_real_records_and_decisions(http, converted):
    schemas = http.get("/openapi.json").json()["components"]["schemas"]
    properties = http.get("/v2/models/catboost").json()["properties"]
    assert json.loads(properties["record_schema"]) == schemas["CatboostRecord"]
    assert json.loads(properties["decision_schema"]) == schemas["CatboostDecision"]
    records = json.loads(converted["catboost"][2][:20].to_json(orient="records"))
    reply = http.post("/v1/models/catboost/decide", json={"records": records, "reasons": 2})
    for record, decision in zip(records, reply.json()["decisions"], strict=True):
        jsonschema.validate(record, schemas["CatboostRecord"])
        jsonschema.validate(decision, schemas["CatboostDecision"])
        assert decision.keys() <= schemas["CatboostDecision"]["properties"].keys()
    for wrong in ({}, {"amount": "much"}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(wrong, schemas["PaymentsRecord"])
    assert {"table", "payments"} <= {m["name"] for m in http.get("/v1/models").json()["models"]}


@pytest.mark.parametrize("template", routes.ROUTES)
def test_only_probes_work_without_the_key(server, http, template):
    path, method = template.format(model="payments", version=1), routes.ROUTES[template].method
    reply = http.request(method, path, headers={"Authorization": "Bearer wrong"}, json={})
    if template in OPEN_ROUTES:
        assert reply.status_code == 200
    elif server.platform == "triton" and method == "GET" and path.startswith("/v2"):
        assert reply.status_code == 200
        assert "schema" not in reply.text  # Triton's own, and open
    else:
        assert reply.status_code in (401, 403)


def test_grpc_shows_no_schema_without_the_key(server, stock):
    assert b"schema" not in stock.get_model_metadata("payments").SerializeToString()
    if server.platform != "triton":
        assert b"schema" in stock.get_model_metadata("payments", "", HEADERS).SerializeToString()
        with pytest.raises(InferenceServerException, match="Unauthorized"):
            stock.get_model_config("payments")
    with pytest.raises(InferenceServerException):
        stock.get_model_repository_index()
