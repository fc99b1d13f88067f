"""Calling a served bundle over gRPC, on any platform."""

import os
from collections.abc import Mapping
from types import ModuleType
from typing import Any, Literal, Self

import grpc
import numpy as np

from shared_core.decision import Decision, Decisions, keeps_errors
from shared_core.parse import forms
from shared_core.settings import ENV_PREFIX
from shared_core.wire import calls, protocol

_ONE = ("details",)
_MANY = ("details", "probabilities")


class _Connection:
    _grpc: ModuleType

    def __init__(
        self,
        address: str,
        model: str = "",
        *,
        timeout: float | None = 10.0,
        api_key: str | None = None,
        tls: bool | grpc.ChannelCredentials = False,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        """Connect, when first used, to the bundle named `model` at "host:port".

        `timeout` is each call's deadline in seconds. `api_key` defaults to `LAYA_PLUGINS_API_KEY`.
        `tls` is `True` to trust the system's authorities, or a `grpc.ssl_channel_credentials(...)`.
        `metadata` goes with each call: `{"application": name}` picks a Ray Serve application.
        """
        self._address, self._model, self._timeout = address, model, timeout
        key = api_key or os.environ.get(f"{ENV_PREFIX}API_KEY")
        headers = {**(metadata or {}), **({protocol.API_KEY_HEADER: key} if key else {})}
        self._metadata = tuple(headers.items()) or None
        self._credentials = grpc.ssl_channel_credentials() if tls is True else tls
        self._channel: Any = None
        self._infer: Any = None

    def _call(self, request: bytes, timeout: float | None) -> Any:
        if self._infer is None:  # not before: an asyncio channel belongs to the loop that runs
            self._connect()
        timeout = self._timeout if timeout is None else timeout
        return self._infer(request, timeout=timeout, metadata=self._metadata)

    def _connect(self) -> None:
        options = [("grpc.max_receive_message_length", -1), ("grpc.max_reconnect_backoff_ms", 1000)]
        if self._address.startswith(("127.", "localhost:", "[::1]")):
            options.append(("grpc.enable_http_proxy", 0))
        if self._credentials:
            self._channel = self._grpc.secure_channel(self._address, self._credentials, options)
        else:
            self._channel = self._grpc.insecure_channel(self._address, options)
        self._infer = self._channel.unary_unary(f"/{protocol.SERVICE}/ModelInfer")

    def _request(self, records: Any, outputs: tuple[str, ...], errors: str) -> bytes | None:
        rows, partial = forms.rows(records), keeps_errors(errors)
        return calls.request(self._model, rows, outputs, partial) if len(rows) else None

    def _disconnect(self) -> Any:
        channel, self._channel, self._infer = self._channel, None, None
        return channel and channel.close()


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

    def _send(self, request: Any, timeout: float | None) -> bytes:
        try:
            return self._call(request, timeout)  # type: ignore[no-any-return]
        except grpc.RpcError as failure:
            raise calls.error_from(failure, self._address) from None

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

    async def _send(self, request: Any, timeout: float | None) -> bytes:
        try:
            return await self._call(request, timeout)  # type: ignore[no-any-return]
        except grpc.RpcError as failure:
            raise calls.error_from(failure, self._address) from None

    async def close(self) -> None:
        if closing := self._disconnect():
            await closing

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
