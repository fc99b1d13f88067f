"""The request checks that need no bundle: the API key and the size limits."""

import hmac

from shared_core.api.errors import Unauthorized, too_large
from shared_core.api.settings import Settings


class RequestLimits:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def authorize(self, key: str | None) -> None:
        """Raise `Unauthorized` if the server has an API key and `key` differs from it."""
        expected = self.settings.api_key
        if expected and not hmac.compare_digest(
            (key or "").encode(errors="replace"), expected.encode()
        ):
            raise Unauthorized(
                "the API key is absent or wrong; send it as triton-grpc-protocol-api-key on gRPC, "
                "and as a Bearer token on HTTP"
            )

    def check_size(self, size: int) -> None:
        """Raise `InvalidInput` if `size` bytes is more than `max_request_bytes`."""
        if size > (limit := self.settings.max_request_bytes):
            raise too_large(f"the request is over {limit:,} bytes (max_request_bytes); split it")

    def check_rows(self, rows: int) -> None:
        """Raise `InvalidInput` if `rows` is more than `max_records`."""
        if rows > (limit := self.settings.max_records):
            raise too_large(f"{rows:,} records is over {limit:,} a request (max_records); split it")
