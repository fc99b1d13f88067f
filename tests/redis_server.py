"""A real Redis on loopback, which a test may kill, pause and start again."""

import contextlib
import signal

import redis

from laya_plugins.deploy.serve.plan import free_port
from tests.programs import running
from tests.waiting import until


class Redis(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder, self._port = folder, free_port()
        self.url = f"redis://127.0.0.1:{self._port}/0"
        self.client = redis.Redis.from_url(self.url)
        self.settings = {"redis_url": self.url, "redis_timeout_ms": 20_000}  # for a busy machine
        self.start()

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", self._port, "--save", ""]
        self._process = self.enter_context(running("redis-server", *options, cwd=self._folder))
        until(self._answers)

    kill = contextlib.ExitStack.close

    @contextlib.contextmanager
    def paused(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def _answers(self):
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()
