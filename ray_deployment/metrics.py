"""Publishes metrics through Ray Serve, which exports each as `ray_<name>` with replica labels."""

from typing import Any
from urllib.parse import quote

from ray.serve import metrics

from shared_core.api.settings import Settings
from shared_core.monitor.catalogue import METRICS, bounds
from shared_core.monitor.publisher import Labels


class RaySink:
    def __init__(self, settings: Settings) -> None:
        self._metrics: dict[str, Any] = {}
        for name, (kind, description, labels) in METRICS.items():
            tag_keys: Any = ("model", *labels)
            if kind == "histogram":
                self._metrics[name] = metrics.Histogram(
                    name, description, bounds(name, settings), tag_keys
                )
            elif kind == "gauge":
                self._metrics[name] = metrics.Gauge(name, description, tag_keys)
            else:  # Ray adds the suffix
                self._metrics[name] = metrics.Counter(
                    name.removesuffix("_total"), description, tag_keys
                )

    def add(self, name: str, labels: Labels, amount: float) -> None:
        if amount:  # Ray rejects 0, so a series appears only with its first increment
            self._metrics[name].inc(amount, _tags(labels))

    def set(self, name: str, labels: Labels, value: float) -> None:
        self._metrics[name].set(value, _tags(labels))

    def observe(self, name: str, labels: Labels, value: float, times: int) -> None:
        tags = _tags(labels)
        for _ in range(times):
            self._metrics[name].observe(value, tags)


def _tags(labels: Labels) -> Labels:
    """Percent-encode label values that are not ASCII, which Ray rejects."""
    return {key: value if value.isascii() else quote(value) for key, value in labels.items()}
