"""Registering the protocol with a gRPC server."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from shared_core.api.errors import LayaError
from shared_core.protocol import open_inference

Answer = Callable[[str, bytes, str | None], Awaitable[bytes]]
"""From a method's name, its request and the API key, to its response."""


def register(server: Any, handler_for: Callable[[str], Any]) -> None:
    """Handlers take and give bytes: Ray cannot pickle the messages of tritonclient's stubs."""
    methods: dict[str, Any] = {
        m: grpc.unary_unary_rpc_method_handler(handler_for(m)) for m in open_inference.METHODS
    }
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(open_inference.SERVICE, methods)]
    )


def unary(answer: Answer, reads_key: bool, method: str) -> Callable[[bytes, Any], Awaitable[bytes]]:
    """A `grpc.aio` handler for one method. Headers are slow to read, hence `reads_key`."""

    async def handle(request: bytes, context: Any) -> bytes:
        try:
            return await answer(method, request, _api_key(context) if reads_key else None)
        except LayaError as error:  # if it were raised, the server would send its traceback
            context.set_code(grpc.StatusCode[error.grpc_code])
            context.set_details(str(error)[:800])  # percent-encoded, it must fit in 8 KB
            return b""

    return handle


def _api_key(context: Any) -> str | None:
    for name, value in context.invocation_metadata() or ():
        if name == open_inference.API_KEY_HEADER:
            return str(value)
    return None
