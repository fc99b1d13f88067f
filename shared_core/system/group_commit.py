"""Group commit: the work of concurrent callers is joined, and one of them does it for all."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from shared_core.api.errors import Overloaded

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(slots=True)
class _Call(Generic[Item, Result]):
    items: Sequence[Item]
    results: list[Result] | None = None
    is_taken: bool = False


class GroupCommit(Generic[Item, Result]):
    """Runs one commit at a time. Calls that arrive meanwhile are joined into the next one.

    Args:
        max_waiting: The most items that may wait for the next commit. One call always fits.
    """

    def __init__(self, max_waiting: int) -> None:
        self._max_waiting = max_waiting
        self._waiting: deque[_Call[Item, Result]] = deque()
        self._lock = threading.RLock()  # a signal handler may close the runtime during a commit

    def submit(
        self, items: Sequence[Item], commit: Callable[[list[Item]], list[Result] | None]
    ) -> list[Result] | None:
        """Return a result for each item, or None if the commit that they were part of failed.

        Args:
            items: This caller's work.
            commit: Called with the items of all waiting callers, if it is this caller's turn.

        Raises:
            Overloaded: Too many items are waiting. None of these was committed.
        """
        waiting_count = sum(len(call.items) for call in self._waiting.copy())
        if items and waiting_count and waiting_count + len(items) > self._max_waiting:
            raise Overloaded(
                f"over {self._max_waiting:,} events are waiting for Redis (max_queue_rows); "
                "try again"
            )
        call: _Call[Item, Result] = _Call(items)
        self._waiting.append(call)
        with self._lock:
            if not call.is_taken:
                self._commit_waiting(commit)
        return call.results

    def _commit_waiting(self, commit: Callable[[list[Item]], list[Result] | None]) -> None:
        calls = []
        while self._waiting:
            calls.append(call := self._waiting.popleft())
            call.is_taken = True
        results, end = commit([item for call in calls for item in call.items]), 0
        if results is not None:
            for call in calls:
                start, end = end, end + len(call.items)
                call.results = results[start:end]
