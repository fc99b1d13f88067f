"""An HTTP request, with its API key and a body that may be compressed, and its reply."""

import asyncio
import sys
import zlib
from collections.abc import AsyncIterable, Mapping
from typing import Any, NamedTuple

from shared_core.api.errors import InvalidInput, Unavailable, show
from shared_core.api.options import Caller
from shared_core.serving.api_keys import bearer_token
from shared_core.serving.limits import SMALL_REQUEST_BYTES, RequestLimits

UPLOAD_SECONDS = 60
REQUEST_ID_HEADER = "x-request-id"


class Reply(NamedTuple):
    body: bytes
    status: int
    headers: dict[str, str]


class HttpRequest(NamedTuple):
    headers: Mapping[str, str]
    """Keyed by lower-case header name."""
    chunks: AsyncIterable[bytes]

    def caller(self, request_id: str = "") -> Caller:
        """Return the caller's ids. One that the body gave replaces that of the header."""
        return Caller.of(request_id or self.headers.get(REQUEST_ID_HEADER, ""), self.headers)

    def authorize(self, limits: RequestLimits) -> None:
        """Raise `Unauthorized` if the server has an API key and the Bearer token is not one."""
        limits.authorize(bearer_token(self.headers.get("authorization", "")))

    async def body(self, limits: RequestLimits) -> bytes:
        """Read and decompress the body.

        Raises:
            InvalidInput: The body is too large, before or after decompression, or is corrupt.
            Overloaded: Too many large bodies are arriving at once.
            Unavailable: A large body arrives too slowly.
        """
        declared = self.headers.get("content-length", "")
        size = int(declared) if declared.isdecimal() and len(declared) < 20 else 0
        limits.check_size(size)
        raw = await self._read(limits, size)
        encoding = self.headers.get("content-encoding", "").strip().lower()
        return bytes(raw) if encoding in ("", "identity") else _decompress(raw, encoding, limits)

    async def _read(self, limits: RequestLimits, declared_size: int) -> bytearray:
        """A large body reserves its declared size, so that uploads do not all fail half way.

        A small body reserves nothing, so that slow uploads cannot keep it out.
        """
        raw, reserved = bytearray(), 0
        try:
            async with asyncio.timeout(None) as timeout:
                async for chunk in self.chunks:
                    raw += chunk
                    limits.check_size(len(raw))
                    if len(raw) > max(SMALL_REQUEST_BYTES, reserved):
                        if not reserved:
                            timeout.reschedule(asyncio.get_running_loop().time() + UPLOAD_SECONDS)
                        limits.uploads.release(reserved)
                        reserved, needed = 0, max(declared_size, len(raw))
                        limits.uploads.acquire(needed)
                        reserved = needed
        except TimeoutError:
            raise Unavailable(f"the body did not arrive in {UPLOAD_SECONDS} s; try again") from None
        finally:
            limits.uploads.release(reserved)
        return raw


def _decompress(raw: bytearray, encoding: str, limits: RequestLimits) -> bytes:
    decompressor: Any
    error_type: type[Exception]
    if encoding == "zstd":
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
        decompressor, error_type = zstd.ZstdDecompressor(), zstd.ZstdError
    elif encoding in ("gzip", "deflate"):
        # The 32 makes zlib accept both the gzip and the zlib header.
        decompressor, error_type = zlib.decompressobj(zlib.MAX_WBITS | 32), zlib.error
    else:
        raise InvalidInput(f"Content-Encoding is {show(encoding)}; expected zstd, gzip or deflate")
    try:
        body: bytes = decompressor.decompress(raw, limits.settings.max_request_bytes + 1)
    except error_type as error:
        raise InvalidInput(f"the body is not {encoding}: {error}") from None
    limits.check_size(len(body))
    if not decompressor.eof or decompressor.unused_data:
        raise InvalidInput(f"the body's {encoding} stream is truncated or has data after it")
    return body
