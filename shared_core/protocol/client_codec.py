"""The client side of the gRPC protocol: encodes requests, and decodes responses and errors."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import grpc
import msgspec
import numpy as np

from shared_core.api import errors
from shared_core.api.decision import Decision, Decisions
from shared_core.api.explanation import Explanation
from shared_core.api.options import reason_count
from shared_core.protocol import client_messages, open_inference
from shared_core.stages.parse import forms, scalars

_TRITON_UNLOADED = re.compile("has no available versions|is not at ready state")
"""Triton says this of a model that it knows but has unloaded, as it does while it stops."""


def _to_json_value(value: Any) -> Any:
    """Convert a NumPy or pandas value, or a mapping that is no dict, to a JSON type."""
    if scalars.is_missing(value):
        return None
    # Send a time as text. A number would be read in whatever unit the bundle declares.
    if isinstance(value, np.datetime64):
        value = scalars.to_time(value)
    for method in ("tolist", "isoformat"):
        if hasattr(value, method):
            return getattr(value, method)()
    return dict(value) if isinstance(value, Mapping) else msgspec.to_builtins(value)


_encode = msgspec.json.Encoder(enc_hook=_to_json_value).encode
_decode = msgspec.json.Decoder(Decision).decode


def to_json(record: Any, row: int) -> bytes:
    """Encode a record as JSON, or raise an `InvalidInput` that names `row`."""
    try:
        text = _encode(record)
        # msgspec writes infinity as null, which the server would take for missing, not invalid.
        return json.dumps(record, default=_to_json_value).encode() if b"null" in text else text
    except (TypeError, ValueError, RecursionError) as error:
        raise errors.at_row(errors.InvalidInput(f"cannot be sent as JSON: {error}"), row) from None


def encode_request(
    model: str,
    rows: forms.RecordsOrArray,
    outputs: Sequence[str],
    flag: str | None = None,
    reasons: int = 0,
    request_id: str = "",
) -> bytes:
    """Return a serialized `ModelInferRequest`.

    Args:
        model: The bundle's name, or "" if the server has only one bundle.
        rows: Records, sent as the `records` input, or a 2-D array, sent as `features`.
        outputs: The names of the output tensors to return.
        flag: A request parameter to set to true: "partial" or "explain".
        reasons: How many reasons to ask for.
        request_id: The request's `id`.
    """
    message = client_messages.InferRequest(model_name=model, id=request_id)
    if isinstance(rows, np.ndarray):
        message.inputs.add(name="features", datatype="FP64", shape=rows.shape)
        message.raw_input_contents.append(rows.astype("<f8", copy=False).tobytes())
    else:
        message.inputs.add(name="records", datatype="BYTES", shape=(len(rows), 1))
        message.raw_input_contents.append(
            open_inference.pack_strings(map(to_json, rows, range(len(rows))))
        )
    for name in outputs:
        message.outputs.add(name=name)
    if flag:
        message.parameters.add(key=flag, value={"bool_param": True})
    if reasons:
        message.parameters.add(key="reasons", value={"int64_param": reason_count(reasons)})
    return message.SerializeToString()  # type: ignore[no-any-return]


def encode_status_request(model: str) -> bytes:
    """Return a `ModelInferRequest` for a bundle's description. Triton needs it to have an input."""
    message = client_messages.InferRequest.FromString(encode_request(model, [{}], ["details"]))
    message.parameters.add(key="report", value={"string_param": "status"})
    return message.SerializeToString()  # type: ignore[no-any-return]


def parse_status(payload: bytes) -> dict[str, Any]:
    """Decode the response to `encode_status_request`."""
    return msgspec.json.decode(_details(payload))["status"]  # type: ignore[no-any-return]


def parse_model_names(payload: bytes) -> list[str]:
    """Return the models that are ready, from the response to `RepositoryIndex`."""
    models = client_messages.RepositoryIndex.FromString(payload).models
    return list(dict.fromkeys(model.name for model in models if model.state == "READY"))


def parse_decision(payload: bytes) -> Decision:
    """Decode the response to a request for one record whose only output is `details`."""
    return _decode(_details(payload))


def parse_explanation(payload: bytes) -> Explanation:
    """Decode the response to an `explain` request for one record."""
    return msgspec.json.decode(_details(payload), type=Explanation)


def _details(payload: bytes) -> bytes:
    return client_messages.InferResponse.FromString(payload).raw_output_contents[0][4:]  # type: ignore[no-any-return]


def parse_decisions(payload: bytes) -> Decisions:
    """Decode a response that has the outputs `details` and `probabilities`."""
    response = client_messages.InferResponse.FromString(payload)
    pairs = zip(response.outputs, response.raw_output_contents, strict=True)
    outputs = {tensor.name: (open_inference.TensorHeader.of(tensor), raw) for tensor, raw in pairs}
    details = open_inference.TensorHeader.strings(*outputs["details"])
    probabilities = open_inference.TensorHeader.numbers(*outputs["probabilities"]).copy()
    return Decisions(list(map(_decode, details)), probabilities)


def error_from_rpc(rpc_error: Any, address: str) -> errors.LayaError:
    """Convert a failed gRPC call to a `LayaError`, whether we or the platform rejected it."""
    code, text = rpc_error.code(), rpc_error.details() or ""
    if laya_error := errors.from_text(text):
        return laya_error
    match code:
        case grpc.StatusCode.DEADLINE_EXCEEDED:
            return errors.DeadlineExceeded(f"{address} did not answer within the timeout")
        case grpc.StatusCode.RESOURCE_EXHAUSTED if "larger than max" in text:
            return errors.too_large(f"{text}; split the request")
        case grpc.StatusCode.RESOURCE_EXHAUSTED:  # Ray's own back pressure
            return errors.Overloaded(text)
        case grpc.StatusCode.UNAVAILABLE if "maximum queue size" in text:  # from Triton
            return errors.Overloaded(text)
        case grpc.StatusCode.UNAVAILABLE if "protocol is restricted" in text:  # from Triton
            return errors.Unauthorized("the API key is absent or wrong")
        case grpc.StatusCode.INVALID_ARGUMENT:
            return errors.InvalidInput(text)
        case grpc.StatusCode.NOT_FOUND if "ListApplications" in text:  # from Ray
            return errors.NoApplication(
                f"{address}: Ray is starting or stopping, or the client's metadata must name one "
                f"of its applications: {text}"
            )
        case grpc.StatusCode.NOT_FOUND if _TRITON_UNLOADED.search(text):
            return errors.Unavailable(f"{address}: {text}")
        case grpc.StatusCode.NOT_FOUND:
            return errors.UnknownModel(text)
        case grpc.StatusCode.UNAUTHENTICATED | grpc.StatusCode.PERMISSION_DENIED:
            return errors.Unauthorized(text)
    return errors.Unavailable(f"{address}: {code.name}: {text}")
