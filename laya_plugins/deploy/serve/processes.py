"""A program and all the processes that it starts."""

import contextlib
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

import psutil

STOP_SECONDS = 30


class ProcessTree:
    """Starts a program in a session of its own, and keeps track of its descendants."""

    def __init__(
        self, arguments: Sequence[str], environment: Mapping[str, str], output: IO[bytes]
    ) -> None:
        # With setpriv, the program also stops if this process is killed with SIGKILL.
        setpriv_prefix = ["setpriv", "--pdeathsig", "TERM"] if _has_setpriv() else []
        self._process = subprocess.Popen(
            [*setpriv_prefix, *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # only we get Ctrl-C, so we can stop the program cleanly
        )
        self._root = psutil.Process(self._process.pid)
        self._known = {self._root}

    def exit_status(self) -> int | None:
        """Return the program's exit status, or None if it is running."""
        return self._process.poll()

    def live(self) -> list[psutil.Process]:
        """Return the live processes, including any seen earlier and since orphaned."""
        with contextlib.suppress(psutil.Error):
            self._known.update(self._root.children(recursive=True))
        self._known = set(filter(is_alive, self._known))
        return list(self._known)

    def stop(self) -> None:
        """Ask the program to stop, wait for it, and kill any process that remains."""
        self.live()
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_SECONDS)
        for grace_seconds in (3, 5):
            deadline = time.monotonic() + grace_seconds
            while self.live() and time.monotonic() < deadline:
                time.sleep(0.05)
            for process in self.live():
                with contextlib.suppress(psutil.Error):
                    process.kill()
        self._process.wait()


def executable_name(process: psutil.Process) -> str:
    try:
        return Path(process.exe()).name
    except psutil.Error:
        return ""


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _has_setpriv() -> bool:
    try:
        return b"--pdeathsig" in subprocess.run(["setpriv", "--help"], capture_output=True).stdout
    except OSError:
        return False
