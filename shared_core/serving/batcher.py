"""Dynamic batching for the platforms that run on asyncio.

There is no timer. A batch is the requests that have already reached the server, so a lone
one goes at once, and batches grow with the load.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from shared_core.api.decision import Decisions
from shared_core.api.errors import LayaError, Overloaded, overloaded
from shared_core.api.settings import Settings
from shared_core.pipeline.request import Request
from shared_core.serving.dispatch import answer_all

SECONDS_ON_THE_LOOP = 0.005
"""A batch likely to take longer goes to a thread. For a shorter one, the hand-over would cost more.
A model that can hang always goes to a thread, so that the loop still answers health checks."""

QUIET_TURNS = 10
"""gRPC takes in one call at a time, over several turns of the loop. An idle turn costs ~2 us."""

ENOUGH_REQUESTS = 8
"""With this many a batch's fixed cost is spread thin, and more turns would idle the callers."""

MOST_EXPLAINING = 2

Waiting = tuple[Request, "asyncio.Future[Decisions | LayaError]"]


class Batcher:
    def __init__(self, settings: Settings, clock: Callable[[], float] = time.perf_counter) -> None:
        self._settings = settings
        self._clock = clock
        self._queue: deque[Waiting] = deque()
        self._queued_rows = 0
        self._explaining = asyncio.Semaphore(MOST_EXPLAINING)
        self._worker: asyncio.Task[None] | None = None
        self._recent_rows, self._recent_seconds = 1.0, SECONDS_ON_THE_LOOP  # sums that decay

    async def submit(self, request: Request) -> Decisions:
        if request.options.explain:
            return await self._explain(request)
        limit = self._settings.max_queue_rows
        if self._queue and self._queued_rows + request.rows > limit:
            request.count(refusal := overloaded(limit))
            raise refusal
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Decisions | LayaError] = loop.create_future()
        self._queue.append((request, future))
        self._queued_rows += request.rows
        if self._worker is None:
            self._worker = loop.create_task(self._work())
        answer = await future
        if isinstance(answer, LayaError):
            raise answer
        return answer

    async def _explain(self, request: Request) -> Decisions:
        """It can take seconds, so no batch waits for it."""
        if self._explaining.locked():
            raise Overloaded("other explanations are being worked out; try again")
        async with self._explaining:
            [answer] = await asyncio.to_thread(answer_all, [request])
        if isinstance(answer, LayaError):
            raise answer
        return answer

    async def _work(self) -> None:
        try:
            while self._queue:
                await self._gather()
                if taken := self._take():
                    answers = await self._run([request for request, _ in taken])
                    for (_, future), answer in zip(taken, answers, strict=True):
                        if not future.done():
                            future.set_result(answer)
        finally:
            self._worker = None

    async def _gather(self) -> None:
        """Let the requests that the server is part-way through reading join this batch."""
        quiet = 0
        while quiet < QUIET_TURNS and len(self._queue) < ENOUGH_REQUESTS:
            before = len(self._queue)
            await asyncio.sleep(0)
            quiet = quiet + 1 if len(self._queue) == before else 0

    def _take(self) -> list[Waiting]:
        """The next batch, less the requests whose callers have gone."""
        taken: list[Waiting] = []
        rows = 0
        while self._queue:
            request, future = self._queue[0]
            if taken and rows + request.rows > self._settings.max_records:
                break
            self._queue.popleft()
            self._queued_rows -= request.rows
            if not future.done():
                taken.append((request, future))
                rows += request.rows
        return taken

    async def _run(self, batch: list[Request]) -> list[Decisions | LayaError]:
        rows = sum(request.rows for request in batch)

        def timed() -> list[Decisions | LayaError]:
            start = self._clock()
            answers = answer_all(batch)
            self._recent_rows = 0.8 * self._recent_rows + max(rows, 1)
            self._recent_seconds = 0.8 * self._recent_seconds + self._clock() - start
            return answers

        may_hang = any(part.pipeline.ladder.may_hang for request in batch for part in request.parts)
        if not may_hang and rows * self._recent_seconds / self._recent_rows < SECONDS_ON_THE_LOOP:
            return timed()
        return await asyncio.to_thread(timed)
