"""What is to be served, and the command that a platform needs for it."""

import contextlib
import http.client
import random
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from laya_plugins.errors import LaunchError
from shared_core.api.settings import Settings

# Not the system's own choice, port 0: the connections of a platform that is starting are given
# ports from that same range, and could take one of these before it listens there.
_untried = iter(random.SystemRandom().sample(range(20_000, 30_000), 10_000))


def free_port() -> int:
    for port in _untried:
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise LaunchError("no port from 20000 to 29999 is free")


@dataclass(frozen=True)
class Plan:
    bundles: Sequence[Path]
    settings: Settings
    http_port: int
    metrics_port: int = field(default_factory=free_port)
    """For a platform that keeps its metrics apart from HTTP."""

    @classmethod
    def private(cls, *bundles: Path, **settings: Any) -> Self:
        """On loopback, at ports that are free."""
        place = {"grpc_host": "127.0.0.1", "grpc_port": free_port()}
        return cls(bundles, Settings.resolve(**place | settings), free_port())

    @property
    def host(self) -> str:
        return self.settings.grpc_host

    def address(self, port: int) -> str:
        """Where this machine reaches one of the server's ports."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    def answers(self, path: str) -> bool:
        """Whether the server's HTTP port says OK at a path."""
        connection = http.client.HTTPConnection(self.address(self.http_port), timeout=2)
        try:
            connection.request("GET", path)
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()


@dataclass(frozen=True)
class Command:
    arguments: Sequence[str]
    environment: Mapping[str, str]
    is_ready: Callable[[], bool]
    warning: str | None = None
    has_metrics_port: bool = True
    vital: str | None = None
    """The name of processes that the platform cannot work without, and does not restart."""
    leftovers: Callable[[], Iterable[Path]] = list
    """Files that it removes itself, unless it is killed."""
