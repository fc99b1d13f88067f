"""Real Redis servers on loopback, which a test may kill, pause and start again."""

import contextlib
import signal
from functools import partial

import redis

from laya_plugins.deploy.serve.plan import free_port
from tests.programs import running
from tests.waiting import until

PATIENT = {"redis_timeout_ms": 20_000}  # for a busy machine


class Redis(contextlib.ExitStack):
    """One server. `config` has lines of its configuration file."""

    def __init__(self, folder, *config, flags=()):
        super().__init__()
        self.port = free_port()
        self._folder, self._flags = folder / f"redis-{self.port}", flags
        self._folder.mkdir(parents=True)
        lines = ["bind 127.0.0.1", f"port {self.port}", *config]
        lines += [] if flags else ['save ""', "repl-diskless-sync-delay 0"]
        (self._folder / "redis.conf").write_text("\n".join(lines) + "\n")
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"redis://{self.address}/0"
        self.client = redis.Redis.from_url(self.url)
        self.settings = {"redis_url": self.url, **PATIENT}
        self.start()

    def start(self):
        server = running("redis-server", "redis.conf", *self._flags, cwd=self._folder)
        self._process = self.enter_context(server)
        until(self._answers)

    kill = contextlib.ExitStack.close

    @contextlib.contextmanager
    def paused(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def follow(self, primary):
        """Become a replica, and wait for the first copy."""
        self.client.replicaof("127.0.0.1", primary.port)
        until(lambda: self.client.info("replication")["master_link_status"] == "up")

    def _answers(self):
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()


class Sentinel(contextlib.ExitStack):
    """A primary, its replica, and a Sentinel that fails over after a second of silence."""

    def __init__(self, folder):
        super().__init__()
        self.primary, self.replica = (self.enter_context(Redis(folder)) for _ in range(2))
        self.replica.follow(self.primary)
        config = [f"sentinel monitor main 127.0.0.1 {self.primary.port} 1"]
        config += ["sentinel down-after-milliseconds main 1000"]
        config += ["sentinel failover-timeout main 5000"]
        self.sentinel = self.enter_context(Redis(folder, *config, flags=["--sentinel"]))
        replicas = partial(self.sentinel.client.sentinel_slaves, "main")
        until(lambda: any(replica["master-link-status"] == "ok" for replica in replicas()))
        # The first address is that of a Sentinel that is down.
        self.url = f"redis+sentinel://127.0.0.1:{free_port()},{self.sentinel.address}/main/0"
        self.settings = {"redis_url": self.url, **PATIENT}


class Cluster(contextlib.ExitStack):
    """Three primaries that share the slots."""

    def __init__(self, folder):
        super().__init__()
        bus_ports = [free_port() for _ in range(3)]
        self.nodes = [
            self.enter_context(Redis(folder, "cluster-enabled yes", f"cluster-port {port}"))
            for port in bus_ports
        ]
        for number, node in enumerate(self.nodes):
            slots = 16_384 * number // 3, 16_384 * (number + 1) // 3 - 1
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            first = "127.0.0.1", self.nodes[0].port, bus_ports[0]
            node.client.execute_command("CLUSTER", "MEET", *first)
        until(self.is_ready)
        self.url = f"redis://127.0.0.1:{free_port()},{self.nodes[0].address}/0"
        self.settings = {"redis_url": self.url, **PATIENT}

    def is_ready(self):
        return all(node.client.cluster("INFO")["cluster_state"] == "ok" for node in self.nodes)
