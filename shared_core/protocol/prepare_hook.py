"""Letting a user's code change the records of a request on its way to the model."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from shared_core.api.errors import InvalidInput, LayaError, Unavailable
from shared_core.protocol import calls, messages
from shared_core.serving.limits import RequestLimits
from shared_core.stages.parse import documents

log = logging.getLogger("laya_plugins")

Prepare = Callable[[list[dict[str, Any]]], Awaitable[list[dict[str, Any]]]]


async def rewrite(
    payload: bytes, api_key: str | None, guard: RequestLimits, prepare: Prepare
) -> bytes:
    """A `ModelInferRequest` whose records have been through `prepare`."""
    guard.authorize(api_key)
    guard.check_size(len(payload))
    request = messages.InferRequest(payload)
    texts = request.inputs(guard).get("records")
    if texts is None:
        raise InvalidInput("this ingress prepares each record, so send the input `records`")

    # What is not a JSON object goes on as it is, for the model's own check to refuse.
    records = {}
    for row, text in enumerate(texts):
        try:
            record = documents.load(text, guard.settings.max_json_depth)
        except InvalidInput:
            continue
        if isinstance(record, dict):
            records[row] = record
    try:
        for row, record in zip(records, await prepare(list(records.values())), strict=True):
            texts[row] = calls.to_json(record, row)
    except LayaError:
        raise
    except Exception:
        log.exception("prepare() failed, or did not give one record for each")
        raise Unavailable(
            "the records could not be prepared; the server's log has the cause"
        ) from None

    return request.with_records(texts)
