"""Background work: periodic tasks, and the supervisor that owns their threads.

Reloads, canaries, rung probes, cache snapshots, rechecks, metrics, Redis upkeep and the trace are
all a `PeriodicTask`. Each has a thread of its own, because a task that calls a model may block.
"""

import atexit
import itertools
import logging
import multiprocessing.util
import threading
import time
import weakref
from collections.abc import Callable

from shared_core.system import forks

log = logging.getLogger("laya_plugins")

RETRY_SECONDS = 1.0
"""The pause after a step that raised."""
EXIT_TIMEOUT_SECONDS = 10
"""How long the process waits at exit, in total, for the steps that are running."""


class PeriodicTask:
    """Calls a method again and again in the background, for as long as the method's object lives.

    Args:
        name: The name of the thread, also used in the log.
        step: A bound method. It returns the seconds to pause before the next call, or None if there
            is nothing to do until the next `start`. If it raises, the exception is logged and the
            step is tried again.
        delay: The seconds to pause before the first step.
        on_exit: A bound method that is called once the task has been stopped at process exit.
        runs_in_child: Whether a running task also runs in a forked child.
    """

    def __init__(
        self,
        name: str,
        step: Callable[[], float | None],
        *,
        delay: float = 0.0,
        on_exit: Callable[[], None] | None = None,
        runs_in_child: bool = True,
    ) -> None:
        self._name, self._delay, self._runs_in_child = name, delay, runs_in_child
        self._step = weakref.WeakMethod(step)
        self._on_exit = weakref.WeakMethod(on_exit) if on_exit else None
        self._lock = forks.data_lock()
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None
        self._is_step_requested = False
        supervisor.add(self)

    def start(self) -> None:
        """Make sure that another step will run, unless the task has been stopped."""
        with self._lock:
            self._is_step_requested = True
            if self._thread is None and not self._stopped.is_set():
                self._thread = supervisor.start_thread(self._name, self._run)

    def stop(self, timeout: float | None = None) -> None:
        """End the task for good, and wait up to `timeout` seconds for a step that is running."""
        with self._lock:
            self._stopped.set()
            thread = self._thread
        if thread and thread is not threading.current_thread():
            thread.join(timeout)

    def _run(self) -> None:
        pause: float | None = self._delay
        while not self._stopped.wait(pause or 0.0):
            self._is_step_requested = False
            pause = self._run_step()
            with self._lock:
                if pause is None and not self._is_step_requested:
                    self._thread = None
                    return

    def _run_step(self) -> float | None:
        step = self._step()
        try:
            return step() if step else None
        except Exception:
            log.exception("the background task %s failed, and will be tried again", self._name)
            return RETRY_SECONDS

    def _restart_in_child(self) -> None:
        was_running, self._thread = self._thread is not None, None
        was_stopped, self._stopped = self._stopped.is_set(), threading.Event()
        if was_stopped:
            self._stopped.set()
        elif was_running and self._runs_in_child:
            self.start()

    def _exit(self, timeout: float) -> None:
        self.stop(timeout)
        if self._on_exit and (on_exit := self._on_exit()):
            on_exit()


class Supervisor:
    """Owns the background threads of the process: restarts tasks after a fork, and stops them."""

    def __init__(self) -> None:
        self.is_exiting = False
        """Once this is true, a long step should return early."""
        self._tasks: weakref.WeakValueDictionary[int, PeriodicTask] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._lock = forks.data_lock()
        forks.register(after_in_child=self._restart_in_child)  # runs after the resets in `forks`
        atexit.register(self.stop_all)
        # A worker of `multiprocessing` skips `atexit`, and drops the finalizers that it inherits.
        self._stop_with_worker()
        multiprocessing.util.register_after_fork(self, Supervisor._stop_with_worker)

    def add(self, task: PeriodicTask) -> None:
        """Supervise a task for as long as it exists."""
        with self._lock:
            self._tasks[next(self._numbers)] = task

    def start_thread(self, name: str, target: Callable[[], None]) -> threading.Thread:
        """Start a thread that does not keep the process alive, and return it."""
        thread = threading.Thread(target=target, name=name, daemon=True)
        thread.start()
        return thread

    def stop_all(self) -> None:
        """Stop every task, newest first, so that the trace and Redis outlast the tasks using them.

        Running steps are awaited, because a thread inside PyTorch at exit aborts the process.
        """
        if self.is_exiting:
            return
        self.is_exiting = True
        deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS
        for task in reversed(self._all_tasks()):
            task._exit(max(deadline - time.monotonic(), 0))

    def _all_tasks(self) -> list[PeriodicTask]:
        with self._lock:
            return list(self._tasks.values())

    def _restart_in_child(self) -> None:
        for task in self._all_tasks():
            task._restart_in_child()

    def _stop_with_worker(self) -> None:
        multiprocessing.util.Finalize(None, self.stop_all, exitpriority=0)


supervisor = Supervisor()
