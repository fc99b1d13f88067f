"""The server side of the gRPC protocol."""

from collections.abc import Awaitable, Callable
from importlib import metadata
from typing import Any

from tritonclient.grpc import service_pb2

from shared_core.api.decision import Decisions
from shared_core.api.errors import UnknownModel, show
from shared_core.pipeline.pipeline import Pipeline
from shared_core.pipeline.request import Request
from shared_core.protocol import messages, tensors
from shared_core.serving.service import Service

Submit = Callable[[Request], Awaitable[Decisions]]


class InferenceHandler:
    """Answers each of `open_inference.METHODS` for one service."""

    def __init__(self, service: Service, submit: Submit) -> None:
        self._service = service
        self._submit = submit

    async def answer(self, method: str, payload: bytes, api_key: str | None) -> bytes:
        """Return the serialized response to a serialized request, or raise a `LayaError`."""
        if method == "ModelInfer":
            self._service.authorize(api_key)
            return await self._infer(payload)
        response = self._describe(method, messages.parse(method, payload))
        return response.SerializeToString()  # type: ignore[no-any-return]

    async def _infer(self, payload: bytes) -> bytes:
        request = messages.InferRequest(payload, self._service)
        model, version, _, output_names, options = request.envelope
        if version:
            self._pipeline(model, version)
        admitted = tensors.admit(self._service, model, request.take_inputs(), options)
        admitted.size = len(payload)
        decisions = await self._submit(admitted)
        version = admitted.parts[0].pipeline.manifest.version if len(admitted.parts) == 1 else ""
        return request.response(version, [tensors.output(name, decisions) for name in output_names])

    def _describe(self, method: str, request: Any) -> Any:
        response_type = getattr(service_pb2, f"{method}Response")
        match method:
            case "ServerLive":
                return response_type(live=True)
            case "ServerReady":  # a server listens only after its bundles are loaded and warmed up
                return response_type(ready=True)
            case "ServerMetadata":
                return response_type(name="laya-plugins", version=metadata.version("laya-plugins"))
            case "ModelReady":
                try:
                    return response_type(ready=bool(self._pipeline(request.name, request.version)))
                except UnknownModel:
                    return response_type(ready=False)
        pipeline = self._pipeline(request.name, request.version)
        return response_type(
            name=pipeline.manifest.name,
            versions=[pipeline.manifest.version],
            platform="laya-plugins",
            inputs=map(_tensor_metadata, tensors.inputs_of(pipeline)),
            outputs=map(_tensor_metadata, tensors.outputs_of(pipeline)),
        )

    def _pipeline(self, name: str, version: str) -> Pipeline:
        pipeline = self._service.pipeline(name)
        if version not in ("", "1", pipeline.manifest.version):  # "1" is many clients' default
            raise UnknownModel(f"{show(name)} has no version {show(version)}; leave it empty")
        return pipeline


def _tensor_metadata(spec: tensors.TensorSpec) -> dict[str, Any]:
    return {"name": spec.name, "datatype": spec.datatype, "shape": [-1, spec.width]}
