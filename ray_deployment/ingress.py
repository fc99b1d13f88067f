"""The gRPC protocol, as methods of a Serve deployment.

Serve's proxies import this too, so the runtime, with Numba, is imported only where it decides.
"""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from ray import serve
from ray.serve.handle import DeploymentHandle

from ray_deployment.metrics import RaySink
from shared_core.api.errors import LayaError
from shared_core.api.settings import Settings
from shared_core.protocol import handlers, prepare_hook
from shared_core.serving.limits import RequestLimits

if TYPE_CHECKING:
    from shared_core.protocol.endpoint import Endpoint
    from shared_core.runtime.runtime import Runtime
    from shared_core.serving.service import Service


def grpc_options(port: int) -> dict[str, Any]:
    return {"port": port, "grpc_servicer_functions": ["ray_deployment.add_grpc_service"]}


def add_grpc_service(servicer: Any, server: Any) -> None:
    """For Serve's `grpc_servicer_functions`. Serve replaces each handler with its own routing."""
    handlers.register(server, lambda method: getattr(servicer, method))


class Serialized(NamedTuple):
    """A response that is bytes already. Serve asks whatever a gRPC method returns for them."""

    payload: bytes

    def SerializeToString(self) -> bytes:  # noqa: N802
        return self.payload


def _method(name: str) -> Callable[..., Awaitable[Serialized]]:
    async def method(self: "GrpcIngress", request: bytes, grpc_context: Any) -> Serialized:
        return Serialized(await handlers.unary(self._answer, True, name)(request, grpc_context))

    method.__name__ = name
    return method


class GrpcIngress:
    """A base class that gives your own ingress the gRPC methods that `Client` calls."""

    _laya_service: "Service | None" = None

    def __init__(self, laya: "DeploymentHandle[Any] | Runtime") -> None:
        """`laya` is a handle to a `LayaDeployment`, or a `Runtime` to decide in this replica."""
        if isinstance(laya, DeploymentHandle):
            self._handle = laya
            self._guard = RequestLimits(Settings.resolve())
            self._decide: handlers.Answer = self._forward
        else:
            from shared_core.serving.service import Service

            self._serve(Service([laya]))

    async def prepare(self, records: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Override this to change a request's records before they are decided: one for each."""
        return records

    def _serve(self, service: "Service") -> "Endpoint":
        from shared_core.protocol.endpoint import Endpoint

        endpoint = Endpoint(service)
        self._laya_service, self._guard, self._decide = service, service, endpoint.grpc
        replica = serve.get_replica_context()
        scaling = replica._deployment_config.autoscaling_config
        if max(replica.world_size, scaling.max_replicas if scaling else 1) > 1:
            service.expect_peers()
        service.publish(RaySink(service.settings))
        return endpoint

    def __del__(self) -> None:
        """Serve calls this when a replica has drained."""
        if self._laya_service:
            self._laya_service.close()

    async def _answer(self, method: str, payload: bytes, api_key: str | None) -> bytes:
        if method == "ModelInfer" and type(self).prepare is not GrpcIngress.prepare:
            payload = await prepare_hook.rewrite(payload, api_key, self._guard, self.prepare)
        return await self._decide(method, payload, api_key)

    async def _forward(self, method: str, payload: bytes, api_key: str | None) -> bytes:
        if method == "ModelInfer":
            self._guard.authorize(api_key)
        answer: bytes | LayaError = await self._handle.relay.remote(method, payload, api_key)
        if isinstance(answer, LayaError):
            raise answer
        return answer

    ServerLive = _method("ServerLive")
    ServerReady = _method("ServerReady")
    ServerMetadata = _method("ServerMetadata")
    ModelReady = _method("ModelReady")
    ModelMetadata = _method("ModelMetadata")
    ModelInfer = _method("ModelInfer")
