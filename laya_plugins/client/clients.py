"""The blocking and the asyncio gRPC client."""

import asyncio
import os
import sys
import time
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, Literal, NamedTuple, Self

import grpc
import numpy as np

from laya_plugins.client.resolver import Resolver
from laya_plugins.client.retries import RetryState, ServerPool
from shared_core.api.decision import Decision, Decisions, keeps_errors
from shared_core.api.explanation import Explanation
from shared_core.api.settings import ENV_PREFIX
from shared_core.toolkit.wire import client_codec, forms, open_inference

_SINGLE_OUTPUTS = ("details",)
_BATCH_OUTPUTS = ("details", "probabilities")
_INFER = f"/{open_inference.SERVICE}/ModelInfer"
RETIRE_SECONDS = 60
_CHANNEL_OPTIONS = {
    "grpc.lb_policy_name": "round_robin",
    "grpc.max_receive_message_length": -1,
    # Give each client its own connection, so that clients do not share per-connection limits.
    "grpc.use_local_subchannel_pool": 1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.min_reconnect_backoff_ms": 3000,  # despite its name, this is the connect timeout
}


class _Channel(NamedTuple):
    target: str
    channel: Any
    infer: Any


def _with_trace_context(metadata: Any) -> Any:
    """Add `traceparent`, if the program uses OpenTelemetry and is inside a span."""
    api = sys.modules.get("opentelemetry.trace")
    if not (api and api.get_current_span().get_span_context().is_valid):
        return metadata
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    TraceContextTextMapPropagator().inject(headers := dict(metadata or ()))
    return tuple(headers.items())


class _BaseClient:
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
        """Create a client. It connects on the first call.

        Args:
            address: The server's "host:port", or several to call in turn. Calls are also spread
                over all the addresses that a host's name resolves to.
            model: The bundle's name. It may be empty if a Ray or BentoML server has only one.
            timeout: Each call's deadline in seconds, including its retries. None means no deadline.
            retries: How many times to retry when a server is unavailable or overloaded.
            api_key: The server's API key. It defaults to the first in `LAYA_PLUGINS_API_KEY`.
            tls: True to trust the system's certificate authorities, or the result of
                `grpc.ssl_channel_credentials(...)`.
            metadata: gRPC metadata to send with each call. For example, `{"application": name}`
                picks a Ray Serve application.

        Raises:
            ValueError: There is no address, or `retries` is negative.
        """
        self._servers = ServerPool([address] if isinstance(address, str) else address, retries)
        self._model, self._timeout = model, timeout
        key = api_key or os.environ.get(f"{ENV_PREFIX}API_KEY", "").partition(" ")[0]
        headers = {**(metadata or {}), **({open_inference.API_KEY_HEADER: key} if key else {})}
        self._metadata = tuple(headers.items()) or None
        self._credentials = grpc.ssl_channel_credentials() if tls is True else tls
        self._resolvers = {name: Resolver(name) for name in self._servers.healthy()}
        self._channels: dict[str, _Channel] = {}

    def _retry_state(self, timeout: float | None) -> RetryState:
        return RetryState(self._servers, self._timeout if timeout is None else timeout)

    def _call(self, request: bytes, retry: RetryState, method: str) -> Any:
        address, timeout = retry.next_attempt()
        # Connect on first use, because an asyncio channel is bound to the running event loop.
        target, channel = self._resolvers[address].target(), self._channels.get(address)
        if not channel or channel.target != target:
            channel = self._connect(address, target)
        call = channel.infer if method == _INFER else channel.channel.unary_unary(method)
        return call(request, timeout=timeout, metadata=_with_trace_context(self._metadata))

    def _connect(self, address: str, target: str) -> _Channel:
        options: list[tuple[str, Any]] = list(_CHANNEL_OPTIONS.items())
        if target != address:
            options.append(("grpc.default_authority", self._resolvers[address].authority))
        if target != address or address.startswith(("127.", "localhost:", "[::1]")):
            options.append(("grpc.enable_http_proxy", 0))
        if self._credentials:
            channel = self._grpc.secure_channel(target, self._credentials, options)
        else:
            channel = self._grpc.insecure_channel(target, options)
        old = self._channels.get(address)
        self._channels[address] = new = _Channel(target, channel, channel.unary_unary(_INFER))
        if old:
            self._retire(old.channel)
        return new

    def _retire(self, channel: Any) -> None:
        """Let a replaced channel finish its calls. A blocking one closes when it is freed."""

    def _decide_request(
        self, records: Any, outputs: tuple[str, ...], errors: str, reasons: int, request_id: str
    ) -> bytes | None:
        rows, flag = forms.rows(records), "partial" if keeps_errors(errors) else None
        if not len(rows):
            return None
        return client_codec.encode_request(self._model, rows, outputs, flag, reasons, request_id)

    def _explain_request(self, record: Any) -> bytes:
        return client_codec.encode_request(
            self._model, forms.rows(forms.single(record)), _SINGLE_OUTPUTS, "explain"
        )

    def _disconnect(self) -> list[Any]:
        channels, self._channels = self._channels, {}
        return [entry.channel.close() for entry in channels.values()]


