"""Our metrics in prometheus_client, which BentoML sums over its workers at `/metrics`."""

import os
from pathlib import Path
from typing import Any

import psutil

from shared_core.api.settings import Settings
from shared_core.monitor.catalogue import METRICS, bounds
from shared_core.monitor.publisher import Labels


class BentoSink:
    def __init__(self, settings: Settings) -> None:
        # Not before the worker runs: BentoML must first have told it where workers keep values.
        import prometheus_client as prometheus
        from prometheus_client import multiprocess

        if folder := os.environ.get("PROMETHEUS_MULTIPROC_DIR"):
            for file in Path(folder).glob("gauge_liveall_*.db"):  # of a worker that this replaces
                if not psutil.pid_exists(pid := int(file.stem.rpartition("_")[2])):
                    multiprocess.mark_process_dead(pid)  # type: ignore[no-untyped-call]
        self._metrics: dict[str, Any] = {}
        for name, (kind, text, labels) in METRICS.items():
            options: dict[str, Any] = {"labelnames": ("model", *labels), "registry": None}
            if kind == "histogram":
                made: Any = prometheus.Histogram(
                    name, text, buckets=bounds(name, settings), **options
                )
            elif kind == "gauge":
                made = prometheus.Gauge(name, text, multiprocess_mode="liveall", **options)
            else:
                made = prometheus.Counter(name, text, **options)
            self._metrics[name] = made

    def add(self, name: str, labels: Labels, amount: float) -> None:
        self._metrics[name].labels(**labels).inc(amount)

    def set(self, name: str, labels: Labels, value: float) -> None:
        self._metrics[name].labels(**labels).set(value)

    def observe(self, name: str, labels: Labels, value: float, times: int) -> None:
        series = self._metrics[name].labels(**labels)
        for _ in range(times):
            series.observe(value)
