"""Periodic tasks: they survive exceptions, end with their owner, and are awaited at exit."""

import gc
import subprocess
import sys
import threading

import pytest

from shared_core.system import tasks
from shared_core.system.tasks import PeriodicTask
from shared_core.system.thread_pool import ThreadPool

HANG_SECONDS = 120
"""Seconds after which a wait counts as a hang. It is long, so no test depends on speed."""


class ScriptedOwner:
    """Each step returns or raises the next outcome. The last step sets `finished`."""

    def __init__(self, *outcomes):
        self.outcomes, self.finished, self.thread = list(outcomes), threading.Event(), None
        self.task = PeriodicTask("scripted", self.step)

    def step(self):
        self.thread, outcome = threading.current_thread(), self.outcomes.pop(0)
        if not self.outcomes:
            self.finished.set()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def run(self):
        self.task.start()
        assert self.finished.wait(HANG_SECONDS)


def test_an_exception_is_logged_and_the_task_goes_on(monkeypatch, caplog):
    monkeypatch.setattr(tasks, "RETRY_SECONDS", 0)
    ScriptedOwner(0, ZeroDivisionError("injected"), None).run()
    [record] = [record for record in caplog.records if "scripted" in record.getMessage()]
    assert str(record.exc_info[1]) == "injected"


def test_an_idle_task_has_no_thread_until_it_is_started_again():
    owner = ScriptedOwner(None)
    owner.run()
    owner.thread.join(HANG_SECONDS)
    assert not owner.thread.is_alive()

    owner.outcomes, owner.finished = [None], threading.Event()
    owner.run()


def test_a_stopped_task_cannot_be_started():
    owner = ScriptedOwner(3600)
    owner.run()
    owner.task.stop(HANG_SECONDS)
    owner.task.start()
    assert not [thread for thread in threading.enumerate() if thread is owner.thread]
    assert owner.task._thread is owner.thread


def test_a_task_does_not_keep_its_owner_alive():
    class Owner:
        def step(self):
            threads.append(threading.current_thread())
            started.set()
            return 0.001

    owner, started, threads = Owner(), threading.Event(), []
    PeriodicTask("orphan", owner.step).start()
    assert started.wait(HANG_SECONDS)
    del owner
    gc.collect()
    threads[0].join(HANG_SECONDS)
    assert not threads[0].is_alive()


AT_EXIT = """
import threading, time
from shared_core.system import tasks

class Owner:
    def __init__(self, name):
        self.name, self.started = name, threading.Event()
        self.task = tasks.PeriodicTask(name, self.step, on_exit=self.close)
        self.task.start()
        self.started.wait()

    def step(self):
        self.started.set()
        if self.name == "older":
            return 3600
        while not tasks.supervisor.is_exiting:
            time.sleep(0.01)
        time.sleep({step_seconds})
        print("step finished")
        return 3600

    def close(self):
        print(self.name, "closed")

tasks.EXIT_TIMEOUT_SECONDS = {timeout}
owners = Owner("older"), Owner("newer")
"""


@pytest.mark.parametrize(
    ("step_seconds", "timeout", "first_lines"), [(0.3, 60, ["step finished"]), (3600, 0.1, [])]
)
def test_at_exit_steps_are_awaited_for_a_while_and_newer_tasks_close_first(
    step_seconds, timeout, first_lines
):
    command = [sys.executable, "-c", AT_EXIT.format(step_seconds=step_seconds, timeout=timeout)]
    process = subprocess.run(
        command, capture_output=True, text=True, check=True, timeout=HANG_SECONDS
    )
    assert process.stdout.splitlines() == [*first_lines, "newer closed", "older closed"]


def test_no_helper_of_a_pool_works_on_after_the_caller_has_failed():
    has_started, has_failed, finished = threading.Event(), threading.Event(), []

    def work(_):
        if threading.current_thread() is caller:
            has_started.wait()
            has_failed.set()
            raise MemoryError
        has_started.set()
        has_failed.wait()
        finished.append(sum(range(1_000_000)))

    caller = threading.current_thread()
    with pytest.raises(MemoryError):
        ThreadPool("test", 1).share(work, range(2), 2)
    assert len(finished) == 1
