"""An incoming HTTP request: its API key, and its body, which may be compressed."""

import sys
import zlib
from collections.abc import AsyncIterable, Mapping
from typing import Any, NamedTuple

from shared_core.api.errors import InvalidInput, show
from shared_core.serving.api_keys import bearer_token
from shared_core.serving.limits import SMALL_REQUEST_BYTES, RequestLimits


class HttpRequest(NamedTuple):
    headers: Mapping[str, str]
    """Keyed by lower-case header name."""
    chunks: AsyncIterable[bytes]

    def authorize(self, limits: RequestLimits) -> None:
        """Raise `Unauthorized` if the server has an API key and the Bearer token is not one."""
        limits.authorize(bearer_token(self.headers.get("authorization", "")))

    async def body(self, limits: RequestLimits) -> bytes:
        """Read and decompress the body.

        Raises:
            InvalidInput: The body is too large, before or after decompression, or is corrupt.
            Overloaded: Too many large bodies are arriving at once.
        """
        declared = self.headers.get("content-length", "")
        size = int(declared) if declared.isdecimal() and len(declared) < 20 else None
        limits.check_size(size or 0)
        # Room is reserved for the whole body, so that uploads cannot each stall half way. Small
        # bodies need none, so that slow uploads cannot keep them out.
        raw, reserved = bytearray(), 0
        try:
            async for chunk in self.chunks:
                raw += chunk
                limits.check_size(len(raw))
                if len(raw) > SMALL_REQUEST_BYTES and not reserved:
                    limits.uploads.acquire(expected := size or limits.settings.max_request_bytes)
                    reserved = expected
        finally:
            limits.uploads.release(reserved)
        encoding = self.headers.get("content-encoding", "").strip().lower()
        return bytes(raw) if encoding in ("", "identity") else _decompress(raw, encoding, limits)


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
