"""Publishes metrics through prometheus_client. BentoML sums its workers' values at `/metrics`."""

import os
from pathlib import Path
from typing import Any

import psutil

from shared_core.api.settings import Settings
from shared_core.monitor.catalogue import METRICS, bounds
from shared_core.monitor.publisher import Labels


class BentoSink:
    def __init__(self, settings: Settings) -> None:
        # Imported late, because BentoML must first set the folder where workers store their values.
        import prometheus_client as prometheus
        from prometheus_client import multiprocess

        if folder := os.environ.get("PROMETHEUS_MULTIPROC_DIR"):
            # Remove the gauges of any dead worker that this one replaces.
            for file in Path(folder).glob("gauge_liveall_*.db"):
                if not psutil.pid_exists(pid := int(file.stem.rpartition("_")[2])):
                    multiprocess.mark_process_dead(pid)  # type: ignore[no-untyped-call]
        self._metrics: dict[str, Any] = {}
        for name, (kind, description, labels) in METRICS.items():
            options: dict[str, Any] = {"labelnames": ("model", *labels), "registry": None}
            if kind == "histogram":
                metric: Any = prometheus.Histogram(
                    name, description, buckets=bounds(name, settings), **options
                )
            elif kind == "gauge":
                metric = prometheus.Gauge(name, description, multiprocess_mode="liveall", **options)
            else:
                metric = prometheus.Counter(name, description, **options)
            self._metrics[name] = metric

    def add(self, name: str, labels: Labels, amount: float) -> None:
        self._metrics[name].labels(**labels).inc(amount)

    def set(self, name: str, labels: Labels, value: float) -> None:
        self._metrics[name].labels(**labels).set(value)

    def observe(self, name: str, labels: Labels, value: float, times: int) -> None:
        series = self._metrics[name].labels(**labels)
        for _ in range(times):
            series.observe(value)
