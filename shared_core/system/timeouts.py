"""Timeouts for model calls, so that a call that hangs raises `HangError` instead.

ONNX Runtime on the CPU can be told to stop, so it runs in the caller's thread, under a watchdog. A
GPU driver or a Python model cannot be stopped, so it runs in a worker thread that the caller can
abandon.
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
TIMEOUT_FACTOR = 10
WARM_UP_CALLS_TIMED = 6
FORK_WAIT_SECONDS = 5
"""How long a fork waits for running calls of ONNX Runtime to end."""


class HangError(Exception):
    """A call has passed its deadline."""


class AdaptiveTimeout:
    """A timeout that grows with the size of a call, and is never below `min_seconds` seconds.

    `pace` is the usual number of seconds per unit of size, and a call may take `TIMEOUT_FACTOR`
    times as long as usual. The first `WARM_UP_CALLS_TIMED` calls set the usual time and
    have no deadline. Real records may be slower, so later calls that succeed can raise it.
    """

    def __init__(self, min_seconds: float) -> None:
        self._min_seconds = min_seconds
        self._warm_up_paces: list[float] = []
        self._initial_pace = 0.0
        self.pace: float | None = None

    def time(self, size: float, call: Callable[..., Any], *arguments: Any) -> Any:
        """Return `call(*arguments)`, and record how long it took."""
        start = time.perf_counter()
        result = call(*arguments)
        self.record(time.perf_counter() - start, size)
        return result

    def record(self, seconds: float, size: float) -> None:
        """Update the pace with the duration of a call that succeeded."""
        pace = seconds / max(size, 1)
        if self.pace is not None:
            self.pace += (max(pace, self._initial_pace) - self.pace) / 16
            return
        self._warm_up_paces.append(pace)
        if len(self._warm_up_paces) >= WARM_UP_CALLS_TIMED:
            self.pace = self._initial_pace = statistics.median(self._warm_up_paces)

    def seconds(self, size: float) -> float:
        """Return the timeout for a call of this size."""
        return max(self._min_seconds, TIMEOUT_FACTOR * (self.pace or 0) * size)


class TimeoutWorker:
    """Calls a function in a worker thread, one call at a time. A timeout raises `HangError`.

    Args:
        function: The function to call.
        size: Takes the same arguments, and returns the size of the call.
        timeout: The shortest timeout in seconds, or a timeout to share with other workers.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        size: Callable[..., float],
        timeout: float | AdaptiveTimeout,
    ):
        self._function, self._size = function, size
        self._timeout = (
            timeout if isinstance(timeout, AdaptiveTimeout) else AdaptiveTimeout(timeout)
        )
        self._has_thread = self._is_stuck = False
        self._call_lock = forks.work_lock()
        forks.reset_in_child(self._forget_thread)

    def __call__(self, *arguments: Any) -> Any:
        size = self._size(*arguments)
        with self._call_lock:
            seconds = None if self._timeout.pace is None else self._timeout.seconds(size)
            return self._timeout.time(size, self._call_in_thread, seconds, arguments)

    def _call_in_thread(self, seconds: float | None, arguments: Any) -> Any:
        if not self._has_thread:
            self._start()
        if self._is_stuck:
            if self._results.empty():
                raise HangError("an earlier call has still not returned")
            self._results.get()
        self._is_stuck = True  # stays set until a result is taken, even if this call raises
        self._calls.put((self._function, arguments))
        try:
            result, error = self._results.get(timeout=seconds)
        except queue.Empty:
            raise HangError(f"it has not answered in {seconds:.3g} s") from None
        self._is_stuck = False
        if error:
            raise error
        return result

    def _start(self) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._has_thread, self._is_stuck = True, False
        supervisor.start_thread("laya-model", partial(_worker_loop, self._calls, self._results))
        weakref.finalize(self, self._calls.put, None)

    def _forget_thread(self) -> None:
        self._has_thread = False


def _worker_loop(calls: Any, results: Any) -> None:
    """Run calls until None arrives.

    The thread keeps no reference between calls, because freeing a tensor in it while Python exits
    aborts the process.
    """
    for call in iter(calls.get, None):
        result = [_call_and_catch(*call)]
        del call
        results.put(result.pop())


def _call_and_catch(function: Callable[..., Any], arguments: Any) -> tuple[Any, Exception | None]:
    try:
        return function(*arguments), None
    except BaseException as error:  # so that a model's sys.exit() is an ordinary failure
        return None, error if isinstance(error, Exception) else RuntimeError(repr(error))


class _Watchdog:
    """Stops ONNX Runtime calls that take too long, and keeps calls from running during a fork.

    It counts its polls instead of reading a clock, so that a process that was suspended does not
    look hung. A call that ran during a fork could leave one of ONNX Runtime's locks held in the
    child.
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
    """Return the total number of elements in a model's inputs, which is the size of the call."""
    return sum(array.size for array in inputs.values())


def interruptible(
    run: Callable[[dict[str, Any], Any], Any], new_options: Callable[[], Any], min_seconds: float
) -> Callable[[dict[str, Any]], Any]:
    """Wrap an ONNX Runtime call so that the watchdog stops it, with `HangError`, on timeout.

    Args:
        run: Takes the graph's inputs and a `RunOptions`. It stops between two operators once the
            options' `terminate` is set.
        new_options: Makes a `RunOptions`.
        min_seconds: The shortest timeout, in seconds.

    Returns:
        A function that takes the graph's inputs and returns its outputs.
    """
    timeout, running, pool = AdaptiveTimeout(min_seconds), _watchdog.running, list[Any]()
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
            if not call[2]:  # the watchdog never saw these options, so they are safe to reuse
                pool.append(options)
            elif not options.terminate:
                timeout.record((call[2] - 1) * POLL_SECONDS, elements(inputs))

    return watched
