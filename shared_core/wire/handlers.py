"""Registering the protocol with a gRPC server."""

from collections.abc import Callable
from typing import Any

import grpc

from shared_core.errors import LayaError
from shared_core.wire import protocol


def register(server: Any, handler_for: Callable[[str], Any]) -> None:
    """Handlers take and give bytes: Ray cannot pickle the messages of tritonclient's stubs."""
    methods: dict[str, Any] = {
        m: grpc.unary_unary_rpc_method_handler(handler_for(m)) for m in protocol.METHODS
    }
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(protocol.SERVICE, methods)]
    )


def api_key(context: Any) -> str | None:
    for name, value in context.invocation_metadata() or ():
        if name == protocol.API_KEY_HEADER:
            return str(value)
    return None


def refuse(context: Any, error: LayaError) -> None:
    context.set_code(grpc.StatusCode[error.grpc_code])
    context.set_details(str(error)[:800])  # percent-encoded, it must fit in 8 KB of trailers
