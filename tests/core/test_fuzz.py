"""Fuzz tests: no input may raise anything but a `LayaError`. HYPOTHESIS_EXAMPLES sets how many."""

import asyncio
import contextlib
import json
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from laya_plugins import LayaError, Runtime
from shared_core.pipeline.executor import run_stages
from shared_core.protocol import client_codec, open_inference
from shared_core.protocol.endpoint import Endpoint
from shared_core.serving.service import Service
from tests.bundles import AMOUNT, SAMPLES, feature, linear, rule_only, write

SAMPLE = SAMPLES / "bundle-format-1"
MANIFEST = tomllib.loads((SAMPLE / "laya.toml").read_text(encoding="utf-8"))
RULES = (SAMPLE / "rules.laya").read_bytes()
TOKENS = [
    *RULES.split(),
    b"1e999",
    b"-0",
    b"9" * 400,
    b'"\\u',
    b'"\\ud800"',
    b"\0",
    b"`",
    b"@..",
    b"/ 0",
    b"!" * 300,
]
TOKENS += [
    b"NaN",
    b"null",
    b"[",
    b"{",
    b"\xff",
    b"[]",
    b'""',
    b"missing(",
    b"contains_any(",
    b"priority:",
]

SCALARS = st.booleans() | st.integers(-3, 9) | st.integers() | st.floats() | st.text(max_size=4)
SCALARS |= st.sampled_from(
    ["similar", "text", "vector", "labels", "scores", "lookup", "hashed", "exact"]
)
SCALARS |= st.sampled_from(["model.onnx", "rules.laya", "laya.toml", "..", "lists", "\0", "off"])
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=6), inner, max_size=2)
    ),
    max_leaves=4,
)
KEYS = [
    "size",
    "period",
    "buckets",
    "clip",
    "std",
    "default",
    "encoding",
    "table",
    "values",
    "type",
    "mask",
]
KEYS += [
    "match",
    "mode",
    "kind",
    "bands",
    "thresholds",
    "max_bytes",
    "encoder",
    "tokenizer",
    "min",
    "cache",
]


@st.composite
def mutations(draw, original):
    data = bytearray(original)
    for _ in range(draw(st.integers(1, 4))):
        position = draw(st.integers(0, len(data)))
        data[position : position + draw(st.integers(0, 8))] = draw(
            st.sampled_from(TOKENS) | st.binary(max_size=3)
        )
    return bytes(data)


@pytest.fixture(scope="module")
def load_with_file(tmp_path_factory):
    """Loads the sample bundle with one file replaced, and returns its digest or the error."""
    folder = shutil.copytree(SAMPLE, tmp_path_factory.mktemp("fuzz") / "bundle")

    def load(name, content):
        (folder / name).write_bytes(content)
        try:
            runtime = Runtime.load(folder, rungs=["cpu", "rules"])
            run_stages(runtime._current(), runtime._current().parser.examples(2))
        except LayaError as error:
            return error.message
        finally:
            shutil.copy(SAMPLE / name, folder)
        return runtime.digest

    return load


@given(mutations(RULES) | st.lists(st.sampled_from(TOKENS), max_size=20).map(b" ".join))
def test_fuzzed_rules_load_or_are_refused(load_with_file, text):
    assert load_with_file("rules.laya", text)


@given(mutations((SAMPLE / "laya.toml").read_bytes()))
def test_fuzzed_manifest_text_loads_or_is_refused(load_with_file, text):
    assert load_with_file("laya.toml", text)


@given(st.data())
def test_fuzzed_manifest_values_load_or_are_refused(load_with_file, data):
    manifest = json.loads(json.dumps(MANIFEST)) | {
        "cache": {"mode": data.draw(st.sampled_from(["exact", "similar"]))}
    }
    tables = [
        manifest,
        manifest["model"],
        manifest["cache"],
        *manifest["features"],
        *manifest.get("gate", ()),
    ]
    for _ in range(data.draw(st.integers(1, 2))):
        table = tables[data.draw(st.integers(0, len(tables) - 1))]
        table[data.draw(st.sampled_from([*table, *KEYS]))] = data.draw(VALUES)
    assert load_with_file("laya.toml", tomli_w.dumps(manifest).encode())


