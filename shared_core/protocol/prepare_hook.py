"""Runs a user's `prepare` hook on the records of a gRPC request, before they are decided."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from shared_core.api.errors import InvalidInput, LayaError, Unavailable
from shared_core.protocol import client_codec, messages
from shared_core.serving.limits import RequestLimits
from shared_core.stages.parse import documents

log = logging.getLogger("laya_plugins")

Prepare = Callable[[list[dict[str, Any]]], Awaitable[list[dict[str, Any]]]]


async def rewrite(
    payload: bytes, api_key: str | None, limits: RequestLimits, prepare: Prepare
) -> bytes:
    """Return the serialized `ModelInferRequest` with its records passed through `prepare`.

    Raises:
        LayaError: The request is unauthorized, too large or malformed, or `prepare` raised this
            error.
        Unavailable: `prepare` raised any other exception, or returned the wrong number of records.
    """
    limits.authorize(api_key)
    request = messages.InferRequest(payload, limits)
    texts = request.inputs().get("records")
    if texts is None:
        raise InvalidInput("this ingress prepares each record, so send the input `records`")

    # A record that is not a JSON object is forwarded unchanged, and validation rejects it later.
    records = {}
    for row, text in enumerate(texts):
        try:
            record = documents.load(text, limits.settings.max_json_depth)
        except InvalidInput:
            continue
        if isinstance(record, dict):
            records[row] = record
    try:
        for row, record in zip(records, await prepare(list(records.values())), strict=True):
            texts[row] = client_codec.to_json(record, row)
    except LayaError:
        raise
    except Exception:
        log.exception(
            "prepare() raised, or did not return exactly one record for each input record"
        )
        raise Unavailable(
            "the records could not be prepared; the server's log has the cause"
        ) from None

    return request.with_records(texts)
