"""Dynamic batching for the platforms that run on asyncio.

There is no timer. A batch consists of the requests that have already reached the server, so a
single request runs at once, and batches grow with the load.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from shared_core.api.decision import Decisions
from shared_core.api.errors import LayaError, Overloaded, overloaded
from shared_core.api.settings import Settings
from shared_core.pipeline.request import Request
from shared_core.serving import instrumentation
from shared_core.serving.dispatch import answer_all
from shared_core.serving.lanes import LANES, lane_of
from shared_core.serving.limits import ByteBudget

MAX_INLINE_SECONDS = 0.005
"""A batch that is expected to take longer than this runs in a thread. A shorter one runs on the
event loop, because the thread switch would cost more than it saves. A batch that can hang, in
its model or on Redis, or that asks for reasons, always runs in a thread, so that the loop
still answers health checks."""

MAX_IDLE_ITERATIONS = 10
"""A batch starts after this many event loop iterations without a new request. gRPC reads one call
at a time, over several iterations. An idle iteration costs about 2 us."""

TARGET_BATCH_REQUESTS = 8
"""A batch starts as soon as this many requests are queued. Its fixed cost per request is then
small, and waiting for more would leave the callers idle."""

MAX_CONCURRENT_EXPLANATIONS = 2

QueuedRequest = tuple[Request, "asyncio.Future[Decisions | LayaError]"]


@dataclass
class _Lane:
    queue: deque[QueuedRequest] = field(default_factory=deque)
    worker: "asyncio.Task[None] | None" = None
    # Exponentially decaying sums, whose ratio estimates the time per row.
    recent_rows: float = 1.0
    recent_seconds: float = MAX_INLINE_SECONDS


class Batcher:
    """Queues concurrent requests and decides them in batches, one at a time in each lane."""

    def __init__(self, settings: Settings, clock: Callable[[], float] = time.perf_counter) -> None:
        self._settings = settings
        self._clock = clock
        self._lanes = [_Lane() for _ in range(LANES)]
        self._queued_rows = 0
        self._held_bytes = ByteBudget(settings.max_queue_bytes)
        self._explanation_slots = asyncio.Semaphore(MAX_CONCURRENT_EXPLANATIONS)

    async def submit(self, request: Request) -> Decisions:
        """Queue a request and return its decisions.

        Raises:
            Overloaded: The queue is full, or too many explanations are in progress.
            LayaError: This request failed. Others in its batch are not affected.
        """
        if request.options.explain:
            return await self._explain(request)
        limit, lane = self._settings.max_queue_rows, self._lanes[lane_of(request)]
        try:
            if self._queued_rows and self._queued_rows + request.rows > limit:
                raise overloaded(limit)
            self._held_bytes.acquire(request.size)
        except Overloaded as error:
            instrumentation.record(request, error)
            raise
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Decisions | LayaError] = loop.create_future()
        lane.queue.append((request, future))
        self._queued_rows += request.rows
        if lane.worker is None:
            lane.worker = loop.create_task(self._drain_queue(lane))
        answer = await future
        if isinstance(answer, LayaError):
            raise answer
        return answer

    async def _explain(self, request: Request) -> Decisions:
        """Explain outside the queue, because it can take seconds and would delay every batch."""
        if self._explanation_slots.locked():
            raise Overloaded("too many explanations are in progress; try again")
        async with self._explanation_slots:
            [answer] = await asyncio.to_thread(answer_all, [request])
        if isinstance(answer, LayaError):
            raise answer
        return answer

    async def _drain_queue(self, lane: _Lane) -> None:
        try:
            while lane.queue:
                await self._wait_for_arrivals(lane)
                if batch := self._take_batch(lane):
                    answers = await self._run_batch(lane, [request for request, _ in batch])
                    for (request, future), answer in zip(batch, answers, strict=True):
                        self._held_bytes.release(request.size)
                        if not future.done():
                            future.set_result(answer)
        finally:
            lane.worker = None

    async def _wait_for_arrivals(self, lane: _Lane) -> None:
        """Let the requests that the server is part-way through reading join this batch."""
        idle_iterations = 0
        while idle_iterations < MAX_IDLE_ITERATIONS and len(lane.queue) < TARGET_BATCH_REQUESTS:
            queued_before = len(lane.queue)
            await asyncio.sleep(0)
            idle_iterations = idle_iterations + 1 if len(lane.queue) == queued_before else 0

    def _take_batch(self, lane: _Lane) -> list[QueuedRequest]:
        """Remove the next batch from the queue, dropping requests whose callers have cancelled."""
        batch: list[QueuedRequest] = []
        rows = size = 0
        max_rows, max_size = self._settings.max_records, self._settings.max_request_bytes
        while lane.queue:
            request, future = lane.queue[0]
            if batch and (rows + request.rows > max_rows or size + request.size > max_size):
                break
            lane.queue.popleft()
            self._queued_rows -= request.rows
            if future.done():
                self._held_bytes.release(request.size)
            else:
                batch.append((request, future))
                rows, size = rows + request.rows, size + request.size
        return batch

    async def _run_batch(self, lane: _Lane, batch: list[Request]) -> list[Decisions | LayaError]:
        rows = sum(request.rows for request in batch)

        def run_and_time() -> list[Decisions | LayaError]:
            start = self._clock()
            answers = answer_all(batch)
            lane.recent_rows = 0.8 * lane.recent_rows + max(rows, 1)
            lane.recent_seconds = 0.8 * lane.recent_seconds + self._clock() - start
            return answers

        may_be_slow = any(
            request.options.reasons or part.pipeline.may_hang(rows)
            for request in batch
            for part in request.parts
        )
        if not may_be_slow and rows * lane.recent_seconds / lane.recent_rows < MAX_INLINE_SECONDS:
            return run_and_time()
        return await asyncio.to_thread(run_and_time)
