"""How many threads this process can really run, and on which cores."""

import contextlib
import logging
import os
import socket
from pathlib import Path

from shared_core.api.settings import Settings

log = logging.getLogger("laya_plugins")

CGROUP = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")

_claims: list[socket.socket] = []
"""One for each core that this process is pinned to."""


def threads_for(settings: Settings) -> int:
    return settings.threads or cpus_a_replica(settings)


def cpus_a_replica(settings: Settings) -> int:
    return len(_claims) or max(1, usable_cpus() // settings.replicas)


def usable_cpus() -> int:
    """The least of CPU affinity and the quotas on this process, which ONNX Runtime would ignore."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    own = Path()  # in a container the root is its group; under systemd, one further down
    with contextlib.suppress(OSError, IndexError):
        own = Path(MEMBERSHIP.read_text().split("0::/")[1].partition("\n")[0])
    limits = [[CGROUP / group / "cpu.max"] for group in (own, *own.parents)]
    for files in [*limits, [CGROUP / f"cpu/cpu.cfs_{name}_us" for name in ("quota", "period")]]:
        with contextlib.suppress(OSError, ValueError):  # not this version of cgroups, or "max"
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            cpus = min(cpus, quota // period) if quota > 0 else cpus
    return max(1, cpus)


def pin(settings: Settings) -> None:
    """Keep this process, for good, to its share of the cores that no other replica has taken."""
    if _claims:
        return
    if not hasattr(os, "sched_setaffinity"):
        log.warning("pin_cores works only on Linux, and is ignored")
        return
    wanted, cores = cpus_a_replica(settings), set()
    for core in sorted(os.sched_getaffinity(0)):
        # An abstract name is a lock with no file: it is freed however the process ends. Nothing
        # listens on it.
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0laya-plugins-core-{core}")
        except OSError:
            claim.close()
            continue
        _claims.append(claim)
        cores.add(core)
        if len(cores) == wanted:
            break
    if not cores:
        log.warning("pin_cores: other replicas have taken every core, so this one is not pinned")
        return
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)
