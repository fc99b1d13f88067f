"""The input and output tensors of a served bundle, which are the same on every platform."""

import contextlib
import json
from typing import Any, NamedTuple

import msgspec
from numpy.typing import NDArray

from shared_core.api.decision import Decisions
from shared_core.api.errors import InvalidInput, at_row, show, suggest
from shared_core.api.options import RequestOptions
from shared_core.pipeline.pipeline import Pipeline
from shared_core.pipeline.request import Request
from shared_core.protocol import reports
from shared_core.protocol.open_inference import OUTPUTS
from shared_core.serving.service import Service
from shared_core.stages.parse import documents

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
    named = [f for f in parser.fields.values() if f.name not in ("records", "features")]
    specs = [TensorSpec("records", "BYTES", 1)]
    specs += [TensorSpec(f.name, "FP32", f.width) for f in named if f.type == "vector"]
    specs += [TensorSpec(f.name, "BYTES", 1) for f in named if f.type == "text" and f.in_model]
    return [*specs, TensorSpec("features", "FP64", parser.width)] if parser.takes_arrays else specs


def outputs_of(pipeline: Pipeline) -> list[TensorSpec]:
    """List the output tensors that a bundle can return."""
    widths = {"probabilities": pipeline.width}
    return [TensorSpec(name, datatype, widths.get(name, 1)) for name, datatype in OUTPUTS.items()]


def admit(
    service: Service, model: str | None, inputs: dict[str, Any], options: RequestOptions
) -> Request:
    """Check a request's input tensors, and build the `Request` to decide.

    `inputs` holds a list of bytes for each tensor of strings, and an array for each other tensor.
    This function leaves only the vector features in it.
    """
    if options.report == "status":
        return reports.status_request(service.runtime(model))
    if not inputs or ("features" in inputs and len(inputs) > 1):
        raise InvalidInput(
            "send `records`, inputs named for text or vector features, or both; or `features` alone"
        )
    if isinstance(inputs.get("features"), list):
        raise InvalidInput("input 'features' is BYTES; send numbers, or name the input `records`")
    records = inputs.pop("features" if "features" in inputs else "records", None)
    if texts := {name: inputs.pop(name) for name in [*inputs] if isinstance(inputs[name], list)}:
        records = _with_texts(service, service.pipeline(model), records, texts)
    request = service.admit(model, records, inputs, options)
    if options.report:
        reports.ask_for_answers(request)
    return request


def _with_texts(
    service: Service, pipeline: Pipeline, records: list[bytes] | None, texts: dict[str, list[bytes]]
) -> list[Any]:
    """Add tensors of text features to the records, or make records of them."""
    specs = {spec.name: spec.datatype for spec in inputs_of(pipeline)}
    rows = len(next(iter(texts.values())) if records is None else records)
    for name, column in texts.items():
        if name not in specs:
            raise InvalidInput(f"unknown input {show(name)}; {suggest(name, specs)}")
        if (specs[name], len(column)) != ("BYTES", rows):
            raise InvalidInput(
                f"input {name!r} has {len(column)} strings; expected {rows} of {specs[name]}"
            )
    service.check_rows(rows)
    merged: list[Any] = []
    for row in range(rows):
        try:
            values = {name: column[row].decode() for name, column in texts.items()}
        except UnicodeDecodeError as error:
            raise at_row(InvalidInput(f"a text is not UTF-8: {error.reason}"), row) from None
        record: Any = records[row] if records else {}
        with contextlib.suppress(InvalidInput):  # the parser will refuse that record alone
            record = documents.load(record, service.settings.max_json_depth) if records else record
        merged.append(record | values if isinstance(record, dict) else records and records[row])
    return merged


def output(name: str, decisions: Decisions) -> list[bytes] | NDArray[Any]:
    """Return one output tensor's data: a list with a string for each row, or a 2-D FP32 array."""
    if name == "details":
        return list(map(to_json, decisions))
    if name == "action":
        return [(action or "").encode() for action in decisions.actions]
    return decisions._confidences()[:, None] if name == "confidence" else decisions.probabilities


def version_of(request: Request) -> str:
    """Return the version that answers a request, or "" if it is split among several."""
    return request.parts[0].pipeline.manifest.version if len(request.parts) == 1 else ""
