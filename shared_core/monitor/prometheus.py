"""Publishes metrics through prometheus_client."""

from typing import Any

from shared_core.api.settings import Settings
from shared_core.monitor.catalogue import METRICS, bounds
from shared_core.monitor.publisher import Labels


class PrometheusSink:
    """A `Sink`. Without a `registry`, the values go only to the files of multi-process mode."""

    def __init__(self, settings: Settings, registry: Any = None) -> None:
        # Imported late, because BentoML must first set the folder where workers store their values.
        import prometheus_client as prometheus

        self._metrics: dict[str, Any] = {}
        for name, (kind, description, labels) in METRICS.items():
            options: dict[str, Any] = {"labelnames": ("model", *labels), "registry": registry}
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
