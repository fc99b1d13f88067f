"""Describes what to serve (`Plan`), and how to start a platform for it (`Command`)."""

import contextlib
import http.client
import random
import socket
import ssl
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, Self

from laya_plugins.errors import LaunchError
from shared_core.api.settings import Settings

# Binding to port 0 would pick from the ephemeral range. A starting platform's outgoing connections
# use that range too, and could take the port before the platform listens on it.
_untried_ports = iter(random.SystemRandom().sample(range(20_000, 30_000), 10_000))


def free_port() -> int:
    """Return a free loopback port that this process has not returned before."""
    for port in _untried_ports:
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise LaunchError("no port from 20000 to 29999 is free")


def server_tls(settings: Settings) -> ssl.SSLContext | None:
    """Load the certificate that the settings name, if any. Raises `LaunchError` if that fails."""
    certificate, key = settings.grpc_tls_cert, settings.grpc_tls_key
    if not certificate:
        return None
    try:
        (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key, "")
    except OSError as error:
        raise LaunchError(
            f"settings grpc_tls_cert and grpc_tls_key: {certificate} and {key} must be a "
            f"certificate and its unencrypted key, as PEM files ({error.strerror})"
        ) from None
    return context


@dataclass(frozen=True)
class Plan:
    """The bundles to serve, with their settings and ports."""

    bundles: Sequence[Path]
    settings: Settings
    http_port: int
    metrics_port: int = field(default_factory=free_port)
    """Used by the platforms that serve metrics on a separate port: Ray and Triton."""

    @classmethod
    def on_loopback(cls, *bundles: Path, **settings: Any) -> Self:
        """Return a plan that listens on loopback, on free ports."""
        loopback = {"grpc_host": "127.0.0.1", "grpc_port": free_port()}
        return cls(bundles, Settings.resolve(**loopback | settings), free_port())

    @property
    def host(self) -> str:
        return self.settings.grpc_host

    @property
    def is_on_loopback(self) -> bool:
        return self.host in ("localhost", "::1") or self.host.startswith("127.")

    def address(self, port: int) -> str:
        """Return the "host:port" at which this machine reaches one of the server's ports."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    def responds_ok(self, path: str) -> bool:
        """Return whether a GET of `path` on the server's HTTP port gets status 200."""
        connection = http.client.HTTPConnection(address := self.address(self.http_port), timeout=2)
        if self.settings.grpc_tls_cert:  # the server is our own, and its name may be another
            context = ssl.create_default_context()
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            connection = http.client.HTTPSConnection(address, timeout=2, context=context)
        try:
            connection.request("GET", path)
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()


class Proxy(Protocol):
    """A proxy in front of a platform. It stays up while the platform restarts."""

    is_paused: bool
    """If true, new requests are refused, so that the platform can become idle and stop."""

    def listening(self) -> contextlib.AbstractContextManager[None]: ...


@dataclass(frozen=True)
class Command:
    """How to start a platform, and how to monitor it and clean up after it."""

    arguments: Sequence[str]
    environment: Mapping[str, str]
    is_ready: Callable[[], bool]
    warning: str | None = None
    has_metrics_port: bool = True
    critical_process: str | None = None
    """The name of processes that the platform cannot work without, and does not restart.

    If it is set, we restart the platform when one of them dies, or when the platform itself does.
    """
    failure_text: bytes | None = None
    """Output which shows that the start has failed, on a platform that would retry for ever."""
    proxy: Proxy | None = None
    leftover_files: Callable[[], Iterable[Path]] = list
    """Lists the files that the platform normally deletes, but leaves behind if it is killed."""
    restart_file: Path | None = None
    """A file that the platform creates to ask for a restart."""
