"""Following the addresses that a server's name resolves to, as a Kubernetes Service's pods change.

gRPC looks a name up again only when a connection fails, so by itself it never uses a new pod.
"""

import contextlib
import ipaddress
import re
import socket
import threading
import time
import urllib.request

REFRESH_SECONDS = 5.0


class Resolver:
    """Gives the gRPC target for one "host:port". No call waits for a look-up."""

    def __init__(self, address: str) -> None:
        self._target = self._address = address
        found = re.fullmatch(r"(?:dns:///)?([\w.-]+):(\d+)", address)
        self._host, self._port = found.groups() if found else ("", "")
        self._due_at = 0.0 if _is_ours_to_resolve(self._host) else float("inf")

    @property
    def authority(self) -> str:
        """The name that TLS and virtual hosts must see."""
        return f"{self._host}:{self._port}"

    def target(self) -> str:
        """Return the latest target, and start another look-up if one is due."""
        if time.monotonic() >= self._due_at:
            self._due_at = time.monotonic() + REFRESH_SECONDS
            with contextlib.suppress(RuntimeError):  # no thread can start while Python exits
                threading.Thread(target=self._look_up, name="laya-resolver", daemon=True).start()
        return self._target

    def _look_up(self) -> None:
        """A failure keeps the earlier addresses."""
        with contextlib.suppress(OSError, UnicodeError):
            found = socket.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
            hosts = sorted({str(entry[4][0]) for entry in found})
            if any(":" in host for host in hosts):
                mapped = (host if ":" in host else f"::ffff:{host}" for host in hosts)
                self._target = "ipv6:" + ",".join(f"[{host}]:{self._port}" for host in mapped)
            else:
                self._target = "ipv4:" + ",".join(f"{host}:{self._port}" for host in hosts)


def _is_ours_to_resolve(host: str) -> bool:
    """A literal address needs no look-up, and a proxy does its own."""
    with contextlib.suppress(ValueError):
        return not ipaddress.ip_address(host)
    has_proxy = urllib.request.getproxies().keys() & {"grpc", "https", "http"}
    return host not in ("", "localhost", "unix") and (
        not has_proxy or bool(urllib.request.proxy_bypass(host))
    )
