"""Which server a client tries next, and when. Asking twice is safe: a record counts once."""

import itertools
import random
import time
from collections.abc import Sequence

from shared_core.api.errors import DeadlineExceeded, LayaError, Overloaded, Unavailable

FIRST_PAUSE = 0.04
LONGEST_PAUSE = 1.0
SHUNNED_SECONDS = 1.0


class Servers:
    """Takes addresses in turn, passing over those that have just failed while there are others."""

    def __init__(self, addresses: Sequence[str], retries: int) -> None:
        if not addresses or retries < 0:
            raise ValueError("give at least one address, and retries of 0 or more")
        self.retries = retries
        self._failed_at = dict.fromkeys(addresses, -float("inf"))
        self._turns = itertools.count(random.randrange(len(addresses)))

    def well(self) -> list[str]:
        since = time.monotonic() - SHUNNED_SECONDS
        return [address for address, at in self._failed_at.items() if at < since]

    def pick(self) -> str:
        if well := self.well():
            return well[next(self._turns) % len(well)]
        return min(self._failed_at, key=self._failed_at.__getitem__)

    def shun(self, address: str) -> None:
        self._failed_at[address] = time.monotonic()


class Attempts:
    """Those of one call."""

    def __init__(self, servers: Servers, timeout: float | None) -> None:
        self._servers = servers
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._failures = 0
        self.address = ""

    def next(self) -> tuple[str, float | None]:
        """An address, and the time that is left."""
        self.address = self._servers.pick()
        return self.address, self._deadline and max(self._deadline - time.monotonic(), 0)

    def pause_after(self, error: LayaError) -> float:
        """The seconds to wait before the next attempt. Raises the error, if there is to be none."""
        if not isinstance(error, Overloaded | Unavailable):
            raise error from None
        self._servers.shun(self.address)
        longest = min(FIRST_PAUSE * 2**self._failures, LONGEST_PAUSE)
        pause = 0.0 if self._servers.well() else random.uniform(longest / 2, longest)
        self._failures += 1
        is_late = self._deadline is not None and time.monotonic() + pause >= self._deadline
        if is_late or self._failures > self._servers.retries or isinstance(error, DeadlineExceeded):
            raise error from None
        return pause
