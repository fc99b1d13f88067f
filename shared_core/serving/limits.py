"""The request checks that need no bundle: the API key and the size limits."""

from shared_core.api.errors import overloaded, too_large
from shared_core.api.settings import Settings
from shared_core.serving.api_keys import ApiKeys

SMALL_REQUEST_BYTES = 256 * 1024
"""A request up to this size cannot take much memory, so it skips the checks that cost time."""


class RequestLimits:
    """One server's limits. Raises `BundleError` if its file of API keys cannot be read."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        keys = ApiKeys(settings)
        self.authorize, self.needs_key = keys.authorize, keys.is_required
        self.uploads = ByteBudget(settings.max_queue_bytes)
        """The HTTP bodies that are still arriving."""

    def check_size(self, size: int) -> None:
        """Raise `InvalidInput` if `size` bytes is more than `max_request_bytes`."""
        if size > (limit := self.settings.max_request_bytes):
            raise too_large(f"the request is over {limit:,} bytes (max_request_bytes); split it")

    def check_rows(self, rows: int) -> None:
        """Raise `InvalidInput` if `rows` is more than `max_records`."""
        if rows > (limit := self.settings.max_records):
            raise too_large(f"{rows:,} records is over {limit:,} a request (max_records); split it")


class ByteBudget:
    """Counts the bytes that concurrent requests hold. Use it from one thread."""

    def __init__(self, limit: int) -> None:
        self._limit, self._held = limit, 0

    def acquire(self, size: int) -> None:
        """Count a request's bytes, or raise `Overloaded`. A lone request always fits."""
        if self._held and self._held + size > self._limit:
            raise overloaded(self._limit, "bytes")
        self._held += size

    def release(self, size: int) -> None:
        self._held -= size


def transport_limit(settings: Settings) -> int:
    """Return the message size above which a platform should refuse a request unread.

    It is twice our own limit, so that a request that is slightly too large gets our clearer error.
    """
    return min(2 * settings.max_request_bytes + 4096, 2**31 - 1)
