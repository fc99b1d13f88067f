"""The deployment that holds the bundles. It is also an ingress, which saves a network hop."""

import asyncio
import logging
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import ray
from ray import serve
from starlette.requests import Request
from starlette.responses import Response

from ray_deployment.bundle_transfer import BundleArchive, UnpackedBundles
from ray_deployment.ingress import GrpcIngress
from shared_core.api.decision import Decision, Decisions
from shared_core.api.errors import BundleError, LayaError, suggest
from shared_core.api.settings import Settings
from shared_core.bundle.folder import BundlePath
from shared_core.protocol.http_request import REQUEST_ID_HEADER
from shared_core.stages.parse import forms
from shared_core.system import gpus

if TYPE_CHECKING:
    from shared_core.runtime.runtime import Runtime

log = logging.getLogger("laya_plugins")

USER_CONFIG_KEYS = ("bundle", "candidate", "revision")
MAX_ONGOING_REQUESTS = 1024  # Serve's default of 5 would limit a batch to 5 requests


def split_bundles(bundles: str | Iterable[str]) -> list[str]:
    """Return bundle locations as a list, given a list or a comma-separated string."""
    return bundles.split(",") if isinstance(bundles, str) else list(bundles)


def reject_tls(settings: Settings) -> Settings:
    if settings.grpc_tls_cert:
        raise BundleError(
            "Ray Serve cannot terminate TLS for gRPC; unset grpc_tls_cert and use a proxy"
        )
    return settings


def limit_to_assigned_gpus(settings: dict[str, Any]) -> dict[str, Any]:
    """Hide the GPUs from an actor that was given none. Ray would let it see all of its node's."""
    if ray.get_gpu_ids():
        return settings
    os.environ[gpus.VISIBLE_DEVICES] = ""
    return settings | {"device": gpus.NO_DEVICE}


class Laya(GrpcIngress):
    """Decides records with one or more bundles. gRPC, HTTP and handle calls share one batcher."""

    def __init__(self, *bundles: BundlePath | BundleArchive, **settings: Any) -> None:
        """Load the bundles. Serve calls this in each replica, with the arguments of `bind`.

        Args:
            *bundles: Bundle folders, or URIs of zipped bundles.
            **settings: Any of the settings in `docs/settings.md`.

        Raises:
            BundleError: A bundle cannot be loaded, a setting is invalid, or gRPC TLS is set, which
                Ray Serve does not support.
        """
        from shared_core.serving.service import Service  # slow, and only replicas need it

        settings = limit_to_assigned_gpus(settings)
        resolved, self._unpacked = reject_tls(Settings.resolve(**settings)), UnpackedBundles()
        service = Service.load(list(map(self._unpacked.folder, bundles)), resolved)
        self._endpoint = self._start_serving(service)
        self._candidate_runtime: Runtime | None = None

    def __del__(self) -> None:
        super().__del__()
        if hasattr(self, "_unpacked"):
            self._unpacked.close()

    async def reconfigure(self, config: Mapping[str, Any]) -> None:
        """Apply `user_config`. Serve calls this at startup and whenever that config changes.

        An invalid config or bundle is logged and not raised, and the replica keeps serving.

        Args:
            config: `bundle` names bundles to reload, each replacing the served bundle of the same
                name. `candidate` names a bundle to roll out. Change `revision` to make Serve apply
                the same paths again.
        """
        await asyncio.to_thread(self._apply_user_config, config)

    def _apply_user_config(self, config: Mapping[str, Any]) -> None:
        """Never raises, because Serve would then replace the replica and lose the old bundle."""
        service, candidate = self._endpoint.service, config.get("candidate")
        try:
            if unknown := config.keys() - set(USER_CONFIG_KEYS):
                raise BundleError(
                    f"no key {min(unknown)!r}; {suggest(min(unknown), USER_CONFIG_KEYS)}"
                )
            for bundle in map(self._unpacked.folder, split_bundles(config.get("bundle") or ())):
                service.runtime_for(bundle).reload(bundle)
            candidate = candidate and self._unpacked.folder(candidate)
            previous = self._candidate_runtime
            self._candidate_runtime = service.runtime_for(candidate) if candidate else None
            if previous and previous is not self._candidate_runtime:
                previous.roll_out(None)
            if self._candidate_runtime:
                self._candidate_runtime.roll_out(candidate)
        except Exception as error:
            log.error(
                "user_config could not be applied; the current bundles keep serving: %s", error
            )

    async def decide(
        self, record: Mapping[str, Any] | Any, *, model: str | None = None, reasons: int = 0
    ) -> Decision:
        """Decide one record, batched with other callers' records.

        Args:
            record: As for `Runtime.decide`.
            model: The bundle's name. It is needed only if the deployment has several.
            reasons: How many reasons to give each decision. It needs the setting `allow_explain`.

        Returns:
            The decision.

        Raises:
            UnknownModel: No bundle has that name.
            Overloaded: The queue is full.
            LayaError: Any error that `Runtime.decide` raises.
        """
        return (await self._endpoint.decide_many(forms.single(record), model, "raise", reasons))[0]

    async def decide_many(
        self,
        records: Any,
        errors: Literal["raise", "keep"] = "raise",
        *,
        model: str | None = None,
        reasons: int = 0,
    ) -> Decisions:
        """Decide several records, batched with other callers' records.

        Args:
            records: Mappings, a DataFrame or a 2-D array.
            errors: With "raise", a record that is invalid or has no answer fails the call. With
                "keep", that record gets `action=None` and an `error`.
            model: The bundle's name. It is needed only if the deployment has several.
            reasons: How many reasons to give each decision. It needs the setting `allow_explain`.

        Returns:
            One decision for each record, in order.

        Raises:
            LayaError: As for `decide`. An error about one record names its row.
        """
        return await self._endpoint.decide_many(records, model, errors, reasons)

    async def relay(
        self,
        method: str,
        payload: bytes,
        api_key: str | None,
        headers: Mapping[str, str] | None = None,
    ) -> bytes | LayaError:
        """Answer a gRPC call that a `GrpcIngress` has forwarded. Not for direct use.

        Args:
            method: The name of the gRPC method.
            payload: The serialized request.
            api_key: The API key that the caller sent, if any.
            headers: The headers of the caller's trace context, if any.

        Returns:
            The serialized response. An error is returned too, because Ray would wrap a raised one.
        """
        try:
            return await self._endpoint.grpc(method, payload, api_key, headers)
        except LayaError as error:
            return error

    async def __call__(self, request: Request) -> Response:
        parts = request.method, request.scope["path"], request.headers, request.stream()
        reply = await self._endpoint.http(*parts)
        reply.headers.pop(REQUEST_ID_HEADER, None)  # Serve adds it
        return Response(*reply)


LayaDeployment = serve.deployment(
    Laya,
    name="LayaDeployment",
    max_ongoing_requests=MAX_ONGOING_REQUESTS,
)
