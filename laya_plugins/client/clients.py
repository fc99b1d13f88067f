"""Calling a served bundle over gRPC, on any platform."""

import asyncio
import os
import time
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, Literal, Self

import grpc
import numpy as np

from laya_plugins.client.retries import Attempts, Servers
from shared_core.api.decision import Decision, Decisions, keeps_errors
from shared_core.api.explanation import Explanation
from shared_core.api.settings import ENV_PREFIX
from shared_core.toolkit.wire import calls, forms, open_inference

_ONE = ("details",)
_MANY = ("details", "probabilities")
_OPTIONS = {
    "grpc.max_receive_message_length": -1,
    "grpc.use_local_subchannel_pool": 1,  # a connection of its own, which has its own limits
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.min_reconnect_backoff_ms": 3000,  # despite its name, how long connecting may take
}


class _Connection:
    _grpc: ModuleType

    def __init__(
        self,
        address: str | Sequence[str],
        model: str = "",
        *,
        timeout: float | None = 10.0,
        retries: int = 5,
        api_key: str | None = None,
        tls: bool | grpc.ChannelCredentials = False,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        """Connect, when first used, to the bundle named `model` at "host:port", or at several.

        `timeout` is each call's deadline in seconds, which covers up to `retries` more tries if a
        server is unavailable or overloaded. `api_key` defaults to `LAYA_PLUGINS_API_KEY`.
        `tls` is `True` to trust the system's authorities, or a `grpc.ssl_channel_credentials(...)`.
        `metadata` goes with each call: `{"application": name}` picks a Ray Serve application.
        """
        self._servers = Servers([address] if isinstance(address, str) else address, retries)
        self._model, self._timeout = model, timeout
        key = api_key or os.environ.get(f"{ENV_PREFIX}API_KEY")
        headers = {**(metadata or {}), **({open_inference.API_KEY_HEADER: key} if key else {})}
        self._metadata = tuple(headers.items()) or None
        self._credentials = grpc.ssl_channel_credentials() if tls is True else tls
        self._channels: dict[str, tuple[Any, Any]] = {}
        """For each address: its channel, and `ModelInfer` on that."""

    def _attempts(self, timeout: float | None) -> Attempts:
        return Attempts(self._servers, self._timeout if timeout is None else timeout)

    def _call(self, request: bytes, attempts: Attempts) -> Any:
        address, timeout = attempts.next()
        # Not before its first use: an asyncio channel belongs to the loop that runs.
        _, infer = self._channels.get(address) or self._connect(address)
        return infer(request, timeout=timeout, metadata=self._metadata)

    def _connect(self, address: str) -> tuple[Any, Any]:
        options = list(_OPTIONS.items())
        if address.startswith(("127.", "localhost:", "[::1]")):
            options.append(("grpc.enable_http_proxy", 0))
        if self._credentials:
            channel = self._grpc.secure_channel(address, self._credentials, options)
        else:
            channel = self._grpc.insecure_channel(address, options)
        infer = channel.unary_unary(f"/{open_inference.SERVICE}/ModelInfer")
        return self._channels.setdefault(address, (channel, infer))

    def _request(self, records: Any, outputs: tuple[str, ...], errors: str) -> bytes | None:
        rows, flag = forms.rows(records), "partial" if keeps_errors(errors) else None
        return calls.request(self._model, rows, outputs, flag) if len(rows) else None

    def _question(self, record: Any) -> bytes:
        return calls.request(self._model, forms.rows(forms.single(record)), _ONE, "explain")

    def _disconnect(self) -> list[Any]:
        channels, self._channels = self._channels, {}
        return [channel.close() for channel, _ in channels.values()]


def _nothing() -> Decisions:
    return Decisions([], np.empty((0, 0), np.float32))


class Client(_Connection):
    """Calls a served bundle. Any number of threads may share one."""

    _grpc = grpc

    def decide(self, record: Mapping[str, Any] | Any, *, timeout: float | None = None) -> Decision:
        """As `Runtime.decide`."""
        return calls.decision(
            self._send(self._request(forms.single(record), _ONE, "raise"), timeout)
        )

    def decide_many(
        self,
        records: Any,
        errors: Literal["raise", "keep"] = "raise",
        *,
        timeout: float | None = None,
    ) -> Decisions:
        """As `Runtime.decide_many`, in one request."""
        request = self._request(records, _MANY, errors)
        return calls.decisions(self._send(request, timeout)) if request else _nothing()

    def explain(
        self, record: Mapping[str, Any] | Any, *, timeout: float | None = None
    ) -> Explanation:
        """As `Runtime.explain`, if the server has the setting `allow_explain`."""
        return calls.explanation(self._send(self._question(record), timeout))

    def _send(self, request: Any, timeout: float | None) -> bytes:
        attempts = self._attempts(timeout)
        while True:
            try:
                return self._call(request, attempts)  # type: ignore[no-any-return]
            except grpc.RpcError as failure:
                time.sleep(attempts.pause_after(calls.error_from(failure, attempts.address)))

    def close(self) -> None:
        self._disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Connection):
    """`Client`, for asyncio."""

    _grpc = grpc.aio

    async def decide(
        self, record: Mapping[str, Any] | Any, *, timeout: float | None = None
    ) -> Decision:
        """As `Runtime.decide`."""
        request = self._request(forms.single(record), _ONE, "raise")
        return calls.decision(await self._send(request, timeout))

    async def decide_many(
        self,
        records: Any,
        errors: Literal["raise", "keep"] = "raise",
        *,
        timeout: float | None = None,
    ) -> Decisions:
        """As `Runtime.decide_many`, in one request."""
        request = self._request(records, _MANY, errors)
        return calls.decisions(await self._send(request, timeout)) if request else _nothing()

    async def explain(
        self, record: Mapping[str, Any] | Any, *, timeout: float | None = None
    ) -> Explanation:
        """As `Runtime.explain`, if the server has the setting `allow_explain`."""
        return calls.explanation(await self._send(self._question(record), timeout))

    async def _send(self, request: Any, timeout: float | None) -> bytes:
        attempts = self._attempts(timeout)
        while True:
            try:
                return await self._call(request, attempts)  # type: ignore[no-any-return]
            except grpc.RpcError as failure:
                error = calls.error_from(failure, attempts.address)
                await asyncio.sleep(attempts.pause_after(error))

    async def close(self) -> None:
        await asyncio.gather(*self._disconnect())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
