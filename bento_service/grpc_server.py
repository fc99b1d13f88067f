"""The gRPC server inside each worker. `bentoml serve-grpc` cannot serve this kind of service."""

from functools import partial
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from shared_core.api.errors import BundleError
from shared_core.protocol import handlers, open_inference
from shared_core.protocol.endpoint import Endpoint
from shared_core.serving.limits import transport_limit

DRAIN_SECONDS = 10


class GrpcServer:
    """One worker's gRPC server. Workers share a port, and the kernel balances connections."""

    def __init__(self, endpoint: Endpoint) -> None:
        settings = endpoint.service.settings
        limit = transport_limit(settings)
        options = [("grpc.so_reuseport", 1), ("grpc.max_receive_message_length", limit)]
        self._server = grpc.aio.server(options=options)
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        handlers.register(
            self._server, partial(handlers.unary, endpoint.grpc, endpoint.service.reads_headers)
        )
        services = open_inference.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME
        reflection.enable_server_reflection(services, self._server)

        host = f"[{settings.grpc_host}]" if ":" in settings.grpc_host else settings.grpc_host
        address = f"{host}:{settings.grpc_port}"
        try:
            if settings.grpc_tls_cert and settings.grpc_tls_key:
                key_and_certificate = (
                    Path(settings.grpc_tls_key).read_bytes(),
                    Path(settings.grpc_tls_cert).read_bytes(),
                )
                self._server.add_secure_port(
                    address, grpc.ssl_server_credentials([key_and_certificate])
                )
            else:
                self._server.add_insecure_port(address)
        except (OSError, RuntimeError) as error:
            raise BundleError(
                f"gRPC cannot listen on {address}; check the grpc_ settings: {error}"
            ) from None

    async def start(self) -> None:
        await self._health.set(open_inference.SERVICE, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()

    async def stop(self) -> None:
        await self._health.enter_graceful_shutdown()
        await self._server.stop(DRAIN_SECONDS)
