"""Reads `ModelInfer` requests and writes their responses.

One caller's messages usually differ only in their id and tensor data. Parsing or building the other
fields takes longer than a decision does, so those results are cached.
"""

from functools import lru_cache
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from tritonclient.grpc import service_pb2

from shared_core.api.errors import InvalidInput
from shared_core.api.options import RequestOptions
from shared_core.protocol import open_inference
from shared_core.protocol.open_inference import OUTPUTS, TensorHeader
from shared_core.protocol.wire_fields import check_field_count
from shared_core.serving.limits import SMALL_REQUEST_BYTES, RequestLimits

MAX_CACHED_ENVELOPE_BYTES = 1024
MAX_CACHED_OUTPUT_BYTES = 64


def parse(method: str, payload: bytes) -> Any:
    """Parse the request message of a gRPC method, or raise `InvalidInput`."""
    try:
        return getattr(service_pb2, f"{method}Request").FromString(payload)
    except DecodeError:
        raise InvalidInput(f"the message is not a {method}Request") from None


class Envelope(NamedTuple):
    """The fields of a request other than its id and tensor data."""

    model: str
    version: str
    inputs: tuple[TensorHeader, ...]
    outputs: tuple[str, ...]
    options: RequestOptions


def _parse_envelope(serialized: bytes) -> Envelope:
    message = parse("ModelInfer", serialized)
    inputs = tuple(map(TensorHeader.of, message.inputs))
    if len({tensor.name for tensor in inputs}) < len(inputs):
        raise InvalidInput("two inputs have the same name; send each input once")
    outputs = open_inference.output_names(output.name for output in message.outputs)

    def value_of(name: str) -> object:
        parameter = message.parameters[name]
        return getattr(parameter, parameter.WhichOneof("parameter_choice") or "", None)

    options = RequestOptions.read(value_of)
    return Envelope(message.model_name, message.model_version, inputs, outputs, options)


_cached_envelope = lru_cache(1024)(_parse_envelope)


@lru_cache(1024)
def _response_header(
    model: str, version: str, names: tuple[str, ...], *shapes: tuple[int, ...]
) -> bytes:
    message = service_pb2.ModelInferResponse(model_name=model, model_version=version)
    for name, shape in zip(names, shapes, strict=True):
        message.outputs.add(name=name, datatype=OUTPUTS[name], shape=shape)
    return message.SerializeToString()  # type: ignore[no-any-return]


def _response_data(request_id: str, *raw_outputs: bytes) -> bytes:
    message = service_pb2.ModelInferResponse(id=request_id, raw_output_contents=raw_outputs)
    return message.SerializeToString()  # type: ignore[no-any-return]


_cached_response_data = lru_cache(1024)(_response_data)


class InferRequest:
    """A parsed `ModelInferRequest`. Raises `InvalidInput` if it is malformed or too large."""

    def __init__(self, payload: bytes, limits: RequestLimits) -> None:
        limits.check_size(len(payload))
        if len(payload) > SMALL_REQUEST_BYTES:
            check_field_count(payload, limits)
        message, self._limits = parse("ModelInfer", payload), limits
        self.id: str = message.id
        self._data: list[bytes] = message.raw_input_contents[:]
        if not self._data:
            for tensor in message.inputs:
                self._data.append(open_inference.raw_contents(tensor))
                tensor.ClearField("contents")
        message.ClearField("id")
        message.ClearField("raw_input_contents")
        self._stripped = stripped = message.SerializeToString()
        self.envelope = (
            _cached_envelope(stripped)
            if len(stripped) <= MAX_CACHED_ENVELOPE_BYTES
            else _parse_envelope(stripped)
        )

    def inputs(self) -> dict[str, Any]:
        """Decode the inputs by name: a list of bytes for strings, and an array for numbers."""
        if len(self._data) != len(self.envelope.inputs):
            raise InvalidInput("raw_input_contents must have one entry for each input")
        inputs: dict[str, Any] = {}
        for tensor, raw in zip(self.envelope.inputs, self._data, strict=True):
            self._limits.check_rows(tensor.shape[0] if tensor.shape else 0)
            inputs[tensor.name] = tensor.decode(raw)
        return inputs

    def take_inputs(self) -> dict[str, Any]:
        """Return `inputs()`, and free their raw data, which would be held while the call waits."""
        inputs, self._data = self.inputs(), []
        return inputs

    def with_records(self, records: list[bytes]) -> bytes:
        """Serialize this request with its records replaced by the same number of new ones."""
        message = parse("ModelInfer", self._stripped)
        message.id = self.id
        for tensor, raw in zip(self.envelope.inputs, self._data, strict=True):
            replaced = open_inference.pack_strings(records) if tensor.name == "records" else raw
            message.raw_input_contents.append(replaced)
        return message.SerializeToString()  # type: ignore[no-any-return]

    def response(self, version: str, outputs: list[list[bytes] | NDArray[Any]]) -> bytes:
        """Serialize the response. `outputs` is in the order of `envelope.outputs`."""
        shapes, raw_outputs = zip(*map(open_inference.encode_output, outputs), strict=True)
        header = _response_header(
            self.envelope.model[:256], version, self.envelope.outputs, *shapes
        )
        is_cacheable = (
            not self.id and len(raw_outputs) == 1 and len(raw_outputs[0]) <= MAX_CACHED_OUTPUT_BYTES
        )
        # Concatenated protobuf messages parse as one message with the fields of both.
        return header + (_cached_response_data if is_cacheable else _response_data)(
            self.id, *raw_outputs
        )
