"""Our metrics as Ray Serve's, which exports each as `ray_<name>` with its replica's labels."""

from typing import Any
from urllib.parse import quote

from ray.serve import metrics

from shared_core.api.settings import Settings
from shared_core.monitor.catalogue import METRICS, bounds
from shared_core.monitor.publisher import Labels


class RaySink:
    def __init__(self, settings: Settings) -> None:
        self._metrics: dict[str, Any] = {}
        for name, (kind, text, labels) in METRICS.items():
            keys: Any = ("model", *labels)
            if kind == "histogram":
                self._metrics[name] = metrics.Histogram(name, text, bounds(name, settings), keys)
            elif kind == "gauge":
                self._metrics[name] = metrics.Gauge(name, text, keys)
            else:  # Ray adds the suffix
                self._metrics[name] = metrics.Counter(name.removesuffix("_total"), text, keys)

    def add(self, name: str, labels: Labels, amount: float) -> None:
        if amount:  # Ray refuses 0, so a series begins with its first count
            self._metrics[name].inc(amount, _tags(labels))

    def set(self, name: str, labels: Labels, value: float) -> None:
        self._metrics[name].set(value, _tags(labels))

    def observe(self, name: str, labels: Labels, value: float, times: int) -> None:
        tags = _tags(labels)
        for _ in range(times):
            self._metrics[name].observe(value, tags)


def _tags(labels: Labels) -> Labels:
    """Ray takes only ASCII, so any other value is percent-encoded."""
    return {key: own if own.isascii() else quote(own) for key, own in labels.items()}
