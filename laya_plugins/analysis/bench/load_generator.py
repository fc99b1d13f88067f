"""Open-loop and closed-loop load generators, which time each request."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shared_core.api.errors import LayaError
from shared_core.toolkit.batches import Floats

MAX_IN_FLIGHT = 4096
NOT_SENT = "not sent: too far behind"


@dataclass
class LoadResult:
    """The duration, latencies and errors of one load run."""

    seconds: float = 0.0
    latencies: list[float] = field(default_factory=list)
    """Seconds for each answered request, measured from its scheduled send time."""
    errors: Counter[str] = field(default_factory=Counter)

    def summary(self, records_per_request: int) -> dict[str, Any]:
        """Return the request counts, throughput and latency percentiles."""
        levels = {"p50_ms": 0.5, "p99_ms": 0.99, "p99.9_ms": 0.999, "max_ms": 1.0}
        answered = len(self.latencies)
        return {
            "requests": answered + self.errors.total(),
            "errors": self.errors.total(),
            "requests_a_second": answered / self.seconds,
            "records_a_second": answered * records_per_request / self.seconds,
            **{
                name: 1e3 * float(np.quantile(self.latencies, level)) if answered else None
                for name, level in levels.items()
            },
            "errors_by_kind": dict(self.errors),
        }


def arrivals(rate: float, seconds: float, burst: float, random: np.random.Generator) -> Floats:
    """Return Poisson arrival times, in seconds, at a mean of `rate` requests a second.

    The first tenth of each second is `burst` times as busy as the rest.
    """
    times = np.sort(random.uniform(0, seconds, max(1, round(rate * seconds))))
    share = burst / (burst + 9)
    whole, part = np.divmod(times, 1)
    return np.array(whole + np.interp(part, (0, share, 1), (0, 0.1, 1)))


def run_open_loop(send: Callable[[int], object], times: Floats) -> LoadResult:
    """Open loop: call `send` at each of `times`, in this thread, so a slow call delays the next."""
    tally, start = LoadResult(), time.perf_counter()
    for number, due in enumerate((start + times).tolist()):
        if (wait := due - time.perf_counter()) < -max(times[-1], 1):
            tally.errors[NOT_SENT] = len(times) - number
            break
        if wait > 0.002:
            time.sleep(wait - 0.002)
        while time.perf_counter() < due:  # spin, because sleep is too coarse for microseconds
            pass
        _timed_send(send, number, due, tally)
    tally.seconds = time.perf_counter() - start
    return tally


def run_closed_loop(send: Callable[[int], object], threads: int, seconds: float) -> LoadResult:
    """Closed loop: each thread calls `send` again as soon as its previous call returns."""
    tally, start, numbers = LoadResult(), time.perf_counter(), itertools.count()

    def caller(_: int) -> None:
        while (now := time.perf_counter()) < start + seconds and not tally.seconds:
            _timed_send(send, next(numbers), now, tally)

    with ThreadPoolExecutor(threads) as pool:
        try:
            list(pool.map(caller, range(threads)))
        finally:  # setting `seconds` also stops the callers after an interrupt
            tally.seconds = time.perf_counter() - start
    return tally


def _timed_send(send: Callable[[int], object], number: int, due: float, tally: LoadResult) -> None:
    try:
        send(number)
    except LayaError as error:
        tally.errors[type(error).__name__] += 1
    else:
        tally.latencies.append(time.perf_counter() - due)


async def run_open_loop_async(
    send: Callable[[int], Awaitable[object]], times: Floats
) -> LoadResult:
    """Open loop: send each request at its scheduled time, without waiting for earlier ones."""
    tally, start = LoadResult(), time.perf_counter()
    in_flight: set[asyncio.Task[None]] = set()
    for number, due in enumerate((start + times).tolist()):
        await asyncio.sleep(max(due - time.perf_counter(), 0))
        if len(in_flight) >= MAX_IN_FLIGHT:
            tally.errors[NOT_SENT] += 1
            continue
        in_flight.add(task := asyncio.create_task(_timed_send_async(send, number, due, tally)))
        task.add_done_callback(in_flight.discard)
    await asyncio.gather(*in_flight)
    tally.seconds = time.perf_counter() - start
    return tally


async def run_closed_loop_async(
    send: Callable[[int], Awaitable[object]], callers: int, seconds: float
) -> LoadResult:
    """Closed loop: each caller sends its next request as soon as the previous one is answered."""
    tally, start, numbers = LoadResult(), time.perf_counter(), itertools.count()

    async def caller() -> None:
        while (now := time.perf_counter()) < start + seconds:
            await _timed_send_async(send, next(numbers), now, tally)

    await asyncio.gather(*(caller() for _ in range(callers)))
    tally.seconds = time.perf_counter() - start
    return tally


async def _timed_send_async(
    send: Callable[[int], Awaitable[object]], number: int, due: float, tally: LoadResult
) -> None:
    try:
        await send(number)
    except LayaError as error:
        tally.errors[type(error).__name__] += 1
    else:
        tally.latencies.append(time.perf_counter() - due)
