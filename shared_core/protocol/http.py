"""The HTTP routes, independent of any web framework."""

import json
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from shared_core.api.errors import LayaError
from shared_core.protocol import decide_route, openapi, rest, systemone
from shared_core.protocol.bundles import Bundles
from shared_core.protocol.http_request import REQUEST_ID_HEADER, HttpRequest, Reply
from shared_core.protocol.tensors import to_json
from shared_core.stages.arbiter.report import next_batch_id


class Route(NamedTuple):
    method: str
    handler: Callable[..., Awaitable[Any]]
    """Takes the bundles, the request and the path's parameters. Returns a `Reply`, or its JSON."""
    needs_key: bool = True


async def _status(bundles: Bundles, _: HttpRequest) -> dict[str, Any]:
    return {"models": [description.status for description in await bundles.descriptions()]}


async def _openapi(bundles: Bundles, request: HttpRequest) -> dict[str, Any]:
    return openapi.document(await bundles.descriptions(), bundles.limits)


OWN_ROUTES = {
    "/v1/decide": Route("POST", decide_route.decide),
    "/v1/systemone": Route("POST", systemone.answer_questions),
    "/v1/systemone/batch": Route("POST", systemone.answer_batch),
    "/v1/models": Route("GET", systemone.list_models),
    "/v1/models/{model}/decide": Route("POST", decide_route.decide),
    "/v1/status": Route("GET", _status),
    "/openapi.json": Route("GET", _openapi),
}
"""The routes that Triton does not have itself."""

ROUTES = OWN_ROUTES | {
    "/v2": Route("GET", rest.server_metadata, needs_key=False),
    "/v2/health/live": Route("GET", rest.live, needs_key=False),
    "/v2/health/ready": Route("GET", rest.ready, needs_key=False),
}
for _model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
    ROUTES |= {
        f"{_model}/ready": Route("GET", rest.model_ready, needs_key=False),
        f"{_model}/config": Route("GET", rest.model_config),
        f"{_model}/infer": Route("POST", rest.infer),
        _model: Route("GET", rest.model_metadata),
    }

# Anything may come before a route, because a platform may add its own prefix.
_PATTERNS = {
    template: re.compile(re.sub(r"\\{(\w+)\\}", r"(?P<\1>[^/]+)", re.escape(template)) + r"/?\Z")
    for template in ROUTES
}


def find_route(path: str, routes: Mapping[str, Route]) -> tuple[Route, dict[str, str]] | None:
    """Return the route that matches most of a decoded path, with that path's parameters."""
    if "{" not in path and (route := routes.get(path)):
        return route, {}
    matches = [(m, route) for t, route in routes.items() if (m := _PATTERNS[t].search(path))]
    if not matches:
        return None
    match, route = min(matches, key=lambda pair: pair[0].start())
    return route, match.groupdict()


async def reply(
    bundles: Bundles,
    method: str,
    path: str,
    request: HttpRequest,
    routes: Mapping[str, Route] = ROUTES,
) -> Reply:
    """Route an HTTP request and return the reply. A `LayaError` becomes an error reply."""
    headers = {"content-type": "application/json", "x-typesafe-request-id": next_batch_id()}
    if (request_id := request.caller().request_id) and request_id.isascii():
        headers[REQUEST_ID_HEADER] = request_id

    def error_reply(status: int, text: str) -> Reply:
        return Reply(json.dumps({"error": text}).encode(), status, headers)

    if not (found := find_route(path, routes)):
        return error_reply(404, "no such path; /openapi.json lists the routes")
    route, parameters = found
    if method != route.method:
        headers["allow"] = route.method
        return error_reply(405, f"use {route.method}")
    try:
        if route.needs_key:
            request.authorize(bundles.limits)
        result = await route.handler(bundles, request, **parameters)
    except LayaError as error:
        return error_reply(error.http_status, str(error))
    if isinstance(result, Reply):
        return result._replace(headers=headers | result.headers)
    return Reply(to_json(result), 200, headers)
