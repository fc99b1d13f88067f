"""Starts a platform's processes, waits until they are ready, and stops every one of them."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import psutil

from laya_plugins.deploy.serve.plan import Command, Plan
from laya_plugins.errors import LaunchError

START_SECONDS = 300
STOP_SECONDS = 30

Platform = Callable[[Plan, Path], Command]
"""Returns the command for a plan. It may write to the folder, which is deleted on shutdown."""


class Server:
    """A running platform."""

    def __init__(self, plan: Plan, command: Command, log: IO[bytes] | None) -> None:
        self.plan = plan
        self.address = plan.address(plan.settings.grpc_port)
        self.url = f"http://{plan.address(plan.http_port)}"
        port = plan.metrics_port if command.has_metrics_port else plan.http_port
        self.metrics_url = f"http://{plan.address(port)}/metrics"
        self.warning = command.warning
        self._log = log
        self._command = command
        self._critical_processes: list[psutil.Process] = []
        # With setpriv, the platform also stops if this process is killed with SIGKILL.
        setpriv_prefix = ["setpriv", "--pdeathsig", "TERM"] if _has_setpriv() else []
        self._process = subprocess.Popen(
            [*setpriv_prefix, *command.arguments],
            env={
                **os.environ,
                **_python_path_for_model(plan),
                **command.environment,
                **plan.settings.as_environment(),
            },
            stdin=subprocess.DEVNULL,
            stdout=log or sys.stderr,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # only we get Ctrl-C, so we can stop the platform cleanly
        )
        self._root = psutil.Process(self._process.pid)
        self._known_processes = {self._root}

    def processes(self) -> list[psutil.Process]:
        """Return the platform's live processes, including any seen earlier and since orphaned."""
        with contextlib.suppress(psutil.Error):
            self._known_processes.update(self._root.children(recursive=True))
        self._known_processes = {process for process in self._known_processes if _is_alive(process)}
        return list(self._known_processes)

    def check(self) -> None:
        """Raise `LaunchError` if the platform, or a process that it depends on, has exited."""
        self.processes()
        if (status := self._process.poll()) is not None:
            raise self._launch_error(f"the server ended with status {status}")
        if not all(map(_is_alive, self._critical_processes)):
            raise self._launch_error(
                f"{self._command.critical_process} died, and the server cannot restart it"
            )

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not self._command.is_ready():
            self.check()
            if time.monotonic() > deadline:
                raise self._launch_error(f"the server was not ready after {START_SECONDS} s")
            time.sleep(0.2)
        self._critical_processes = [
            p for p in self.processes() if _executable_name(p) == self._command.critical_process
        ]

    def stop(self) -> None:
        """Terminate the platform, kill any process that remains, and delete its leftover files."""
        self.processes()
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_SECONDS)
        for grace_seconds in (3, 5):
            deadline = time.monotonic() + grace_seconds
            while self.processes() and time.monotonic() < deadline:
                time.sleep(0.05)
            for process in self.processes():
                with contextlib.suppress(psutil.Error):
                    process.kill()
        self._process.wait()
        for path in self._command.leftover_files():
            path.unlink(missing_ok=True)

    def _launch_error(self, problem: str) -> LaunchError:
        if self._log is None:
            return LaunchError(f"{problem}; its output is above")
        self._log.seek(0)
        return LaunchError(
            f"{problem}. Its last output:\n{self._log.read()[-4000:].decode(errors='replace')}"
        )


@contextlib.contextmanager
def launch(platform: Platform, plan: Plan, *, quiet: bool = True) -> Iterator[Server]:
    """Start a platform, yield it once it is ready, and stop it on exit.

    If `quiet` is true, the platform's output is shown only when it fails.

    Raises:
        LaunchError: A port is not free, or the platform exits or is not ready in time.
    """
    _check_ports(plan)
    with contextlib.ExitStack() as stack:
        # Use /tmp, because TMPDIR can be too long a path for the platforms' Unix sockets.
        scratch = tempfile.TemporaryDirectory(
            prefix="laya-", dir="/tmp", ignore_cleanup_errors=True
        )
        folder = Path(stack.enter_context(scratch))
        command = platform(plan, folder)
        log = stack.enter_context((folder / "server.log").open("ab+")) if quiet else None
        server = Server(plan, command, log)
        stack.callback(server.stop)
        server.wait_until_ready()
        yield server


def _check_ports(plan: Plan) -> None:
    ports = {"--http-port": plan.http_port, "--grpc-port": plan.settings.grpc_port}
    ports["--metrics-port"] = plan.metrics_port
    if len(set(ports.values())) < len(ports):
        raise LaunchError(f"{', '.join(ports)} must all differ; change one")
    family = socket.AF_INET6 if ":" in plan.host else socket.AF_INET
    for flag, port in ports.items():
        try:
            socket.create_server((plan.host, port), family=family).close()
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
            raise LaunchError(
                f"cannot listen on {plan.host}:{port} ({reason}); change {flag} or --host"
            ) from None


def _python_path_for_model(plan: Plan) -> dict[str, str]:
    """Pass on our import path, so that the platform can import a Python model as we would."""
    return (
        {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        if plan.settings.model
        else {}
    )


def _has_setpriv() -> bool:
    try:
        return b"--pdeathsig" in subprocess.run(["setpriv", "--help"], capture_output=True).stdout
    except OSError:
        return False


def _executable_name(process: psutil.Process) -> str:
    try:
        return Path(process.exe()).name
    except psutil.Error:
        return ""


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
