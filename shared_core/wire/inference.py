"""The server's side of the gRPC protocol: bytes in, and bytes out, or a `LayaError`."""

from collections.abc import Awaitable, Callable
from importlib import metadata
from typing import Any

from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from shared_core.decision import Decisions
from shared_core.errors import InvalidInput, UnknownModel, show
from shared_core.pipeline import Pipeline
from shared_core.serving.jobs import Job
from shared_core.serving.service import Service
from shared_core.wire import protocol, tensors

Submit = Callable[[Job], Awaitable[Decisions]]


def parse(method: str, payload: bytes) -> Any:
    try:
        return getattr(service_pb2, f"{method}Request").FromString(payload)
    except DecodeError:
        raise InvalidInput(f"the message is not a {method}Request") from None


def read_inputs(request: Any, check_rows: Callable[[int], None]) -> dict[str, Any]:
    raws = request.raw_input_contents or [None] * len(request.inputs)
    if len(raws) != len(request.inputs):
        raise InvalidInput("raw_input_contents must have one entry for each input")
    inputs: dict[str, Any] = {}
    for tensor, raw in zip(request.inputs, raws, strict=True):
        if tensor.name in inputs:
            raise InvalidInput(f"input {show(tensor.name)} is given twice")
        check_rows(tensor.shape[0] if tensor.shape else 0)
        read = protocol.read_strings if tensor.name == "records" else protocol.read_numbers
        inputs[tensor.name] = read(tensor, raw)
    return inputs


def is_partial(request: Any) -> bool:
    if "partial" not in request.parameters:
        return False
    parameter = request.parameters["partial"]
    return bool(parameter.bool_param or parameter.string_param == "true")


class Inference:
    """Answers each of `protocol.METHODS` for one service."""

    def __init__(self, service: Service, submit: Submit) -> None:
        self._service = service
        self._submit = submit

    async def answer(self, method: str, payload: bytes, api_key: str | None) -> bytes:
        if method == "ModelInfer":
            self._service.authorize(api_key)
            self._service.check_size(len(payload))
            response = await self._infer(parse(method, payload))
        else:
            response = self._describe(method, parse(method, payload))
        return response.SerializeToString()  # type: ignore[no-any-return]

    async def _infer(self, request: Any) -> Any:
        if request.model_version:
            self._pipeline(request.model_name, request.model_version)
        wanted = dict.fromkeys(output.name for output in request.outputs) or protocol.OUTPUTS
        tensors.check_outputs(wanted)
        inputs = read_inputs(request, self._service.check_rows)
        job = tensors.admit(self._service, request.model_name, inputs, is_partial(request))
        decisions = await self._submit(job)

        response = service_pb2.ModelInferResponse(model_name=request.model_name, id=request.id)
        if len(job.parts) == 1:
            response.model_version = job.parts[0].pipeline.manifest.version
        for name in wanted:
            data = tensors.output(name, decisions)
            shape = (len(data), 1) if isinstance(data, list) else data.shape
            response.outputs.add(name=name, datatype=protocol.OUTPUTS[name], shape=shape)
            raw = protocol.pack_strings(data) if isinstance(data, list) else data.tobytes()
            response.raw_output_contents.append(raw)
        return response

    def _describe(self, method: str, request: Any) -> Any:
        respond = getattr(service_pb2, f"{method}Response")
        match method:
            case "ServerLive":
                return respond(live=True)
            case "ServerReady":  # nothing listens until its bundles are loaded and warm
                return respond(ready=True)
            case "ServerMetadata":
                return respond(name="laya-plugins", version=metadata.version("laya-plugins"))
            case "ModelReady":
                try:
                    return respond(ready=bool(self._pipeline(request.name, request.version)))
                except UnknownModel:
                    return respond(ready=False)
        pipeline = self._pipeline(request.name, request.version)
        return respond(
            name=pipeline.manifest.name,
            versions=[pipeline.manifest.version],
            platform="laya-plugins",
            inputs=map(_metadata, tensors.inputs_of(pipeline)),
            outputs=map(_metadata, tensors.outputs_of(pipeline)),
        )

    def _pipeline(self, name: str, version: str) -> Pipeline:
        pipeline = self._service.pipeline(name)
        if version not in ("", "1", pipeline.manifest.version):  # "1" is many clients' default
            raise UnknownModel(f"{show(name)} has no version {show(version)}; leave it empty")
        return pipeline


def _metadata(spec: tensors.Spec) -> dict[str, Any]:
    return {"name": spec.name, "datatype": spec.datatype, "shape": [-1, spec.width]}
