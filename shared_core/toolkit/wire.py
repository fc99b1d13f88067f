"""For tools: the client's side of gRPC, and request limits. It does not load Numba."""

from shared_core.protocol import client_codec, open_inference
from shared_core.protocol.http_request import HttpRequest
from shared_core.serving.limits import ByteBudget, RequestLimits, transport_limit
from shared_core.stages.parse import documents, forms

__all__ = [
    "ByteBudget",
    "HttpRequest",
    "RequestLimits",
    "client_codec",
    "documents",
    "forms",
    "open_inference",
    "transport_limit",
]
