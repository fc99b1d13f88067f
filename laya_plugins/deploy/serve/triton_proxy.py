"""A proxy in front of Triton's HTTP ports, which refuses the bodies that Triton cannot survive.

Triton reads a body of any size before it checks the API key, and deeply nested JSON overflows the
stack of its parser.
"""

import asyncio
import contextlib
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

PASS_HEADER = "laya-plugins-authorized"
"""Carries the secret that opens Triton's restricted routes, for callers with a valid key."""

MAX_JSON_DEPTH = 100
_JSON_LENGTH = "Inference-Header-Content-Length"
_INFER_PATH = re.compile(r"/v2/models/[^/\0]+(/versions/\d+)?/infer")
_HOP_HEADERS = {"connection", "content-length", "expect", "keep-alive", "transfer-encoding"}


class TritonProxy:
    """Forwards each request that passes the checks to a loopback port of Triton."""

    def __init__(self, settings: Settings, secret: str) -> None:
        self._limits = RequestLimits(
            msgspec.structs.replace(settings, max_request_bytes=transport_limit(settings))
        )
        self._forwarded_bytes = ByteBudget(settings.max_queue_bytes)
        self._secret = secret

    @contextlib.contextmanager
    def listening(self, host: str, triton_ports: Mapping[int, int]) -> Iterator[None]:
        """Listen in a background thread. `triton_ports` maps each of our ports to Triton's."""
        loop, resources = asyncio.new_event_loop(), contextlib.AsyncExitStack()
        thread = threading.Thread(target=loop.run_forever, name="laya-triton-proxy", daemon=True)
        thread.start()
        try:
            start = self._start(resources, host, triton_ports)
            asyncio.run_coroutine_threadsafe(start, loop).result()
            yield
        finally:
            asyncio.run_coroutine_threadsafe(resources.aclose(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()

    async def _start(
        self, resources: contextlib.AsyncExitStack, host: str, triton_ports: Mapping[int, int]
    ) -> None:
        self._session = await resources.enter_async_context(
            aiohttp.ClientSession(
                # Triton does not stop while a connection to it is open.
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=0.5),
                timeout=aiohttp.ClientTimeout(),
                auto_decompress=False,
                skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            )
        )
        for port, triton_port in triton_ports.items():
            handler = partial(self._answer, triton_port)
            server = web.Server(
                handler, handler_cancellation=True, auto_decompress=False, access_log=None
            )
            await (runner := web.ServerRunner(server, shutdown_timeout=5)).setup()
            resources.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, host, port, backlog=1024).start()

    async def _answer(self, triton_port: int, request: web.BaseRequest) -> web.Response:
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
        return headers, body

    async def _forward(
        self, port: int, request: web.BaseRequest, headers: dict[str, str], body: bytes
    ) -> web.Response:
        url = URL.build(
            scheme="http", host="127.0.0.1", port=port, path=request.rel_url.raw_path, encoded=True
        )
        try:
            async with self._session.request(
                request.method, url, headers=headers, data=body or None, allow_redirects=False
            ) as reply:
                content = await reply.read()
        except aiohttp.ClientError:
            raise Unavailable("Triton is starting or stopping; try again") from None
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
