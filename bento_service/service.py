"""The ready service: HTTP and gRPC, over one runtime and one batcher in each worker."""

import gc
import os
from collections.abc import Sequence
from typing import ClassVar

import bentoml
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from bento_service import workers
from bento_service.grpc_server import GrpcServer
from shared_core.api.errors import BundleError
from shared_core.api.settings import ENV_PREFIX, Settings
from shared_core.bundle.folder import BundlePath
from shared_core.protocol import http
from shared_core.protocol.endpoint import Endpoint
from shared_core.serving.service import Service


async def _reply(request: Request) -> Response:
    endpoint: Endpoint = bentoml.get_current_service()._endpoint
    parts = request.method, request.scope["path"], request.headers, request.stream()
    return Response(*await endpoint.http(*parts))


_ROUTES = [Route(path, _reply, methods=[method]) for path, (method, _) in http.ROUTES.items()]


@bentoml.service(workers=Settings.resolve().replicas, logging={"access": {"enabled": False}})
@bentoml.asgi_app(Starlette(routes=_ROUTES))
class LayaService:
    """Serves the bundles in `LAYA_PLUGINS_BUNDLE`, with commas between them."""

    bundles: ClassVar[Sequence[BundlePath]] = ()
    """A subclass of `LayaService.inner` may name its own."""

    def __init__(self) -> None:
        named = os.environ.get(f"{ENV_PREFIX}BUNDLE", "")
        if not (self.bundles or named):
            raise BundleError(f"no bundle to serve; set {ENV_PREFIX}BUNDLE to its folder")
        self._endpoint = Endpoint(
            Service.load(self.bundles or named.split(","), Settings.resolve())
        )

    @bentoml.on_startup
    async def start_grpc(self) -> None:
        workers.join(self._endpoint.service)
        self._grpc = GrpcServer(self._endpoint)
        await self._grpc.start()
        gc.freeze()  # or each full collection walks all that has been imported, and stalls a batch

    @bentoml.on_shutdown
    async def stop_grpc(self) -> None:
        await self._grpc.stop()
        self._endpoint.service.close()
