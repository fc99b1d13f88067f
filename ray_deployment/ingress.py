"""The gRPC protocol, as methods of a Serve deployment.

Serve's proxies import this module too. The runtime, which loads Numba, is therefore imported only
in replicas that decide records.
"""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import grpc
from grpc_health.v1 import health_pb2
from ray import serve
from ray.serve.handle import DeploymentHandle
from tritonclient.grpc.service_pb2 import ServerReadyResponse

from ray_deployment.metrics import RaySink
from shared_core.api.errors import LayaError, Unavailable
from shared_core.api.settings import Settings
from shared_core.protocol import handlers, prepare_hook
from shared_core.serving.limits import RequestLimits

if TYPE_CHECKING:
    from shared_core.protocol.endpoint import Endpoint
    from shared_core.runtime.runtime import Runtime
    from shared_core.serving.service import Service

HEALTH = "grpc.health.v1.Health"


def grpc_options(port: int) -> dict[str, Any]:
    """Return the Serve `grpc_options` that serve the protocol on `port`."""
    return {"port": port, "grpc_servicer_functions": ["ray_deployment.add_grpc_service"]}


def add_grpc_service(servicer: Any, server: Any) -> None:
    """Register the Open Inference Protocol and health checks with Serve's gRPC proxy.

    List this function under `grpc_servicer_functions`, and Serve calls it. Serve then replaces each
    handler with its own routing, and answers reflection from the messages that we have imported.

    Args:
        servicer: Serve's placeholder servicer.
        server: The proxy's gRPC server.
    """
    handlers.register(server, lambda method: getattr(servicer, method))
    check: dict[str, Any] = {"Check": grpc.unary_unary_rpc_method_handler(servicer.Check)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(HEALTH, check)])


class SerializedResponse(NamedTuple):
    """An already serialized response. Serve calls `SerializeToString` on every gRPC result."""

    payload: bytes

    def SerializeToString(self) -> bytes:  # noqa: N802
        return self.payload


def _grpc_method(name: str) -> Callable[..., Awaitable[SerializedResponse]]:
    async def method(self: "GrpcIngress", request: bytes, grpc_context: Any) -> SerializedResponse:
        """Answer the Open Inference Protocol call of this name. Serve's proxy calls this.

        Args:
            request: The serialized request.
            grpc_context: The call's context. A `LayaError` is reported as its status.

        Returns:
            The serialized response, which is empty after an error.
        """
        return SerializedResponse(
            await handlers.unary(self._answer, True, name)(request, grpc_context)
        )

    method.__name__ = name
    return method


class GrpcIngress:
    """A base class that gives your own ingress the gRPC methods that `Client` calls."""

    _laya_service: "Service | None" = None

    def __init__(self, laya: "DeploymentHandle[Any] | Runtime") -> None:
        """Choose where the records are decided.

        Args:
            laya: A handle to a `LayaDeployment` to forward calls to, or a `Runtime` that decides
                them in this replica.
        """
        if isinstance(laya, DeploymentHandle):
            self._handle = laya
            self._limits = RequestLimits(Settings.resolve())
            self._decide: handlers.RpcHandler = self._forward
        else:
            from shared_core.serving.service import Service

            self._start_serving(Service([laya]))

    async def prepare(self, records: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Override this to change the records of a gRPC request before they are decided.

        Args:
            records: The request's records that are JSON objects.

        Returns:
            One record for each input record, in the same order.

        Raises:
            LayaError: An override may raise one to reject the request. Any other exception is
                logged, and the caller gets `Unavailable`.
        """
        return records

    def _start_serving(self, service: "Service") -> "Endpoint":
        from shared_core.protocol.endpoint import Endpoint

        endpoint = Endpoint(service)
        self._laya_service, self._limits, self._decide = service, service, endpoint.grpc
        replica = serve.get_replica_context()
        scaling = replica._deployment_config.autoscaling_config
        if max(replica.world_size, scaling.max_replicas if scaling else 1) > 1:
            service.expect_peers()
        service.publish(RaySink(service.settings))
        service.call_when_gpu_is_lost(lambda: None)  # Serve asks, through `check_health`
        return endpoint

    def check_health(self) -> None:
        """Serve calls this, and replaces a replica for which it keeps raising.

        Raises:
            Unavailable: The replica has had a fatal CUDA error, and `restart_on_gpu_error` is set.
        """
        if self._laya_service and self._laya_service.needs_restart:
            raise Unavailable("this replica has lost its GPU to a fatal CUDA error")

    def __del__(self) -> None:
        """Serve calls this when a replica has drained."""
        if self._laya_service:
            self._laya_service.close()

    async def Check(self, request: bytes, grpc_context: Any) -> SerializedResponse:  # noqa: N802
        """Answer gRPC's standard health check, with the server's readiness.

        Args:
            request: The serialized request. Every service has the same health.
            grpc_context: The call's context.

        Returns:
            The serialized response.
        """
        ready = ServerReadyResponse.FromString(await self._decide("ServerReady", b"", None, None))
        status = "SERVING" if ready.ready else "NOT_SERVING"
        return SerializedResponse(health_pb2.HealthCheckResponse(status=status).SerializeToString())

    async def _answer(
        self, method: str, payload: bytes, api_key: str | None, headers: handlers.Headers | None
    ) -> bytes:
        if method == "ModelInfer" and type(self).prepare is not GrpcIngress.prepare:
            payload = await prepare_hook.rewrite(payload, api_key, self._limits, self.prepare)
        return await self._decide(method, payload, api_key, headers)

    async def _forward(
        self, method: str, payload: bytes, api_key: str | None, headers: handlers.Headers | None
    ) -> bytes:
        if method == "ModelInfer":
            self._limits.authorize(api_key)
        answer: bytes | LayaError = await self._handle.relay.remote(
            method, payload, api_key, headers
        )
        if isinstance(answer, LayaError):
            raise answer
        return answer

    ServerLive = _grpc_method("ServerLive")
    ServerReady = _grpc_method("ServerReady")
    ServerMetadata = _grpc_method("ServerMetadata")
    ModelReady = _grpc_method("ModelReady")
    ModelMetadata = _grpc_method("ModelMetadata")
    ModelConfig = _grpc_method("ModelConfig")
    RepositoryIndex = _grpc_method("RepositoryIndex")
    ModelInfer = _grpc_method("ModelInfer")
