"""A proxy in front of Triton's HTTP ports, which adds our own routes and refuses harmful bodies.

Triton reads a body of any size before it checks the API key, and deeply nested JSON overflows the
stack of its parser.
"""

import asyncio
import contextlib
import json
import re
import threading
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from functools import partial

import aiohttp
import msgspec
from aiohttp import web
from yarl import URL

from laya_plugins.deploy.serve.plan import server_tls
from laya_plugins.deploy.serve.triton_bundles import Catalogue, TritonBundles
from laya_plugins.deploy.serve.triton_replies import complete
from shared_core.api.errors import InvalidInput, LayaError, Unauthorized, Unavailable
from shared_core.api.settings import Settings
from shared_core.toolkit.routes import REQUEST_ID_HEADER, Reply, http
from shared_core.toolkit.wire import (
    ByteBudget,
    HttpRequest,
    RequestLimits,
    documents,
    open_inference,
    transport_limit,
)
from triton_backend.model import checks_api_keys

PASS_HEADER = "laya-plugins-authorized"
"""Carries the secret that opens Triton's restricted routes, for callers with a valid key."""

MAX_JSON_DEPTH = 100
JSON_LENGTH = open_inference.JSON_LENGTH_HEADER
_INFER_PATH = re.compile(r"/v2/models/[^/\0]+(/versions/\d+)?/infer")
_GENERATE_PATH = re.compile(r"/v2/models/.+/generate(_stream)?")
_HOP_HEADERS = {"connection", "content-length", "expect", "keep-alive", "transfer-encoding"}


