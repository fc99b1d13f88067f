"""The metrics of one worker. BentoML sums its workers' values at `/metrics`."""

import os
from pathlib import Path

import psutil

from shared_core.api.settings import Settings
from shared_core.monitor.prometheus import PrometheusSink


def open_sink(settings: Settings) -> PrometheusSink:
    """Return this worker's sink, after removing the gauges of any dead worker that it replaces."""
    from prometheus_client import multiprocess  # late, for the reason given in `PrometheusSink`

    if folder := os.environ.get("PROMETHEUS_MULTIPROC_DIR"):
        for file in Path(folder).glob("gauge_liveall_*.db"):
            if not psutil.pid_exists(pid := int(file.stem.rpartition("_")[2])):
                multiprocess.mark_process_dead(pid)  # type: ignore[no-untyped-call]
    return PrometheusSink(settings)
