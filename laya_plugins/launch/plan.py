"""What is to be served, and the command that a platform needs for it."""

import http.client
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from shared_core.settings import Settings


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@dataclass(frozen=True)
class Plan:
    bundles: Sequence[Path]
    settings: Settings
    http_port: int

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
    vital: str | None = None
    """The name of processes that the platform cannot work without, and does not restart."""
    leftovers: Callable[[], Iterable[Path]] = list
    """Files that it removes itself, unless it is killed."""
