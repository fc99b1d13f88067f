"""What is to be served, and the command that a platform needs for it."""

import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path


class LaunchError(Exception):
    """A platform could not be started, or did not keep running."""


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@dataclass(frozen=True)
class Plan:
    bundles: Sequence[Path]
    host: str = "127.0.0.1"
    http_port: int = field(default_factory=free_port)
    grpc_port: int = field(default_factory=free_port)
    replicas: int = 1
    environment: Mapping[str, str] = field(default_factory=dict)
    """Variables for the server, beside this process's own."""

    def address(self, port: int) -> str:
        """Where this machine reaches one of the server's ports."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@dataclass(frozen=True)
class Command:
    arguments: Sequence[str]
    environment: Mapping[str, str]
    warning: str | None = None
    started: Path | None = None
    """A file that it makes when it has started, if its ports answer before then."""
