"""Registers the protocol's methods with a gRPC server."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import grpc

from shared_core.api.errors import LayaError
from shared_core.api.options import TRACE_HEADERS
from shared_core.protocol import open_inference

Headers = Mapping[str, str]

RpcHandler = Callable[[str, bytes, str | None, Headers | None], Awaitable[bytes]]
"""Takes a method name, a serialized request, the API key and any headers of a trace context.

Returns the serialized response.
"""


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
    handler: RpcHandler, reads_headers: bool, method: str
) -> Callable[[bytes, Any], Awaitable[bytes]]:
    """Wrap `handler` as a `grpc.aio` handler for one method.

    Reading a call's metadata is slow, so it is read only if `reads_headers` is true.
    """

    async def handle(request: bytes, context: Any) -> bytes:
        try:
            if not reads_headers:
                return await handler(method, request, None, None)
            headers = dict(iter(context.invocation_metadata() or ()))
            trace = {name: headers[name] for name in TRACE_HEADERS if name in headers}
            return await handler(method, request, headers.get(open_inference.API_KEY_HEADER), trace)
        except LayaError as error:  # raising it would send the traceback to the caller
            context.set_code(grpc.StatusCode[error.grpc_code])
            context.set_details(str(error)[:800])  # must fit in 8 KB once percent-encoded
            return b""

    return handle
