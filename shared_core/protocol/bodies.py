"""What every HTTP route does first: checking the key, and reading a body that may be compressed."""

import sys
import zlib
from collections.abc import AsyncIterable, Mapping
from typing import Any, NamedTuple

from shared_core.api.errors import InvalidInput, show
from shared_core.serving.limits import RequestLimits


class HttpRequest(NamedTuple):
    headers: Mapping[str, str]
    """By their names in lower case."""
    chunks: AsyncIterable[bytes]

    def authorize(self, guard: RequestLimits) -> None:
        scheme, _, key = self.headers.get("authorization", "").partition(" ")
        guard.authorize(key.strip() if scheme.lower() == "bearer" else None)

    async def body(self, guard: RequestLimits) -> bytes:
        """The limit holds both as it is sent and when it is inflated."""
        raw = bytearray()
        async for chunk in self.chunks:
            raw += chunk
            guard.check_size(len(raw))
        encoding = self.headers.get("content-encoding", "").strip().lower()
        return bytes(raw) if encoding in ("", "identity") else _inflated(raw, encoding, guard)


def _inflated(raw: bytearray, encoding: str, guard: RequestLimits) -> bytes:
    inflater: Any
    failure: type[Exception]
    if encoding == "zstd":
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
        inflater, failure = zstd.ZstdDecompressor(), zstd.ZstdError
    elif encoding in ("gzip", "deflate"):
        inflater, failure = zlib.decompressobj(zlib.MAX_WBITS | 32), zlib.error  # either header
    else:
        raise InvalidInput(f"Content-Encoding is {show(encoding)}; expected zstd, gzip or deflate")
    try:
        body: bytes = inflater.decompress(raw, guard.settings.max_request_bytes + 1)
    except failure as error:
        raise InvalidInput(f"the body is not {encoding}: {error}") from None
    guard.check_size(len(body))
    if not inflater.eof or inflater.unused_data:
        raise InvalidInput(f"the body is not one whole {encoding} stream")
    return body
