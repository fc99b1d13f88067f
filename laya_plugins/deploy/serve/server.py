"""Starts a platform, waits until it is ready, keeps it running, and stops it."""

import contextlib
import logging
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from laya_plugins.deploy.serve.log import PlatformLog
from laya_plugins.deploy.serve.plan import Command, Plan, server_tls
from laya_plugins.deploy.serve.processes import ProcessTree, executable_name, is_alive
from laya_plugins.errors import LaunchError

logger = logging.getLogger("laya_plugins")

START_SECONDS = 300

Platform = Callable[[Plan, Path], Command]
"""Returns the command for a plan. It may write to the folder, which is deleted on shutdown."""


class Server:
    """A platform, which `launch` starts and stops."""

    def __init__(self, plan: Plan, command: Command, log: PlatformLog, is_quiet: bool) -> None:
        self.plan, self.log = plan, log
        self.address = plan.address(plan.settings.grpc_port)
        scheme = "https" if plan.settings.grpc_tls_cert else "http"
        self.url = f"{scheme}://{plan.address(plan.http_port)}"
        own_port = f"http://{plan.address(plan.metrics_port)}"
        self.metrics_url = f"{own_port if command.has_metrics_port else self.url}/metrics"
        self.warning = command.warning
        self._command, self._is_quiet, self._is_ready = command, is_quiet, False
        self._tree: ProcessTree | None = None
        self._critical_processes: list[psutil.Process] = []

    def processes(self) -> list[psutil.Process]:
        """Return the platform's live processes."""
        return self._tree.live() if self._tree else []

    def start(self) -> None:
        """Start the platform, and wait until it is ready. Raises `LaunchError` if it never is."""
        plan, command = self.plan, self._command
        environment = os.environ | _python_path_for_model(plan) | dict(command.environment)
        environment |= plan.settings.as_environment()
        self._tree = tree = ProcessTree(command.arguments, environment, self.log.file)
        if command.proxy:
            command.proxy.is_paused = False
        deadline = time.monotonic() + START_SECONDS
        while not command.is_ready():
            tree.live()
            has_failed = command.failure_text and command.failure_text in self.log.unshown()
            if has_failed or tree.exit_status() is not None:
                raise self.log.failure("the server did not start")
            if time.monotonic() > deadline:
                raise self.log.failure(f"the server was not ready after {START_SECONDS} s")
            time.sleep(0.2)
        self._critical_processes = [
            p for p in tree.live() if executable_name(p) == command.critical_process
        ]
        self._is_ready = True
        self._show_output()

    def check(self) -> None:
        """Show the platform's new output, and restart it if it has died and can be restarted.

        Raises:
            LaunchError: The platform has ended, or did not start again.
        """
        self.processes()
        self._show_output()
        if self._tree and (status := self._tree.exit_status()) is not None:
            problem = f"the server ended with status {status}"
        elif not all(map(is_alive, self._critical_processes)):
            problem = f"{self._command.critical_process} died"
        elif (restart_file := self._command.restart_file) and restart_file.exists():
            problem = "a replica has lost its GPU"
        else:
            return
        if not self._command.critical_process:
            raise self.log.failure(problem)
        loss = "" if self.plan.settings.redis_url else ", so any windows lose their unsaved events"
        logger.error("%s; restarting the server%s", problem, loss)
        self.stop()
        self.start()
        logger.warning("the server is serving again")

    def stop(self) -> None:
        """Let the platform finish its calls, end its processes, and delete its leftover files."""
        if self._command.proxy:
            self._command.proxy.is_paused = True
        if self._tree:
            self._tree.stop()
        for path in filter(None, [*self._command.leftover_files(), self._command.restart_file]):
            path.unlink(missing_ok=True)
        self._show_output()
        self._is_ready = False

    def _show_output(self) -> None:
        if self._is_ready and not self._is_quiet:
            self.log.show()


@contextlib.contextmanager
def launch(platform: Platform, plan: Plan, *, quiet: bool = True) -> Iterator[Server]:
    """Start a platform, yield it once it is ready, and stop it on exit.

    Unless `quiet` is true, the platform's output is shown from when it is ready.

    Raises:
        LaunchError: A port is not free, or the platform exits or is not ready in time.
    """
    _check_ports(plan)
    server_tls(plan.settings)
    with _one_interrupt() as ignore_interrupts, contextlib.ExitStack() as stack:
        # Use /tmp, because TMPDIR can be too long a path for the platforms' Unix sockets.
        scratch = tempfile.TemporaryDirectory(
            prefix="laya-", dir="/tmp", ignore_cleanup_errors=True
        )
        folder = Path(stack.enter_context(scratch))
        command = platform(plan, folder)
        log = PlatformLog(stack.enter_context((folder / "server.log").open("ab")))
        if command.proxy:
            stack.enter_context(command.proxy.listening())
        server = Server(plan, command, log, quiet)
        stack.callback(server.stop)
        stack.callback(ignore_interrupts)
        server.start()
        yield server


@contextlib.contextmanager
def _one_interrupt() -> Iterator[Callable[[], None]]:
    """Let only the first signal raise `KeyboardInterrupt`, so that no other cuts the stop short.

    Yields a function after whose call no signal raises it.
    """
    is_stopping = False

    def ignore_interrupts() -> None:
        nonlocal is_stopping
        is_stopping = True

    def interrupt(*_: object) -> None:
        if not is_stopping:
            ignore_interrupts()
            raise KeyboardInterrupt

    with contextlib.ExitStack() as handlers:
        is_main_thread = threading.current_thread() is threading.main_thread()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if is_main_thread else ():
            if signal.getsignal(number) is signal.default_int_handler:
                handlers.callback(signal.signal, number, signal.signal(number, interrupt))
        yield ignore_interrupts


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
