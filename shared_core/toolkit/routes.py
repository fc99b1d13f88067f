"""For tools: our HTTP routes, and what they need of bundles that are in another process."""

from shared_core.protocol import http
from shared_core.protocol.bundles import Call
from shared_core.protocol.description import Description, Identity
from shared_core.protocol.http_request import REQUEST_ID_HEADER, Reply
from shared_core.protocol.question_answer import Answer
from shared_core.serving import spans
from shared_core.serving.service import choose_model

__all__ = [
    "REQUEST_ID_HEADER",
    "Answer",
    "Call",
    "Description",
    "Identity",
    "Reply",
    "choose_model",
    "http",
    "spans",
]
