"""How many threads this process can really run."""

import os
from pathlib import Path

from shared_core.settings import Settings

CGROUP = Path("/sys/fs/cgroup")


def threads_for(settings: Settings, cgroup: Path = CGROUP) -> int:
    """One replica's share of the machine, unless the setting `threads` says otherwise."""
    return settings.threads or max(1, usable_cpus(cgroup) // settings.replicas)


def usable_cpus(cgroup: Path = CGROUP) -> int:
    """The lesser of CPU affinity and the container's quota, which ONNX Runtime would ignore."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2, then v1
        try:
            quota, period = map(int, " ".join((cgroup / f).read_text() for f in files).split())
        except (OSError, ValueError):  # not this version, or "max"
            continue
        if quota > 0:
            return max(1, min(cpus, quota // period))
    return cpus
