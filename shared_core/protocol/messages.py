"""Reading `ModelInfer` requests and writing their responses.

A caller's messages differ only in their ids and their tensors' data. Reading or building the rest
costs more than a decision, so it is done once for each kind of message.
"""

from functools import lru_cache
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from tritonclient.grpc import service_pb2

from shared_core.api.errors import InvalidInput, show, suggest
from shared_core.api.options import RequestOptions
from shared_core.protocol import open_inference
from shared_core.protocol.open_inference import OUTPUTS, TensorHeader
from shared_core.serving.limits import RequestLimits

LARGEST_KEPT = 1024
LARGEST_ACTION = 64


def parse(method: str, payload: bytes) -> Any:
    try:
        return getattr(service_pb2, f"{method}Request").FromString(payload)
    except DecodeError:
        raise InvalidInput(f"the message is not a {method}Request") from None


class Envelope(NamedTuple):
    """A request, less its id and its data."""

    model: str
    version: str
    inputs: tuple[TensorHeader, ...]
    outputs: tuple[str, ...]
    options: RequestOptions


def _envelope(serialized: bytes) -> Envelope:
    message = parse("ModelInfer", serialized)
    inputs = tuple(map(TensorHeader.of, message.inputs))
    if len({tensor.name for tensor in inputs}) < len(inputs):
        raise InvalidInput("an input is given twice")
    outputs = tuple(dict.fromkeys(output.name for output in message.outputs) or OUTPUTS)
    for name in outputs:
        if name not in OUTPUTS:
            raise InvalidInput(f"unknown output {show(name)}; {suggest(name, OUTPUTS)}")

    def is_set(name: str) -> bool:
        parameter = message.parameters[name]
        return bool(parameter.bool_param or parameter.string_param == "true")

    options = RequestOptions.read(is_set)
    return Envelope(message.model_name, message.model_version, inputs, outputs, options)


_known_envelope = lru_cache(1024)(_envelope)


@lru_cache(1024)
def _head(model: str, version: str, names: tuple[str, ...], *shapes: tuple[int, ...]) -> bytes:
    message = service_pb2.ModelInferResponse(model_name=model, model_version=version)
    for name, shape in zip(names, shapes, strict=True):
        message.outputs.add(name=name, datatype=OUTPUTS[name], shape=shape)
    return message.SerializeToString()  # type: ignore[no-any-return]


def _tail(id_: str, *raws: bytes) -> bytes:
    message = service_pb2.ModelInferResponse(id=id_, raw_output_contents=raws)
    return message.SerializeToString()  # type: ignore[no-any-return]


_known_tail = lru_cache(1024)(_tail)


class InferRequest:
    def __init__(self, payload: bytes) -> None:
        self._message = message = parse("ModelInfer", payload)
        self._id: str = message.id
        self._data: list[bytes] = message.raw_input_contents[:]
        if not self._data:
            for tensor in message.inputs:
                self._data.append(open_inference.raw_contents(tensor))
                tensor.ClearField("contents")
        message.ClearField("id")
        message.ClearField("raw_input_contents")
        rest = message.SerializeToString()
        self.envelope = _known_envelope(rest) if len(rest) <= LARGEST_KEPT else _envelope(rest)

    def inputs(self, guard: RequestLimits) -> dict[str, Any]:
        """A list of bytes for `records`, and an array for each other tensor."""
        if len(self._data) != len(self.envelope.inputs):
            raise InvalidInput("raw_input_contents must have one entry for each input")
        inputs: dict[str, Any] = {}
        for tensor, raw in zip(self.envelope.inputs, self._data, strict=True):
            guard.check_rows(tensor.shape[0] if tensor.shape else 0)
            inputs[tensor.name] = (tensor.strings if tensor.name == "records" else tensor.numbers)(
                raw
            )
        return inputs

    def with_records(self, records: list[bytes]) -> bytes:
        """This request, with as many other records."""
        self._message.id = self._id
        for tensor, raw in zip(self.envelope.inputs, self._data, strict=True):
            replaced = open_inference.pack_strings(records) if tensor.name == "records" else raw
            self._message.raw_input_contents.append(replaced)
        return self._message.SerializeToString()  # type: ignore[no-any-return]

    def response(self, version: str, outputs: list[list[bytes] | NDArray[Any]]) -> bytes:
        shapes, raws = [], []
        for data in outputs:
            shapes.append((len(data), 1) if isinstance(data, list) else data.shape)
            raws.append(
                open_inference.pack_strings(data) if isinstance(data, list) else data.tobytes()
            )
        head = _head(self.envelope.model[:256], version, self.envelope.outputs, *shapes)
        is_common = not self._id and len(raws) == 1 and len(raws[0]) <= LARGEST_ACTION
        return head + (_known_tail if is_common else _tail)(self._id, *raws)  # joined, they merge
