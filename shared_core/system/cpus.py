"""Works out how many CPUs this process can use, and pins it to cores."""

import contextlib
import logging
import os
import socket
from pathlib import Path

from shared_core.api.settings import Settings

log = logging.getLogger("laya_plugins")

CGROUP = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")

_core_locks: list[socket.socket] = []
"""One bound socket for each core that this process is pinned to, which reserves the core."""


def threads_for(settings: Settings) -> int:
    """Return the number of threads for a model: the setting `threads`, or one for each CPU."""
    return settings.threads or cpus_per_replica(settings)


def cpus_per_replica(settings: Settings) -> int:
    """Return how many CPUs one replica has: its pinned cores, or else an equal share."""
    return len(_core_locks) or max(1, usable_cpus() // settings.replicas)


def usable_cpus() -> int:
    """Return the smaller of the CPU affinity and the cgroup quotas, which ONNX Runtime ignores."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # In a container, the process's cgroup is the root. Under systemd, it is further down.
    process_cgroup = Path()
    with contextlib.suppress(OSError, IndexError):
        process_cgroup = Path(MEMBERSHIP.read_text().split("0::/")[1].partition("\n")[0])
    limits = [[CGROUP / group / "cpu.max"] for group in (process_cgroup, *process_cgroup.parents)]
    for files in [*limits, [CGROUP / f"cpu/cpu.cfs_{name}_us" for name in ("quota", "period")]]:
        with contextlib.suppress(OSError, ValueError):  # another cgroup version, or no limit
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            cpus = min(cpus, quota // period) if quota > 0 else cpus
    return max(1, cpus)


def pin(settings: Settings) -> None:
    """Permanently pin this process to its share of the cores that no other replica has taken."""
    if _core_locks:
        return
    if not hasattr(os, "sched_setaffinity"):
        log.warning("pin_cores works only on Linux, and is ignored")
        return
    core_count, cores = cpus_per_replica(settings), set()
    for core in sorted(os.sched_getaffinity(0)):
        # A socket bound to an abstract name serves as a lock with no file, which is released
        # however the process ends. Nothing listens on it.
        core_lock = socket.socket(socket.AF_UNIX)
        try:
            core_lock.bind(f"\0laya-plugins-core-{core}")
        except OSError:
            core_lock.close()
            continue
        _core_locks.append(core_lock)
        cores.add(core)
        if len(cores) == core_count:
            break
    if not cores:
        log.warning("pin_cores: other replicas have taken every core, so this one is not pinned")
        return
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)
