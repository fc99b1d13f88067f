"""Noticing that a replica has lost its GPU, so that its platform can restart it."""

import logging
from collections.abc import Callable, Iterable

from shared_core.runtime.runtime import Runtime
from shared_core.system.tasks import PeriodicTask

log = logging.getLogger("laya_plugins")

POLL_SECONDS = 0.5


class RestartWatch:
    """Sets `is_needed` and calls `ask_for_restart`, once, after a fatal CUDA error.

    An error during the first load does not count, so a broken GPU causes only one restart.
    """

    def __init__(self, runtimes: Iterable[Runtime], ask_for_restart: Callable[[], object]) -> None:
        self._runtimes = [r for r in runtimes if not r._current().ladder.needs_restart]
        self._ask_for_restart = ask_for_restart
        self.is_needed = False
        self._task = PeriodicTask("laya-restart", self._poll)
        self._task.start()

    def stop(self) -> None:
        self._task.stop()

    def _poll(self) -> float | None:
        if not any(runtime._current().ladder.needs_restart for runtime in self._runtimes):
            return POLL_SECONDS
        log.error("this replica has lost its GPU, and is asking its platform for a restart")
        self.is_needed = True
        self._ask_for_restart()
        return None
