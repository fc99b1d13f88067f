"""The ready-made service. Each worker serves HTTP and gRPC through one batcher."""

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


async def _reply(request: Request) -> Response:
    endpoint: Endpoint = bentoml.get_current_service()._endpoint
    parts = request.method, request.scope["path"], request.headers, request.stream()
    return Response(*await endpoint.http(*parts))


_ROUTES = [Route(path, _reply, methods=[route.method]) for path, route in http.ROUTES.items()]


@bentoml.service(workers=Settings.resolve().replicas, logging={"access": {"enabled": False}})
@bentoml.asgi_app(Starlette(routes=_ROUTES))
class LayaService:
    """Serves the bundles whose folders are listed, comma-separated, in `LAYA_PLUGINS_BUNDLE`.

    Settings come from the environment. A worker raises `BundleError` at startup if no bundle is
    named or one cannot be loaded.
    """

    bundles: ClassVar[Sequence[BundlePath]] = ()
    """A subclass of `LayaService.inner` may list bundles here, in place of the variable."""

    def __init_subclass__(cls) -> None:
        """Give an exported service the HTTP routes, which BentoML lets no class inherit."""
        bentoml.asgi_app(Starlette(routes=_ROUTES))(cls)

    def __init__(self) -> None:
        env_bundles = os.environ.get(f"{ENV_PREFIX}BUNDLE", "")
        if not (self.bundles or env_bundles):
            raise BundleError(f"no bundle to serve; set {ENV_PREFIX}BUNDLE to its folder")
        self._endpoint = Endpoint(
            workers.load(self.bundles or env_bundles.split(","), Settings.resolve())
        )

    @bentoml.on_startup
    async def start_grpc(self) -> None:
        workers.attach(self._endpoint.service)
        self._grpc = GrpcServer(self._endpoint)
        await self._grpc.start()
        # Otherwise each full garbage collection scans every imported object and stalls a batch.
        gc.freeze()

    @bentoml.on_shutdown
    async def stop_grpc(self) -> None:
        self._endpoint.service.is_draining = True
        await self._grpc.stop()
        self._endpoint.service.close()
