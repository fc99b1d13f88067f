"""The input and output tensors of a served bundle, which are the same on every platform."""

import json
from typing import Any, NamedTuple

import msgspec
from numpy.typing import NDArray

from shared_core.api.decision import Decisions
from shared_core.api.errors import InvalidInput
from shared_core.api.options import RequestOptions
from shared_core.pipeline.pipeline import Pipeline
from shared_core.pipeline.request import Request
from shared_core.protocol.open_inference import OUTPUTS
from shared_core.serving.service import Service

_encode = msgspec.json.Encoder().encode


def to_json(answer: Any) -> bytes:
    """Encode a decision, explanation or reply as UTF-8 JSON."""
    try:
        return _encode(answer)
    except UnicodeError:  # an explanation quotes a text with half of a surrogate pair
        return json.dumps(msgspec.to_builtins(answer), ensure_ascii=False).encode(errors="replace")


class TensorSpec(NamedTuple):
    """Describes a tensor of shape `[N, width]`, where N is the number of records."""

    name: str
    datatype: str
    width: int


def inputs_of(pipeline: Pipeline) -> list[TensorSpec]:
    """List the input tensors that a bundle accepts."""
    parser = pipeline.parser
    vectors = [field for field in parser.fields.values() if field.type == "vector"]
    specs = [TensorSpec("records", "BYTES", 1)]
    specs += [
        TensorSpec(f.name, "FP32", f.width)
        for f in vectors
        if f.name not in ("records", "features")
    ]
    return [*specs, TensorSpec("features", "FP64", parser.width)] if parser.takes_arrays else specs


def outputs_of(pipeline: Pipeline) -> list[TensorSpec]:
    """List the output tensors that a bundle can return."""
    widths = {"probabilities": pipeline.width}
    return [TensorSpec(name, datatype, widths.get(name, 1)) for name, datatype in OUTPUTS.items()]


def admit(
    service: Service, model: str | None, inputs: dict[str, Any], options: RequestOptions
) -> Request:
    """Check a request's input tensors, and build the `Request` to decide.

    `inputs` holds a list of bytes for `records`, and an array for each other tensor. This function
    removes `records` or `features` from it.
    """
    if not inputs or ("features" in inputs and len(inputs) > 1):
        raise InvalidInput(
            "send the input `records`, with any vector features; or `features` alone"
        )
    records = inputs.pop("features" if "features" in inputs else "records", None)
    return service.admit(model, records, inputs, options)


def output(name: str, decisions: Decisions) -> list[bytes] | NDArray[Any]:
    """Return one output tensor's data: a list with a string for each row, or a 2-D FP32 array."""
    if name == "details":
        return list(map(to_json, decisions))
    if name == "action":
        return [(action or "").encode() for action in decisions.actions]
    return decisions._confidences()[:, None] if name == "confidence" else decisions.probabilities
