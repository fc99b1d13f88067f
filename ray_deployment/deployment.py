"""The deployment that holds the bundles. It is also the ready ingress, so there is no extra hop."""

from collections.abc import Mapping
from typing import Any, Literal

from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from ray_deployment.ingress import GrpcIngress
from shared_core.bundle.folder import BundlePath
from shared_core.decision import Decision, Decisions
from shared_core.errors import BundleError, LayaError
from shared_core.parse import forms
from shared_core.serving.service import Service
from shared_core.settings import Settings
from shared_core.wire import http
from shared_core.wire.endpoint import Endpoint

MAX_ONGOING_REQUESTS = 1024  # Serve's default of 5 would also be the largest batch


def refuse_tls(settings: Settings) -> Settings:
    if settings.grpc_tls_cert:
        raise BundleError(
            "Ray Serve cannot terminate TLS for gRPC; unset grpc_tls_cert and use a proxy"
        )
    return settings


class Laya(GrpcIngress):
    """Decides records with one or more bundles. Calls of every kind share one batcher."""

    def __init__(self, *bundles: BundlePath, **settings: Any) -> None:
        self._endpoint = Endpoint(Service.load(bundles, refuse_tls(Settings.resolve(**settings))))
        self._serve(self._endpoint)

    async def decide(
        self, record: Mapping[str, Any] | Any, *, model: str | None = None
    ) -> Decision:
        """As `Runtime.decide`. `model` picks among several bundles."""
        return (await self._endpoint.decide_many(forms.single(record), model, "raise"))[0]

    async def decide_many(
        self, records: Any, errors: Literal["raise", "keep"] = "raise", *, model: str | None = None
    ) -> Decisions:
        """As `Runtime.decide_many`. `model` picks among several bundles."""
        return await self._endpoint.decide_many(records, model, errors)

    async def relay(self, method: str, payload: bytes, api_key: str | None) -> bytes | LayaError:
        """Private: a gRPC call that a `GrpcIngress` in front has passed on."""
        try:
            return await self._endpoint.grpc(method, payload, api_key)
        except LayaError as error:
            return error

    async def __call__(self, request: Request) -> Response:
        if not request.url.path.endswith(http.PATH):
            return JSONResponse({"error": f"no such path; POST to {http.PATH}"}, 404)
        if request.method != "POST":
            return JSONResponse({"error": f"POST to {http.PATH}"}, 405, {"Allow": "POST"})
        status, body = await self._endpoint.http(
            request.stream(), request.headers.get("authorization")
        )
        return Response(body, status, media_type="application/json")


LayaDeployment = serve.deployment(
    Laya,
    name="LayaDeployment",
    max_ongoing_requests=MAX_ONGOING_REQUESTS,
    logging_config={"enable_access_log": False},  # a line costs more than a decision
)