_closing: set["asyncio.Task[None]"] = set()


def _no_decisions() -> Decisions:
    return Decisions([], np.empty((0, 0), np.float32))


class Client(_BaseClient):
    """Calls a served bundle. Any number of threads may share one."""

    _grpc = grpc

    def decide(
        self,
        record: Mapping[str, Any] | Any,
        *,
        timeout: float | None = None,
        reasons: int = 0,
        request_id: str = "",
    ) -> Decision:
        """Decide one record on the server.

        Args:
            record: A mapping from feature names to values. If every feature is numeric, a 1-D array
                in manifest order also works.
            timeout: This call's deadline in seconds. It defaults to the client's.
            reasons: How many reasons to give each decision. The server needs `allow_explain`.
            request_id: Your own id for the call, which the server puts in its trace and its log.

        Returns:
            The decision.

        Raises:
            InvalidInput: The record does not fit the bundle's features, or exceeds a size limit.
            RuleConflict: The rules that match leave no action.
            Unauthorized: The API key is absent or wrong.
            UnknownModel: The server has no bundle of that name.
            Overloaded: The server's queue was still full on the last retry.
            Unavailable: The server could not be reached, or could not answer.
            DeadlineExceeded: The timeout passed.
        """
        return client_codec.parse_decision(
            self._send(
                self._decide_request(
                    forms.single(record), _SINGLE_OUTPUTS, "raise", reasons, request_id
                ),
                timeout,
            )
        )

    def decide_many(
        self,
        records: Any,
        errors: Literal["raise", "keep"] = "raise",
        *,
        timeout: float | None = None,
        reasons: int = 0,
        request_id: str = "",
    ) -> Decisions:
        """Decide several records in one request.

        Args:
            records: Mappings, a DataFrame or a 2-D array.
            errors: With "raise", a record that is invalid or has no answer fails the call. With
                "keep", that record gets `action=None` and an `error`.
            timeout: This call's deadline in seconds. It defaults to the client's.
            reasons: How many reasons to give each decision. The server needs `allow_explain`.
            request_id: Your own id for the call, which the server puts in its trace and its log.

        Returns:
            One decision for each record, in order.

        Raises:
            LayaError: As for `decide`. An error about one record names its row.
        """
        request = self._decide_request(records, _BATCH_OUTPUTS, errors, reasons, request_id)
        return (
            client_codec.parse_decisions(self._send(request, timeout))
            if request
            else _no_decisions()
        )

    def explain(
        self, record: Mapping[str, Any] | Any, *, timeout: float | None = None
    ) -> Explanation:
        """Ask the server why a record gets its action, and what would change it.

        Args:
            record: As for `decide`.
            timeout: This call's deadline in seconds. It defaults to the client's.

        Returns:
            The decision with its reasons. If the record has no answer, its `error` is set.

        Raises:
            InvalidInput: The server's `allow_explain` setting is off.
            LayaError: The call itself failed, as for `decide`.
        """
        return client_codec.parse_explanation(self._send(self._explain_request(record), timeout))

    def _send(self, request: Any, timeout: float | None, method: str = _INFER) -> bytes:
        retry = self._retry_state(timeout)
        while True:
            try:
                return self._call(request, retry, method)  # type: ignore[no-any-return]
            except grpc.RpcError as rpc_error:
                time.sleep(
                    retry.backoff_after(client_codec.error_from_rpc(rpc_error, retry.address))
                )

    def close(self) -> None:
        """Close the connections. A later call opens them again."""
        self._disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_BaseClient):
    """Calls a served bundle from asyncio code. Its methods are those of `Client`, awaited."""

    _grpc = grpc.aio

    async def decide(
        self,
        record: Mapping[str, Any] | Any,
        *,
        timeout: float | None = None,
        reasons: int = 0,
        request_id: str = "",
    ) -> Decision:
        """Decide one record on the server.

        Args:
            record: As for `Client.decide`.
            timeout: This call's deadline in seconds. It defaults to the client's.
            reasons: How many reasons to give each decision. The server needs `allow_explain`.
            request_id: Your own id for the call, which the server puts in its trace and its log.

        Returns:
            The decision.

        Raises:
            LayaError: As for `Client.decide`.
        """
        request = self._decide_request(
            forms.single(record), _SINGLE_OUTPUTS, "raise", reasons, request_id
        )
        return client_codec.parse_decision(await self._send(request, timeout))

    async def decide_many(
        self,
        records: Any,
        errors: Literal["raise", "keep"] = "raise",
        *,
        timeout: float | None = None,
        reasons: int = 0,
        request_id: str = "",
    ) -> Decisions:
        """Decide several records in one request.

        Args:
            records: Mappings, a DataFrame or a 2-D array.
            errors: With "raise", a record that is invalid or has no answer fails the call. With
                "keep", that record gets `action=None` and an `error`.
            timeout: This call's deadline in seconds. It defaults to the client's.
            reasons: How many reasons to give each decision. The server needs `allow_explain`.
            request_id: Your own id for the call, which the server puts in its trace and its log.

        Returns:
            One decision for each record, in order.

        Raises:
            LayaError: As for `Client.decide`. An error about one record names its row.
        """
        request = self._decide_request(records, _BATCH_OUTPUTS, errors, reasons, request_id)
        return (
            client_codec.parse_decisions(await self._send(request, timeout))
            if request
            else _no_decisions()
        )

    async def explain(
        self, record: Mapping[str, Any] | Any, *, timeout: float | None = None
    ) -> Explanation:
        """Ask the server why a record gets its action, and what would change it.

        Args:
            record: As for `Client.decide`.
            timeout: This call's deadline in seconds. It defaults to the client's.

        Returns:
            The decision with its reasons. If the record has no answer, its `error` is set.

        Raises:
            InvalidInput: The server's `allow_explain` setting is off.
            LayaError: The call itself failed, as for `Client.decide`.
        """
        return client_codec.parse_explanation(
            await self._send(self._explain_request(record), timeout)
        )

    async def _send(self, request: Any, timeout: float | None, method: str = _INFER) -> bytes:
        retry = self._retry_state(timeout)
        while True:
            try:
                return await self._call(request, retry, method)  # type: ignore[no-any-return]
            except grpc.RpcError as rpc_error:
                error = client_codec.error_from_rpc(rpc_error, retry.address)
                await asyncio.sleep(retry.backoff_after(error))

    def _retire(self, channel: Any) -> None:
        _closing.add(task := asyncio.create_task(channel.close(RETIRE_SECONDS)))
        task.add_done_callback(_closing.discard)

    async def close(self) -> None:
        """Close the connections. A later call opens them again."""
        await asyncio.gather(*self._disconnect())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
