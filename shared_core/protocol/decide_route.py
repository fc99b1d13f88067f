"""`POST /v1/decide`, and `POST /v1/models/NAME/decide`: records in, and decisions out, as JSON."""

from typing import Any, Generic, TypeVar

import msgspec

from shared_core.api.errors import InvalidInput
from shared_core.api.options import RequestOptions
from shared_core.protocol.bundles import Bundles, Call
from shared_core.protocol.http_request import HttpRequest
from shared_core.serving.limits import SMALL_REQUEST_BYTES, RequestLimits
from shared_core.stages.parse import documents

Record = TypeVar("Record")


class _Body(msgspec.Struct, Generic[Record], forbid_unknown_fields=True):
    records: list[Record]
    model: str | None = None
    partial: bool = False
    explain: bool = False
    reasons: int = 0


_decode = msgspec.json.Decoder(_Body[msgspec.Raw]).decode


async def decide(bundles: Bundles, request: HttpRequest, model: str = "") -> dict[str, Any]:
    """`model` is the name in the path, if it has one."""
    body, size = _parse_body(await request.body(bundles.limits), bundles.limits)
    if model and body.model not in (None, model):
        raise InvalidInput("the body names another model than the path; leave `model` out")
    options = RequestOptions.read(lambda name: getattr(body, name, None))
    call = Call(body.records, size, request.caller())
    return {"decisions": await bundles.decide(model or body.model, call, options)}


def _parse_body(raw: bytes, limits: RequestLimits) -> tuple[_Body[Any], int]:
    """Parse a `/v1/decide` body, and return it with its size in bytes.

    Where possible each record stays JSON text, so the record parser can decode it straight into
    columns.
    """
    if len(raw) > SMALL_REQUEST_BYTES:  # a list of millions of records must not be built
        limits.check_rows(documents.count_items(raw, depth=2))
    try:
        body: _Body[Any] = _decode(raw)
    except (msgspec.DecodeError, ValueError, RecursionError):
        # The body is invalid, or it only contains a NaN, which the slower parser accepts.
        document = documents.load(raw, limits.settings.max_json_depth + 2)
        try:
            return msgspec.convert(document, _Body[Any]), len(raw)
        except ValueError as error:
            raise InvalidInput(f'{str(error)[:200]}; send {{"records": [{{...}}]}}') from None
    limits.check_rows(len(body.records))
    body.records = list(map(bytes, body.records))
    return body, len(raw)
