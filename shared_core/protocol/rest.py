"""The Open Inference Protocol over HTTP: `/v2`, with Triton's extension for binary tensors."""

import math
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from shared_core.api.errors import InvalidInput, show
from shared_core.api.options import RequestOptions
from shared_core.protocol import metadata, open_inference, tensors
from shared_core.protocol.bundles import LocalBundles
from shared_core.protocol.http_request import HttpRequest, Reply
from shared_core.protocol.open_inference import JSON_LENGTH_HEADER, OUTPUTS, TensorHeader
from shared_core.serving.limits import RequestLimits
from shared_core.stages.parse import documents

MAX_JSON_DEPTH = 16
MAX_TENSORS = 4096

Parameters = dict[str, bool | int | float | str]


class _Input(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]
    parameters: Parameters | None = None
    data: msgspec.Raw = msgspec.Raw()


class _Output(msgspec.Struct):
    name: str
    parameters: Parameters | None = None


class _Body(msgspec.Struct):
    inputs: list[_Input]
    id: str | None = None
    parameters: Parameters | None = None
    outputs: list[_Output] | None = None


async def server_metadata(bundles: LocalBundles, _: HttpRequest) -> dict[str, Any]:
    return metadata.of_server()


async def live(bundles: LocalBundles, _: HttpRequest) -> dict[str, Any]:
    return {"live": True}


async def ready(bundles: LocalBundles, _: HttpRequest) -> Reply:
    is_ready = bundles.service.is_ready
    return Reply(tensors.to_json({"ready": is_ready}), 200 if is_ready else 503, {})


async def model_ready(
    bundles: LocalBundles, _: HttpRequest, model: str, version: str = ""
) -> Reply:
    is_ready = metadata.is_model_ready(bundles.service, model, version)
    status = 200 if is_ready else 404 if bundles.service.is_ready else 503
    return Reply(tensors.to_json({"name": model, "ready": is_ready}), status, {})


async def model_metadata(
    bundles: LocalBundles, _: HttpRequest, model: str, version: str = ""
) -> Any:
    described = metadata.of_model(metadata.pipeline_of(bundles.service, model, version))
    return described | {"properties": metadata.schemas_of(bundles.service, model)}


async def model_config(bundles: LocalBundles, _: HttpRequest, model: str, version: str = "") -> Any:
    return metadata.config_of(bundles.service, model, version)


async def infer(
    bundles: LocalBundles, request: HttpRequest, model: str, version: str = ""
) -> Reply:
    service, raw = bundles.service, await request.body(bundles.service)
    body, binary = _parse(raw, request.headers.get(JSON_LENGTH_HEADER, ""))
    parameters = body.parameters or {}
    names = open_inference.output_names(output.name for output in body.outputs or ())
    if version:
        metadata.pipeline_of(service, model, version)
    inputs = _read_inputs(body.inputs, binary, service)
    admitted = tensors.admit(service, model, inputs, RequestOptions.read(parameters.get))
    admitted.size, admitted.caller = len(raw), request.caller(body.id or "")
    decisions = await bundles.submit(admitted)

    asked = {output.name: output.parameters or {} for output in body.outputs or ()}
    outputs, blocks = [], []
    for name in names:
        data = tensors.output(name, decisions)
        shape, block = open_inference.encode_output(data)
        output: dict[str, Any] = {"name": name, "datatype": OUTPUTS[name], "shape": shape}
        if asked.get(name, {}).get("binary_data", parameters.get("binary_data_output")):
            output["parameters"] = {"binary_data_size": len(block)}
            blocks.append(block)
        else:  # NaN is written as null
            is_text = isinstance(data, list)
            output["data"] = list(map(bytes.decode, data)) if is_text else np.ravel(data).tolist()
        outputs.append(output)
    reply = {"model_name": model, "model_version": tensors.version_of(admitted), "outputs": outputs}
    text = tensors.to_json(reply | ({"id": body.id} if body.id else {}))
    headers = {"content-type": "application/octet-stream", JSON_LENGTH_HEADER: str(len(text))}
    return Reply(b"".join([text, *blocks]), 200, headers if blocks else {})


def _parse(raw: bytes, json_length: str) -> tuple[_Body, bytes]:
    """Return a request's JSON, and the binary data after it."""
    length = open_inference.json_length(json_length, len(raw))
    text = raw[:length]
    if documents.is_too_deep(text, MAX_JSON_DEPTH) or documents.count_items(text, 2) > MAX_TENSORS:
        raise InvalidInput("the JSON nests too deeply, or has too many tensors")
    try:
        return msgspec.json.decode(text, type=_Body), raw[length:]
    except (msgspec.DecodeError, ValueError) as error:
        raise InvalidInput(f"not an inference request: {str(error)[:200]}") from None


def _read_inputs(inputs: list[_Input], binary: bytes, limits: RequestLimits) -> dict[str, Any]:
    """Decode the inputs by name: a list of bytes for strings, and an array for numbers."""
    decoded, end = dict[str, Any](), 0
    for tensor in inputs:
        header = TensorHeader(tensor.name, tensor.datatype, tuple(tensor.shape))
        limits.check_rows(tensor.shape[0] if tensor.shape else 0)
        if tensor.name in decoded:
            raise InvalidInput("two inputs have the same name; send each input once")
        if isinstance(size := (tensor.parameters or {}).get("binary_data_size"), int) and size >= 0:
            data = binary[end : (end := end + size)]
        else:
            data = _to_binary(tensor)
        decoded[tensor.name] = header.decode(data)
    if end != len(binary):
        raise InvalidInput("the binary data is not as long as the inputs' binary_data_size says")
    return decoded


def _to_binary(tensor: _Input) -> bytes:
    """Convert the JSON data, flat or nested, in which null is a missing number."""
    text, rows = bytes(tensor.data), tensor.shape[0] if tensor.shape else 0
    kind = str if tensor.datatype == "BYTES" else float | None
    try:
        if documents.count_items(text, 1) > max(math.prod(tensor.shape[:2]), rows, 1):
            raise ValueError("it is longer than the shape")
        items = msgspec.json.decode(text or b"null", type=list[kind | list[kind]])  # type: ignore[valid-type]
    except (msgspec.DecodeError, ValueError) as error:
        raise InvalidInput(f"the data of input {show(tensor.name)}: {str(error)[:200]}") from None
    flat = [value for item in items for value in (item if isinstance(item, list) else [item])]
    if tensor.datatype == "BYTES":
        return open_inference.pack_strings(value.encode() for value in flat)
    with np.errstate(over="ignore"):
        numbers: NDArray[Any] = np.array(flat, "<f4" if tensor.datatype == "FP32" else "<f8")
    return numbers.tobytes()
