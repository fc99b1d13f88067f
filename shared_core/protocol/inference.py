"""The server side of the gRPC protocol."""

from typing import Any

from google.protobuf import json_format
from tritonclient.grpc import service_pb2

from shared_core.api.errors import Unauthorized
from shared_core.api.options import Caller
from shared_core.protocol import client_messages, messages, metadata, tensors
from shared_core.protocol.bundles import Submit
from shared_core.protocol.handlers import Headers
from shared_core.serving.service import Service


class InferenceHandler:
    """Answers the protocol's calls for a service."""

    def __init__(self, service: Service, submit: Submit) -> None:
        self._service = service
        self._submit = submit

    async def answer(
        self, method: str, payload: bytes, api_key: str | None, headers: Headers | None = None
    ) -> bytes:
        """Return the serialized response to a call. `headers` are those of its trace context.

        Raises:
            LayaError: The call is refused.
        """
        if method == "ModelInfer":
            self._service.authorize(api_key)
            return await self._infer(payload, headers)
        request = messages.parse(method, payload)
        if method in ("ModelConfig", "RepositoryIndex"):
            self._service.authorize(api_key)
        message = getattr(service_pb2, f"{method}Response")()
        response: bytes = json_format.ParseDict(
            self._describe(method, request), message
        ).SerializeToString()
        if method == "ModelMetadata" and self._is_authorized(api_key):
            schemas = metadata.schemas_of(self._service, request.name)
            pairs = [{"key": key, "value": text} for key, text in schemas.items()]
            response += client_messages.ModelProperties(properties=pairs).SerializeToString()
        return response

    async def _infer(self, payload: bytes, headers: Headers | None) -> bytes:
        request = messages.InferRequest(payload, self._service)
        model, version, _, output_names, options = request.envelope
        if version:
            metadata.pipeline_of(self._service, model, version)
        admitted = tensors.admit(self._service, model, request.take_inputs(), options)
        admitted.size = len(payload)
        if request.id or headers:
            admitted.caller = Caller.of(request.id, headers or {})
        decisions = await self._submit(admitted)
        outputs = [tensors.output(name, decisions) for name in output_names]
        return request.response(tensors.version_of(admitted), outputs)

    def _describe(self, method: str, request: Any) -> dict[str, Any]:
        service = self._service
        match method:
            case "ServerLive":
                return {"live": True}
            case "ServerReady":
                return {"ready": service.is_ready}
            case "ServerMetadata":
                return metadata.of_server()
            case "ModelReady":
                return {"ready": metadata.is_model_ready(service, request.name, request.version)}
            case "ModelConfig":
                return {"config": metadata.config_of(service, request.name, request.version)}
            case "RepositoryIndex":
                versions = {name: service.pipeline(name).manifest.version for name in service.names}
                return {
                    "models": [
                        {"name": n, "version": v, "state": "READY"} for n, v in versions.items()
                    ]
                }
        return metadata.of_model(metadata.pipeline_of(service, request.name, request.version))

    def _is_authorized(self, api_key: str | None) -> bool:
        try:
            self._service.authorize(api_key)
        except Unauthorized:
            return False
        return True
