"""Turning a call of a model that hangs into one that raises.

ONNX Runtime on the CPU can be told to stop, so it runs in the caller's thread, under a watchdog.
Nothing else can, so a driver or a Python object runs in a thread that the caller can abandon.
"""

import queue
import statistics
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from shared_core.system import forks
from shared_core.system.tasks import PeriodicTask, supervisor

POLL_SECONDS = 0.05
TIMES_THE_USUAL = 10
CALLS_TIMED = 6
FORK_WAIT_SECONDS = 5
"""How long a fork waits for running calls of ONNX Runtime to end."""


class HangError(Exception):
    """A call has passed its deadline."""


class AdaptiveTimeout:
    """How long a call may take: `least` seconds, or more if its size explains that.

    The first calls, the warm-up's, set the pace and have no deadline. Real records may be slower,
    so later calls that come through raise it.
    """

    def __init__(self, least: float) -> None:
        self._least = least
        self._paces: list[float] = []
        self._first_pace = 0.0
        self.pace: float | None = None

    def time(self, size: float, call: Callable[..., Any], *arguments: Any) -> Any:
        start = time.perf_counter()
        result = call(*arguments)
        self.note(time.perf_counter() - start, size)
        return result

    def note(self, seconds: float, size: float) -> None:
        pace = seconds / max(size, 1)
        if self.pace is not None:
            self.pace += (max(pace, self._first_pace) - self.pace) / 16
            return
        self._paces.append(pace)
        if len(self._paces) >= CALLS_TIMED:
            self.pace = self._first_pace = statistics.median(self._paces)

    def seconds(self, size: float) -> float:
        return max(self._least, TIMES_THE_USUAL * (self.pace or 0) * size)


class TimeoutWorker:
    """Calls a function in a thread of its own, one call at a time."""

    def __init__(self, function: Callable[..., Any], size: Callable[..., float], least: float):
        self._function, self._size, self._timeout = function, size, AdaptiveTimeout(least)
        self._has_thread = self._is_stuck = False
        self._turn = forks.work_lock()
        forks.reset_in_child(self._forget_thread)

    def __call__(self, *arguments: Any) -> Any:
        size = self._size(*arguments)
        with self._turn:
            seconds = None if self._timeout.pace is None else self._timeout.seconds(size)
            return self._timeout.time(size, self._ask, seconds, arguments)

    def _ask(self, seconds: float | None, arguments: Any) -> Any:
        if not self._has_thread:
            self._start()
        if self._is_stuck:
            if self._answers.empty():
                raise HangError("an earlier call has still not returned")
            self._answers.get()
        self._is_stuck = True  # until an answer is taken, however this call ends
        self._calls.put((self._function, arguments))
        try:
            result, error = self._answers.get(timeout=seconds)
        except queue.Empty:
            raise HangError(f"it has not answered in {seconds:.3g} s") from None
        self._is_stuck = False
        if error:
            raise error
        return result

    def _start(self) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._has_thread, self._is_stuck = True, False
        supervisor.start_thread("laya-model", partial(_serve, self._calls, self._answers))
        weakref.finalize(self, self._calls.put, None)

    def _forget_thread(self) -> None:
        self._has_thread = False


def _serve(calls: Any, answers: Any) -> None:
    """It keeps nothing between calls: freeing a tensor here as Python exits aborts the process."""
    for call in iter(calls.get, None):
        answer = [_attempt(*call)]
        del call
        answers.put(answer.pop())


def _attempt(function: Callable[..., Any], arguments: Any) -> tuple[Any, Exception | None]:
    try:
        return function(*arguments), None
    except BaseException as error:  # a model that calls sys.exit() has only failed
        return None, error if isinstance(error, Exception) else RuntimeError(repr(error))


class _Watchdog:
    """Stops calls of ONNX Runtime that take too long, and keeps all calls out of a fork.

    It counts its own polls, not time, so that a process that was suspended is not taken as hung.
    A call that was running at a fork could leave one of ONNX Runtime's locks held in the child.
    """

    def __init__(self) -> None:
        self.running: dict[Any, list[Any]] = {}
        """For each call's `RunOptions`: its `AdaptiveTimeout`, its inputs, and its polls so far."""
        self.task = PeriodicTask("laya-watchdog", self._poll, delay=POLL_SECONDS)
        self.is_forking = False
        self._fork_lock = threading.Lock()
        forks.register(
            before=self._drain, after_in_parent=self._resume, after_in_child=self._resume_in_child
        )

    def wait_for_fork(self, options: Any) -> None:
        """Hold back a call that has been entered in `running`, until the fork is over."""
        call = self.running.pop(options)
        with self._fork_lock:
            self.running[options] = call

    def _poll(self) -> float:
        for options, call in self.running.copy().items():
            timeout, inputs, polls = call
            call[2] += 1
            if polls * POLL_SECONDS > timeout.seconds(elements(inputs)):
                options.terminate = True
        return POLL_SECONDS

    def _drain(self) -> None:
        self._fork_lock.acquire()
        self.is_forking, deadline = True, time.monotonic() + FORK_WAIT_SECONDS
        while self.running and time.monotonic() < deadline:
            time.sleep(0.0005)

    def _resume(self) -> None:
        self.is_forking = False
        self._fork_lock.release()

    def _resume_in_child(self) -> None:
        self.running.clear()
        self._resume()


_watchdog = _Watchdog()


def elements(inputs: dict[str, Any]) -> float:
    return sum(array.size for array in inputs.values())


def interruptible(
    run: Callable[[dict[str, Any], Any], Any], new_options: Callable[[], Any], least: float
) -> Callable[[dict[str, Any]], Any]:
    """`run` takes a graph's inputs and `RunOptions`, and stops between operators when they say."""
    timeout, running, pool = AdaptiveTimeout(least), _watchdog.running, list[Any]()
    _watchdog.task.start()

    def watched(inputs: dict[str, Any]) -> Any:
        if timeout.pace is None:
            return timeout.time(elements(inputs), run, inputs, None)
        try:
            options = pool.pop()
        except IndexError:
            options = new_options()
        call: list[Any] = [timeout, inputs, 0]
        running[options] = call
        if _watchdog.is_forking:
            _watchdog.wait_for_fork(options)
        try:
            return run(inputs, options)
        except Exception:
            if options.terminate:
                seconds = timeout.seconds(elements(inputs))
                raise HangError(f"it has not answered in {seconds:.3g} s") from None
            raise
        finally:
            del running[options]
            if not call[2]:  # the watchdog has not seen it, and so will never stop it
                pool.append(options)
            elif not options.terminate:
                timeout.note((call[2] - 1) * POLL_SECONDS, elements(inputs))

    return watched