class _TransportLimits(RequestLimits):
    """Lets a body be larger than its tensors may be, since the backend checks those exactly."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(
            msgspec.structs.replace(settings, max_request_bytes=transport_limit(settings))
        )
        self._check_exactly = RequestLimits(settings).check_size

    def check_size(self, size: int) -> None:
        if size > self.settings.max_request_bytes:
            self._check_exactly(size)


class TritonProxy:
    """Forwards each request that passes the checks.

    `triton_ports` maps our ports to Triton's, the one for its API first. `names` are the bundles'.
    """

    def __init__(
        self, settings: Settings, triton_ports: Mapping[int, int], secret: str, names: Sequence[str]
    ) -> None:
        self.is_paused = False
        self._settings, self._triton_ports = settings, triton_ports
        self._limits, self._exact_limits = _TransportLimits(settings), RequestLimits(settings)
        self._exact_limits.uploads = self._limits.uploads
        self._api_port, self._catalogue = next(iter(triton_ports.values())), Catalogue(names)
        self._forwarded_bytes = ByteBudget(settings.max_queue_bytes)
        self._secret = secret

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Listen in a background thread."""
        loop, resources = asyncio.new_event_loop(), contextlib.AsyncExitStack()
        thread = threading.Thread(target=loop.run_forever, name="laya-triton-proxy", daemon=True)
        thread.start()
        try:
            asyncio.run_coroutine_threadsafe(self._start(resources), loop).result()
            yield
        finally:
            asyncio.run_coroutine_threadsafe(resources.aclose(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()

    async def _start(self, resources: contextlib.AsyncExitStack) -> None:
        self._session = await resources.enter_async_context(
            aiohttp.ClientSession(
                # Triton does not stop while a connection to it is open.
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=0.5),
                timeout=aiohttp.ClientTimeout(),
                auto_decompress=False,
                skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            )
        )
        for port, triton_port in self._triton_ports.items():
            handler = partial(self._answer, triton_port)
            server = web.Server(
                handler, handler_cancellation=True, auto_decompress=False, access_log=None
            )
            await (runner := web.ServerRunner(server, shutdown_timeout=5)).setup()
            resources.push_async_callback(runner.cleanup)
            tls = server_tls(self._settings) if triton_port == self._api_port else None
            await web.TCPSite(
                runner, self._settings.grpc_host, port, ssl_context=tls, backlog=1024
            ).start()

    async def _answer(self, triton_port: int, request: web.BaseRequest) -> web.Response:
        incoming, path = HttpRequest(request.headers, _chunks(request)), request.path
        bundles = TritonBundles(
            self._exact_limits, self._catalogue, partial(self._post, triton_port, incoming)
        )
        if triton_port == self._api_port and not path.startswith("/v2"):
            reply = await http.reply(bundles, request.method, path, incoming, http.OWN_ROUTES)
            return web.Response(body=reply.body, status=reply.status, headers=reply.headers)
        if request.method not in ("GET", "POST"):
            return web.json_response({"error": "use GET or POST"}, status=405)
        try:
            headers, body = await self._read(request, incoming)
            reply = await self._send(
                triton_port, request.method, request.rel_url.raw_path, headers, body
            )
            if reply.status == 403:  # Triton's message would name our header, and not the key
                incoming.authorize(self._limits)
            reply = await complete(reply, path, bundles if PASS_HEADER in headers else None)
        except LayaError as error:
            status = 403 if isinstance(error, Unauthorized) else error.http_status  # as Triton does
            return web.json_response({"error": str(error)}, status=status)
        if (request_id := incoming.caller().request_id) and request_id.isascii():
            reply.headers[REQUEST_ID_HEADER] = request_id
        return web.Response(body=reply.body, status=reply.status, headers=reply.headers)

    async def _read(
        self, request: web.BaseRequest, incoming: HttpRequest
    ) -> tuple[dict[str, str], bytes]:
        """Check a request, and return the headers and the uncompressed body to forward."""
        headers = _forwarded(request)
        for name in (PASS_HEADER, "content-encoding", "accept-encoding"):
            headers.pop(name, None)
        try:
            incoming.authorize(self._limits)
            headers[PASS_HEADER] = self._secret
        except Unauthorized:
            if request.method == "POST":  # every such route is restricted
                raise
        body = await incoming.body(self._limits)
        json_text, length = body, headers.pop(JSON_LENGTH, "")
        if length and _INFER_PATH.fullmatch(request.path):  # binary tensors follow the JSON
            json_text = body[: open_inference.json_length(length, len(body))]
            headers[JSON_LENGTH] = str(len(json_text))
        if documents.is_too_deep(json_text, MAX_JSON_DEPTH):
            raise InvalidInput(f"JSON nests deeper than {MAX_JSON_DEPTH} levels")
        if checks_api_keys(self._settings) and _GENERATE_PATH.fullmatch(request.path):
            # On these routes Triton gives the backend no headers, but it passes on other JSON keys.
            key = json.dumps({"Authorization": headers.get("authorization", "")})
            body = body.replace(b"{", f"{key[:-1]},".encode(), 1)
        return headers, body

    async def _post(
        self, port: int, incoming: HttpRequest, path: str, headers: dict[str, str], body: bytes
    ) -> Reply:
        """Call Triton for a request that has been authorised."""
        authority = {"authorization": incoming.headers.get("authorization", "")}
        return await self._send(
            port, "POST", path, headers | authority | {PASS_HEADER: self._secret}, body
        )

    async def _send(
        self, port: int, method: str, path: str, headers: dict[str, str], body: bytes
    ) -> Reply:
        url = URL.build(scheme="http", host="127.0.0.1", port=port, path=path, encoded=True)
        not_serving = Unavailable("Triton is starting or stopping; try again")
        if self.is_paused:
            raise not_serving
        self._forwarded_bytes.acquire(len(body))
        try:
            async with self._session.request(
                method, url, headers=headers, data=body or None, allow_redirects=False
            ) as reply:
                return Reply(await reply.read(), reply.status, _forwarded(reply))
        except aiohttp.ClientError:
            raise not_serving from None
        finally:
            self._forwarded_bytes.release(len(body))


async def _chunks(request: web.BaseRequest) -> AsyncIterator[bytes]:
    if request.headers.get("Expect", "").lower() == "100-continue":
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    async for chunk in request.content.iter_any():
        yield chunk


def _forwarded(message: web.BaseRequest | aiohttp.ClientResponse) -> dict[str, str]:
    """Return the headers that describe a message, without those that describe its connection."""
    headers = {name.lower(): value for name, value in message.headers.items()}
    return {name: value for name, value in headers.items() if name not in _HOP_HEADERS}
