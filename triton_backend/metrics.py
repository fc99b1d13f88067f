"""Publishes metrics as Triton custom metrics. Each update is a round trip to the server."""

import bisect
import os
from typing import Any

from shared_core.api.settings import Settings
from shared_core.monitor.catalogue import METRICS, bounds
from shared_core.monitor.publisher import Labels


class TritonSink:
    def __init__(self, triton: Any, settings: Settings) -> None:
        self._triton, self._settings = triton, settings
        self._families: dict[str, Any] = {}
        self._series: dict[tuple[str, ...], Any] = {}
        self._gauges: dict[Any, float] = {}

    def add(self, name: str, labels: Labels, amount: float) -> None:
        self._series_for(name, labels).increment(amount)

    def set(self, name: str, labels: Labels, value: float) -> None:
        if self._gauges.get(series := self._series_for(name, labels)) != value:
            series.set(value)
            self._gauges[series] = value

    def observe(self, name: str, labels: Labels, value: float, times: int) -> None:
        """Update a histogram, stored as counters. Triton's own type takes a trip per value."""
        edges = bounds(name, self._settings)
        for index, edge in enumerate([*map(str, edges), "+Inf"]):
            bucket = self._series_for(name, labels | {"le": edge}, "_bucket")
            if index >= bisect.bisect_left(edges, value):
                bucket.increment(float(times))
        self._series_for(name, labels, "_count").increment(float(times))
        self._series_for(name, labels, "_sum").increment(value * times)

    def close(self) -> None:
        """Release the metrics. Triton requires each series to be released before its family."""
        self._gauges.clear()
        self._series.clear()
        self._families.clear()

    def _series_for(self, metric: str, labels: Labels, suffix: str = "") -> Any:
        name, (kind, description, _) = metric + suffix, METRICS[metric]
        if name not in self._families:
            family = self._triton.MetricFamily
            triton_kind = family.GAUGE if kind == "gauge" else family.COUNTER
            self._families[name] = family(name=name, description=description, kind=triton_kind)
        if (key := (name, *labels.values())) not in self._series:
            # The pid keeps instances from sharing a series, which unloading either would delete.
            self._series[key] = self._families[name].Metric(labels | {"pid": str(os.getpid())})
        return self._series[key]
