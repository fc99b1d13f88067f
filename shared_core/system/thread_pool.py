"""A thread pool that keeps working in a forked child."""

import contextlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from shared_core.system import forks

Item = TypeVar("Item")
Result = TypeVar("Result")


class ThreadPool:
    """Offers `ThreadPoolExecutor.submit`. A fork loses the threads, so a child gets a new pool."""

    def __init__(self, name: str, threads: int) -> None:
        self._name, self._threads = name, threads
        self._create()
        forks.reset_in_child(self._create)

    def _create(self) -> None:
        self.submit = ThreadPoolExecutor(self._threads, self._name).submit

    def share(
        self, function: Callable[[Item], Result], items: Iterable[Item], threads: int
    ) -> list[Result]:
        """Call `function` on each item, on this thread and up to `threads - 1` of the pool's.

        Each thread takes the next item when it is free, so a thread that is late delays nothing.
        The results are in no particular order.
        """
        remaining = iter(items)

        def work() -> list[Result]:
            return [function(item) for item in remaining]

        helpers = []
        with contextlib.suppress(RuntimeError):  # the pool refuses work once Python is exiting
            for _ in range(threads - 1):
                helpers.append(self.submit(work))
        try:
            results = work()
        finally:  # even after an error, no helper may go on writing to the caller's memory
            wait(started := [helper for helper in helpers if not helper.cancel()])
        return results + [result for helper in started for result in helper.result()]
