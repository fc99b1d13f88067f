"""Group commit: the work of concurrent callers is joined, and one of them does it for all."""

import threading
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
    is_done: bool = False


class GroupCommit(Generic[Item, Result]):
    """Runs one commit at a time. Calls that arrive meanwhile are joined into the next one.

    Args:
        max_waiting: The most items that may wait for the next commit. One call always fits.
    """

    def __init__(self, max_waiting: int) -> None:
        self._max_waiting = max_waiting
        self._waiting: list[_Call[Item, Result]] = []
        self._is_committing = False
        self._changed = threading.Condition()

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
        with self._changed:
            waiting_count = sum(len(call.items) for call in self._waiting)
            if items and waiting_count and waiting_count + len(items) > self._max_waiting:
                raise Overloaded(
                    f"over {self._max_waiting:,} events are waiting for Redis (max_queue_rows); "
                    "try again"
                )
            call: _Call[Item, Result] = _Call(items)
            self._waiting.append(call)
            self._changed.wait_for(lambda: call.is_done or not self._is_committing)
            if call.is_done:
                return call.results
            calls, self._waiting, self._is_committing = self._waiting, [], True
        results = None
        try:
            results = commit([item for joined in calls for item in joined.items])
        finally:
            self._finish(calls, results)
        return call.results

    def _finish(self, calls: list[_Call[Item, Result]], results: list[Result] | None) -> None:
        with self._changed:
            end = 0
            for call in calls:
                start, end = end, end + len(call.items)
                call.results, call.is_done = None if results is None else results[start:end], True
            self._is_committing = False
            self._changed.notify_all()
