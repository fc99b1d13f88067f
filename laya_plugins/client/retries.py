"""Chooses which server a client tries next, and how long it waits first.

Retrying is safe, because a window counts a repeated record only once.
"""

import itertools
import random
import time
from collections.abc import Sequence

from shared_core.api.errors import DeadlineExceeded, LayaError, Overloaded, Unavailable

INITIAL_BACKOFF_SECONDS = 0.04
MAX_BACKOFF_SECONDS = 1.0
FAILURE_COOLDOWN_SECONDS = 1.0


class ServerPool:
    """Picks addresses round-robin, skipping those that failed recently unless all of them did."""

    def __init__(self, addresses: Sequence[str], retries: int) -> None:
        if not addresses or retries < 0:
            raise ValueError("give at least one address, and retries of 0 or more")
        self.retries = retries
        self._failed_at = dict.fromkeys(addresses, -float("inf"))
        self._round_robin = itertools.count(random.randrange(len(addresses)))

    def healthy(self) -> list[str]:
        """Return the addresses that have not failed within the cooldown."""
        cutoff = time.monotonic() - FAILURE_COOLDOWN_SECONDS
        return [address for address, failed_at in self._failed_at.items() if failed_at < cutoff]

    def pick(self) -> str:
        """Return the next healthy address, or else the one whose last failure is oldest."""
        if healthy := self.healthy():
            return healthy[next(self._round_robin) % len(healthy)]
        return min(self._failed_at, key=self._failed_at.__getitem__)

    def mark_failed(self, address: str) -> None:
        self._failed_at[address] = time.monotonic()


class RetryState:
    """The deadline and failure count of one call, across its attempts."""

    def __init__(self, servers: ServerPool, timeout: float | None) -> None:
        self._servers = servers
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._failures = 0
        self.address = ""

    def next_attempt(self) -> tuple[str, float | None]:
        """Return the address to try, and the seconds left until the deadline."""
        self.address = self._servers.pick()
        return self.address, self._deadline and max(self._deadline - time.monotonic(), 0)

    def backoff_after(self, error: LayaError) -> float:
        """Return the seconds to wait before retrying, or raise `error` if it is not retried."""
        if not isinstance(error, Overloaded | Unavailable):
            raise error from None
        self._servers.mark_failed(self.address)
        max_backoff = min(INITIAL_BACKOFF_SECONDS * 2**self._failures, MAX_BACKOFF_SECONDS)
        backoff = 0.0 if self._servers.healthy() else random.uniform(max_backoff / 2, max_backoff)
        self._failures += 1
        past_deadline = self._deadline is not None and time.monotonic() + backoff >= self._deadline
        if (
            past_deadline
            or self._failures > self._servers.retries
            or isinstance(error, DeadlineExceeded)
        ):
            raise error from None
        return backoff
