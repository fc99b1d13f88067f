"""The API keys that a server accepts: those in its settings, and those in a file."""

import hmac
import logging
import re
import time
from collections.abc import Callable
from pathlib import Path

from shared_core.api.errors import BundleError, Unauthorized
from shared_core.api.settings import Settings

log = logging.getLogger("laya_plugins")

REREAD_SECONDS = 1.0


class ApiKeys:
    """Checks callers' keys. The key file is read again at most every `REREAD_SECONDS`.

    Raises:
        BundleError: The key file cannot be read, or holds no key.
    """

    def __init__(self, settings: Settings, clock: Callable[[], float] = time.monotonic) -> None:
        self._fixed_keys = [key.encode() for key in (settings.api_key or "").split()]
        self._file = Path(settings.api_key_file) if settings.api_key_file else None
        self._clock, self._read_at, self._last_problem = clock, clock(), ""
        self._keys = self._fixed_keys + (_read_keys(self._file) if self._file else [])
        self.is_required = bool(self._keys)

    def authorize(self, key: str | None) -> None:
        """Raise `Unauthorized` if the server has API keys and `key` is none of them."""
        if not self.is_required:
            return
        if self._file and self._clock() - self._read_at >= REREAD_SECONDS:
            self._reread(self._file)
        sent = (key or "").encode(errors="replace")
        if not sum(hmac.compare_digest(sent, accepted) for accepted in self._keys):
            raise Unauthorized(
                "the API key is absent or wrong; send it as triton-grpc-protocol-api-key on gRPC, "
                "and as a Bearer token on HTTP"
            )

    def _reread(self, file: Path) -> None:
        """A file that is empty or absent may be half written, so it does not revoke any key."""
        self._read_at = self._clock()
        try:
            keys, self._last_problem = self._fixed_keys + _read_keys(file), ""
        except BundleError as error:
            if error.message != self._last_problem:
                log.error("the earlier API keys stay in use: %s", error.message)
            self._last_problem = error.message
            return
        if keys != self._keys:
            log.warning("%s has changed, and %d API key(s) are now accepted", file, len(keys))
        self._keys = keys


def bearer_token(authorization: str) -> str | None:
    """Return the token in the value of an HTTP `Authorization` header, if it has one."""
    scheme, _, token = authorization.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


def _read_keys(file: Path) -> list[bytes]:
    place = f"setting api_key_file: {file}"
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise BundleError(f"{place} cannot be read ({error.strerror})") from None
    except UnicodeError:
        raise BundleError(f"{place} is not UTF-8; save it as UTF-8") from None
    keys = []
    for number, line in enumerate(lines, 1):
        key = re.sub(r"(^|\s)#.*", "", line).strip()
        if not re.fullmatch("[!-~]*", key):  # not quoted, because it is a secret
            raise BundleError(f"{place}:{number}: write one key a line, in ASCII without spaces")
        keys += [key.encode()] if key else []
    if not keys:
        raise BundleError(f"{place} holds no key; write one key a line")
    return keys
