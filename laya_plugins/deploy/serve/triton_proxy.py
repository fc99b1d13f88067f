"""A proxy in front of Triton's HTTP ports, which refuses the bodies that Triton cannot survive.

Triton reads a body of any size before it checks the API key, and deeply nested JSON overflows the
stack of its parser.
"""

import asyncio
import contextlib
import json
import re
import threading
from collections.abc import AsyncIterator, Iterator, Mapping
from functools import partial

import aiohttp
import msgspec
from aiohttp import web
from yarl import URL

from shared_core.api.errors import InvalidInput, LayaError, Unauthorized, Unavailable
from shared_core.api.settings import Settings
from shared_core.toolkit.wire import (
    ByteBudget,
    HttpRequest,
    RequestLimits,
    documents,
    transport_limit,
)
from triton_backend.model import checks_api_keys

PASS_HEADER = "laya-plugins-authorized"
"""Carries the secret that opens Triton's restricted routes, for callers with a valid key."""

MAX_JSON_DEPTH = 100
_JSON_LENGTH = "Inference-Header-Content-Length"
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
    """Forwards each request that passes the checks. `triton_ports` maps our ports to Triton's."""

    def __init__(self, settings: Settings, triton_ports: Mapping[int, int], secret: str) -> None:
        self.is_paused = False
        self._settings, self._triton_ports = settings, triton_ports
        self._limits = _TransportLimits(settings)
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
            await web.TCPSite(runner, self._settings.grpc_host, port, backlog=1024).start()

    async def _answer(self, triton_port: int, request: web.BaseRequest) -> web.Response:
        if request.method not in ("GET", "POST"):
            return web.json_response({"error": "use GET or POST"}, status=405)
        try:
            headers, body = await self._read(request)
            self._forwarded_bytes.acquire(len(body))
            try:
                return await self._forward(triton_port, request, headers, body)
            finally:
                self._forwarded_bytes.release(len(body))
        except LayaError as error:
            status = 403 if isinstance(error, Unauthorized) else error.http_status  # as Triton does
            return web.json_response({"error": str(error)}, status=status)

    async def _read(self, request: web.BaseRequest) -> tuple[dict[str, str], bytes]:
        """Check a request, and return the headers and the uncompressed body to forward."""
        incoming, headers = HttpRequest(request.headers, _chunks(request)), _forwarded(request)
        try:
            incoming.authorize(self._limits)
            headers[PASS_HEADER] = self._secret
        except Unauthorized:
            if request.method == "POST":  # every such route is restricted
                raise
        body = await incoming.body(self._limits)
        headers.pop("content-encoding", None)
        json_text, length = body, headers.pop(_JSON_LENGTH.lower(), "")
        if length and _INFER_PATH.fullmatch(request.path):  # binary tensors follow the JSON
            if not re.fullmatch("[0-9]{1,10}", length) or int(length) > len(body):
                raise InvalidInput(f"{_JSON_LENGTH} must be the size of the body's JSON part")
            json_text, headers[_JSON_LENGTH] = body[: int(length)], str(int(length))
        if documents.is_too_deep(json_text, MAX_JSON_DEPTH):
            raise InvalidInput(f"JSON nests deeper than {MAX_JSON_DEPTH} levels")
        if checks_api_keys(self._settings) and _GENERATE_PATH.fullmatch(request.path):
            # On these routes Triton gives the backend no headers, but it passes on other JSON keys.
            key = json.dumps({"Authorization": headers.get("authorization", "")})
            body = body.replace(b"{", f"{key[:-1]},".encode(), 1)
        return headers, body

    async def _forward(
        self, port: int, request: web.BaseRequest, headers: dict[str, str], body: bytes
    ) -> web.Response:
        url = URL.build(
            scheme="http", host="127.0.0.1", port=port, path=request.rel_url.raw_path, encoded=True
        )
        not_serving = Unavailable("Triton is starting or stopping; try again")
        if self.is_paused:
            raise not_serving
        try:
            async with self._session.request(
                request.method, url, headers=headers, data=body or None, allow_redirects=False
            ) as reply:
                content = await reply.read()
        except aiohttp.ClientError:
            raise not_serving from None
        if reply.status == 403:  # Triton's message would name our header, and not the key
            HttpRequest(request.headers, _chunks(request)).authorize(self._limits)
        return web.Response(body=content, status=reply.status, headers=_forwarded(reply))


async def _chunks(request: web.BaseRequest) -> AsyncIterator[bytes]:
    if request.headers.get("Expect", "").lower() == "100-continue":
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    async for chunk in request.content.iter_any():
        yield chunk


def _forwarded(message: web.BaseRequest | aiohttp.ClientResponse) -> dict[str, str]:
    """Return the headers that describe a message, without those that describe its connection."""
    headers = {name.lower(): value for name, value in message.headers.items()}
    return {name: value for name, value in headers.items() if name not in _HOP_HEADERS}
