"""What one request, or many at once, can make a server hold."""

import asyncio
import contextlib
import json
import tracemalloc

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

from laya_plugins import InvalidInput, Overloaded
from shared_core.api.settings import Settings
from shared_core.protocol import client_codec
from shared_core.protocol.endpoint import Endpoint
from shared_core.protocol.wire_fields import check_field_count
from shared_core.serving.limits import RequestLimits
from shared_core.serving.service import Service
from shared_core.stages.parse import documents

MB = 1024 * 1024


@pytest.fixture
def endpoint(load):
    return Endpoint(Service([load({"max_queue_bytes": 3 * MB + 4096})]))


async def post(endpoint, *chunks, **headers):
    async def body():
        for chunk in chunks:
            await asyncio.sleep(0)
            yield chunk

    return await endpoint.http("POST", "/v1/decide", headers, body())


def test_the_queue_is_bounded_in_bytes_and_frees_them(endpoint):
    payload = client_codec.encode_request("", [{"amount": 1, "pad": "x" * MB}], ["action"])

    async def burst():
        calls = (endpoint.grpc("ModelInfer", payload, None) for _ in range(7))
        return [type(a) for a in await asyncio.gather(*calls, return_exceptions=True)]

    async def bursts():
        abandoned = asyncio.ensure_future(endpoint.grpc("ModelInfer", payload, None))
        await asyncio.sleep(0)
        abandoned.cancel()
        await post(endpoint, b'{"records": [{"amount": 1}]}')
        return await burst() + await burst()

    assert asyncio.run(bursts()) == 2 * ([bytes] * 3 + [Overloaded] * 4)


def test_uploads_are_bounded_together_and_leave_room_for_small_requests(endpoint):
    large = [b'{"records": [{"amount": 1}]', b" " * (MB // 2), b" " * (MB // 2), b"}"]

    async def burst():
        length = {"content-length": str(sum(map(len, large)))}
        calls = [post(endpoint, *large, **length) for _ in range(5)]
        calls.append(post(endpoint, large[0], b" ", b"}"))
        return [reply.status for reply in await asyncio.gather(*calls)]

    assert asyncio.run(burst()) == asyncio.run(burst()) == [200, 200, 200, 503, 503, 200]


def test_a_stalled_upload_gives_its_room_back(endpoint, monkeypatch):
    async def stalled():
        yield b" " * MB
        await asyncio.Event().wait()

    monkeypatch.setattr("shared_core.protocol.http_request.UPLOAD_SECONDS", 0)
    reply = asyncio.run(endpoint.http("POST", "/v1/decide", {}, stalled()))
    assert (reply.status, b"did not arrive" in reply.body) == (503, True)
    endpoint.service.uploads.acquire(3 * MB)


def test_a_body_that_declares_too_much_is_refused_unread(endpoint):
    assert asyncio.run(post(endpoint, None, **{"content-length": str(200 * MB)})).status == 413


@pytest.mark.parametrize("item", [b"1,", b"NaN,", b"{},"])
def test_rows_are_counted_before_they_are_built(endpoint, item):
    body = b'{"records":[' + item * (8 * MB // len(item)) + b"1]}"
    tracemalloc.start()
    reply = asyncio.run(post(endpoint, body))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (reply.status, b"max_records" in reply.body, peak < 4 * len(body)) == (413, True, True)


@pytest.mark.parametrize(
    "fields",
    [
        {"inputs": [{}] * 200_000},
        {"outputs": [{}] * 200_000},
        {"raw_input_contents": [b""] * 200_000},
        {"inputs": [{"shape": [1] * 400_000}]},
        {"inputs": [{"contents": {"bytes_contents": [b""] * 200_000}}]},
    ],
    ids=["inputs", "outputs", "raw", "shape", "contents"],
)
def test_a_message_of_countless_fields_is_refused_unparsed(endpoint, fields):
    payload = service_pb2.ModelInferRequest(**fields).SerializeToString()
    with pytest.raises(InvalidInput, match="too many tensors"):
        asyncio.run(endpoint.grpc("ModelInfer", payload, None))


def test_the_largest_request_with_typed_contents_is_answered(endpoint):
    contents = {"bytes_contents": [b'{"amount": 1}' + b" " * 100] * 4096}
    tensor = {"name": "records", "datatype": "BYTES", "shape": [4096, 1], "contents": contents}
    payload = service_pb2.ModelInferRequest(inputs=[tensor]).SerializeToString()
    response = asyncio.run(endpoint.grpc("ModelInfer", payload, None))
    assert service_pb2.ModelInferResponse.FromString(response).outputs[0].shape[0] == 4096


@given(st.lists(st.sampled_from(b"\x00\x01\x02\x08\x0b\x1a\x2a\x32\x3a\x80\xff")).map(bytes))
def test_counting_fields_refuses_only_what_protobuf_refuses_or_does_not_know(payload):
    try:
        check_field_count(payload, RequestLimits(Settings()))
    except InvalidInput:
        with contextlib.suppress(DecodeError):
            message = service_pb2.ModelInferRequest.FromString(payload)
            size = message.ByteSize()
            message.DiscardUnknownFields()
            assert message.ByteSize() < size


TEXT = st.text('[]{}",\\a')
JSON = st.recursive(TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner))


def depth_of(value):
    items = value.values() if isinstance(value, dict) else value
    return 0 if isinstance(value, str) else 1 + max(map(depth_of, items), default=0)


@given(st.lists(JSON, min_size=1))
def test_depth_and_item_count_agree_with_a_parser(records):
    text, depth = json.dumps({"records": records, "a": 1}).encode(), 1 + depth_of(records)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(documents, "_BLOCK_BYTES", 7)
        assert documents.count_items(text, depth=2) == len(records)
        assert [documents.is_too_deep(text, limit) for limit in (depth - 1, depth)] == [True, False]
