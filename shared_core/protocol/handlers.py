"""Registers the protocol's methods with a gRPC server."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from shared_core.api.errors import LayaError
from shared_core.protocol import open_inference

RpcHandler = Callable[[str, bytes, str | None], Awaitable[bytes]]
"""Takes a method name, a serialized request and the API key. Returns the serialized response."""


def register(server: Any, handler_for: Callable[[str], Any]) -> None:
    """Add each protocol method to `server`, with the handler that `handler_for(name)` returns.

    Handlers take and return bytes, because Ray cannot pickle the messages of tritonclient's stubs.
    """
    methods: dict[str, Any] = {
        m: grpc.unary_unary_rpc_method_handler(handler_for(m)) for m in open_inference.METHODS
    }
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(open_inference.SERVICE, methods)]
    )


def unary(
    handler: RpcHandler, reads_key: bool, method: str
) -> Callable[[bytes, Any], Awaitable[bytes]]:
    """Wrap `handler` as a `grpc.aio` handler for one method.

    Reading a call's metadata is slow, so the API key is read only if `reads_key` is true.
    """

    async def handle(request: bytes, context: Any) -> bytes:
        try:
            return await handler(method, request, _api_key(context) if reads_key else None)
        except LayaError as error:  # raising it would send the traceback to the caller
            context.set_code(grpc.StatusCode[error.grpc_code])
            context.set_details(str(error)[:800])  # must fit in 8 KB once percent-encoded
            return b""

    return handle


def _api_key(context: Any) -> str | None:
    for name, value in context.invocation_metadata() or ():
        if name == open_inference.API_KEY_HEADER:
            return str(value)
    return None
