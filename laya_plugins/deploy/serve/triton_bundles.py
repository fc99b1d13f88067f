"""The bundles inside Triton, as our `/v1` routes need them. Each call is one of inference."""

import asyncio
import json
import re
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import msgspec

from shared_core.api import errors
from shared_core.api.options import NO_CALLER, TRACE_HEADERS, RequestOptions
from shared_core.toolkit.routes import Answer, Call, Description, Identity, Reply, choose_model
from shared_core.toolkit.wire import RequestLimits, open_inference

IDENTITY_SECONDS = 1.0
"""Questions are matched to bundles by a list that is at most this old."""

Post = Callable[[str, dict[str, str], bytes], Awaitable[Reply]]
"""Sends a path, headers and a body to Triton, with the caller's authority."""


@dataclass
class Catalogue:
    """The served bundles' names, and what was last learned of each."""

    names: Sequence[str]
    identities: list[Identity] = field(default_factory=list)
    read_at: float = -IDENTITY_SECONDS


@dataclass
class TritonBundles:
    """Implements `Bundles` for one HTTP request."""

    limits: RequestLimits
    catalogue: Catalogue
    post: Post

    async def identities(self) -> list[Identity]:
        catalogue = self.catalogue
        if time.monotonic() - catalogue.read_at >= IDENTITY_SECONDS:
            catalogue.identities = [bundle.identity for bundle in await self.descriptions()]
            catalogue.read_at = time.monotonic()
        return catalogue.identities

    async def descriptions(self) -> list[Description]:
        return list(await asyncio.gather(*map(self.describe, self.catalogue.names)))

    async def describe(self, model: str) -> Description:
        [text] = await self._infer(model, Call([{}], 0, NO_CALLER), {"report": "status"})
        return msgspec.json.decode(text, type=Description)

    async def decide(self, model: str | None, call: Call, options: RequestOptions) -> list[Any]:
        name = choose_model(model, self.catalogue.names)
        self.limits.check_rows(len(call.records))
        parameters = {key: value for key, value in options._asdict().items() if value}
        return list(map(msgspec.Raw, await self._infer(name, call, parameters)))

    async def answer(self, models: Sequence[str], call: Call) -> list[Answer]:
        asked = (self._infer(model, call, {"report": "answers"}) for model in models)
        answers: list[Answer] = []
        for result in await asyncio.gather(*asked, return_exceptions=True):
            if isinstance(result, errors.LayaError) and result._row is not None:
                result._row += len(answers)
            if isinstance(result, BaseException):
                raise result
            answers += (msgspec.json.decode(text, type=Answer) for text in result)
        return answers

    async def _infer(self, model: str, call: Call, parameters: Mapping[str, Any]) -> list[bytes]:
        """Return the output `details`."""
        if not call.records:
            return []
        texts = [r if isinstance(r, bytes) else json.dumps(r).encode() for r in call.records]
        data, caller = open_inference.pack_strings(texts), call.caller
        tensor = {"name": "records", "datatype": "BYTES", "shape": [len(texts), 1]}
        request = {
            "id": caller.request_id.encode(errors="replace").decode(),
            "parameters": parameters,
            "inputs": [tensor | {"parameters": {"binary_data_size": len(data)}}],
            "outputs": [{"name": "details", "parameters": {"binary_data": True}}],
        }
        text, context = json.dumps(request).encode(), (caller.traceparent, caller.tracestate)
        headers = {name: value for name, value in zip(TRACE_HEADERS, context, strict=True) if value}
        headers[open_inference.JSON_LENGTH_HEADER] = str(len(text))
        reply = await self.post(f"/v2/models/{quote(model)}/infer", headers, text + data)
        if reply.status != 200:
            raise _error_of(reply)
        start = int(reply.headers[open_inference.JSON_LENGTH_HEADER])
        return open_inference.unpack_strings(reply.body[start:], len(texts))


def _error_of(reply: Reply) -> errors.LayaError:
    """Rebuild the backend's error, with its row and its HTTP status."""
    text = reply.body.decode(errors="replace")
    text = json.loads(text, strict=False).get("error", text) if text.startswith("{") else text
    if not (error := errors.from_text(text)):
        return errors.Unavailable(f"Triton answered {reply.status}: {text[:200]}")
    if isinstance(error, errors.InvalidInput) and re.search(r"\(max_\w+\)", error.message):
        error = errors.too_large(error.message)
    if found := re.match(r"row (\d+): (.*)", error.message, re.DOTALL):
        error.args = (found[2],)
        errors.at_row(error, int(found[1]))
    return error
