"""The deployment that holds the bundles. It is also the ready ingress, so there is no extra hop."""

import asyncio
import logging
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from ray import serve
from starlette.requests import Request
from starlette.responses import Response

from ray_deployment.bundle_transfer import BundleArchive, UnpackedBundles
from ray_deployment.ingress import GrpcIngress
from shared_core.api.decision import Decision, Decisions
from shared_core.api.errors import BundleError, LayaError, suggest
from shared_core.api.settings import Settings
from shared_core.bundle.folder import BundlePath
from shared_core.stages.parse import forms

if TYPE_CHECKING:
    from shared_core.runtime.runtime import Runtime

log = logging.getLogger("laya_plugins")

USER_CONFIG = ("bundle", "candidate", "revision")
MAX_ONGOING_REQUESTS = 1024  # Serve's default of 5 would also be the largest batch


def folders(named: str | Iterable[str]) -> list[str]:
    return named.split(",") if isinstance(named, str) else list(named)


def refuse_tls(settings: Settings) -> Settings:
    if settings.grpc_tls_cert:
        raise BundleError(
            "Ray Serve cannot terminate TLS for gRPC; unset grpc_tls_cert and use a proxy"
        )
    return settings


class Laya(GrpcIngress):
    """Decides records with one or more bundles. Calls of every kind share one batcher."""

    def __init__(self, *bundles: BundlePath | BundleArchive, **settings: Any) -> None:
        from shared_core.serving.service import Service  # which only a replica needs

        resolved, self._arrivals = refuse_tls(Settings.resolve(**settings)), UnpackedBundles()
        service = Service.load(list(map(self._arrivals.folder, bundles)), resolved)
        self._endpoint = self._serve(service)
        self._tried: Runtime | None = None

    def __del__(self) -> None:
        super().__del__()
        if hasattr(self, "_arrivals"):
            self._arrivals.close()

    async def reconfigure(self, config: Mapping[str, Any]) -> None:
        """Serve calls this with `user_config`, at the start and whenever that changes."""
        await asyncio.to_thread(self._change, config)

    def _change(self, config: Mapping[str, Any]) -> None:
        """If this raised, Serve would replace the replica, and the old bundle would go with it."""
        service, candidate = self._endpoint.service, config.get("candidate")
        try:
            if unknown := config.keys() - set(USER_CONFIG):
                raise BundleError(f"no key {min(unknown)!r}; {suggest(min(unknown), USER_CONFIG)}")
            for bundle in map(self._arrivals.folder, folders(config.get("bundle") or ())):
                service.runtime_for(bundle).reload(bundle)
            if self._tried:
                self._tried.roll_out(None)
            candidate = candidate and self._arrivals.folder(candidate)
            self._tried = service.runtime_for(candidate) if candidate else None
            if self._tried:
                self._tried.roll_out(candidate)
        except Exception as error:
            log.error("user_config is refused, and what was serving goes on: %s", error)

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
        parts = request.method, request.scope["path"], request.headers, request.stream()
        return Response(*await self._endpoint.http(*parts))


LayaDeployment = serve.deployment(
    Laya,
    name="LayaDeployment",
    max_ongoing_requests=MAX_ONGOING_REQUESTS,
    logging_config={"enable_access_log": False},  # a line costs more than a decision
)
