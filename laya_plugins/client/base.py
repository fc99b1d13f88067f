"""What the blocking and the asyncio client share: their options, channels and requests."""

import os
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import grpc

from laya_plugins.client.resolver import Resolver
from laya_plugins.client.retries import RetryState, ServerPool
from shared_core.api.decision import keeps_errors
from shared_core.api.settings import ENV_PREFIX
from shared_core.toolkit.wire import client_codec, forms, open_inference

SINGLE_OUTPUTS = ("details",)
BATCH_OUTPUTS = ("details", "probabilities")
INFER = f"/{open_inference.SERVICE}/ModelInfer"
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


class BaseClient:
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
        call = channel.infer if method == INFER else channel.channel.unary_unary(method)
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
        self._channels[address] = new = _Channel(target, channel, channel.unary_unary(INFER))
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
            self._model, forms.rows(forms.single(record)), SINGLE_OUTPUTS, "explain"
        )

    def _disconnect(self) -> list[Any]:
        channels, self._channels = self._channels, {}
        return [entry.channel.close() for entry in channels.values()]