RECORD = {"amount": 1.5, "a": {"v": [1, 2]}, "note": "é", "at": "2026-01-01"}
REQUESTS = [
    client_codec.encode_request("payments", [RECORD, RECORD], ["details"], "partial"),
    client_codec.encode_request("", [RECORD], []),
    client_codec.encode_request("numbers", np.ones((2, 1)), ["action", "confidence"]),
]


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    features = [
        AMOUNT,
        feature("a.v", "vector", size=2),
        rule_only("note", "text"),
        feature("at", "time"),
    ]
    folders = [
        write(
            tmp_path_factory.mktemp("wire"), features=features, onnx=linear(np.ones((3, 2)), [0, 0])
        ),
        write(tmp_path_factory.mktemp("wire"), name="numbers"),
    ]
    return Endpoint(Service(list(map(Runtime.load, folders))))


@given(
    st.sampled_from([*open_inference.METHODS, *["ModelInfer"] * 20]),
    st.sampled_from(REQUESTS).flatmap(mutations)
    | mutations(json.dumps(RECORD).encode()).map(
        lambda raw: REQUESTS[0].replace(*_record_replacement(raw))
    ),
)
def test_fuzzed_grpc_requests_cause_no_internal_error(endpoint, method, payload):
    with contextlib.suppress(LayaError):
        assert isinstance(
            asyncio.run(_expect_no_internal_error(endpoint.grpc(method, payload, None))), bytes
        )


def _record_replacement(raw):
    """Return a record's JSON, and `raw` cut or padded to the same length to replace it with."""
    original = client_codec.to_json(RECORD, 0)
    return original, raw[: len(original)].ljust(len(original))


async def _expect_no_internal_error(call):
    try:
        return await call
    except LayaError as error:
        is_internal_error = "could not be decided" in error.message
        assert not is_internal_error
        raise


@given(mutations(json.dumps({"model": "payments", "records": [RECORD], "partial": False}).encode()))
def test_fuzzed_http_bodies_cause_no_internal_error(endpoint, body):
    async def chunks():
        yield body

    answer, status, _ = asyncio.run(endpoint.http("POST", "/v1/decide", {}, chunks()))
    assert status in (200, 404, 413, 422)
    assert json.loads(answer).keys() == {"decisions" if status == 200 else "error"}


PAST_THE_LIMITS = """
import asyncio, resource, sys, psutil
from pathlib import Path
from laya_plugins import LayaError, Runtime
from shared_core.serving.service import Service
from shared_core.protocol import open_inference
from shared_core.protocol.endpoint import Endpoint
from tritonclient.grpc.service_pb2 import ModelInferRequest

folder = Path(sys.argv[1])
endpoint = Endpoint(Service([Runtime.load(folder, threads=1)]))
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29,) * 2)

def print_refusal(work):
    try:
        work()
    except LayaError as error:
        print(error)

def infer(*records, rows=None):
    request = ModelInferRequest(raw_input_contents=[open_inference.pack_strings(records)])
    request.inputs.add(name="records", datatype="BYTES", shape=[rows or len(records), 1])
    payload = request.SerializeToString()
    print_refusal(lambda: asyncio.run(endpoint.grpc("ModelInfer", payload, None)))

def load(rules):
    with (folder / "rules.laya").open("w") as file:
        file.writelines(rules)
    print_refusal(lambda: Runtime.load(folder, threads=1))

infer(b" " * 2**25)
infer(b"{}", rows=2**40)
infer(b"[" * 2**23)
infer(b'{"amount": 1, "note": "%s"}' % (b"x" * 2**23))
load(f"rule r{n} {{ when: amount > {n} then: add flag f }}" for n in range(1_000_000))
load(["rule r { when: ", "!" * 20_000, "(amount > 1) then: add flag f }"])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_input_past_each_limit_is_refused_under_a_memory_cap(bundle, monkeypatch):
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")  # the cap also counts what each arena only reserves
    folder = bundle(features=[AMOUNT, rule_only("note", "text", default="")], rules="")
    lines = subprocess.check_output([sys.executable, "-c", PAST_THE_LIMITS, folder], text=True)
    limits = ["request_bytes", "records", "json_depth", "text_chars", "rules", "condition_depth"]
    for line, limit in zip(lines.splitlines(), limits, strict=True):
        assert f"max_{limit}" in line
