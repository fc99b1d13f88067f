"""Our metrics as Triton's custom ones, each change to which is a round trip to the server."""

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
        self._one(name, labels).increment(amount)

    def set(self, name: str, labels: Labels, value: float) -> None:
        if self._gauges.get(series := self._one(name, labels)) != value:
            series.set(value)
            self._gauges[series] = value

    def observe(self, name: str, labels: Labels, value: float, times: int) -> None:
        """As the counters that a histogram is made of, since Triton's takes one value a trip."""
        edges = bounds(name, self._settings)
        for at, edge in enumerate([*map(str, edges), "+Inf"]):
            bucket = self._one(name, labels | {"le": edge}, "_bucket")
            if at >= bisect.bisect_left(edges, value):
                bucket.increment(float(times))
        self._one(name, labels, "_count").increment(float(times))
        self._one(name, labels, "_sum").increment(value * times)

    def close(self) -> None:
        """Triton wants each series let go before its family."""
        self._gauges.clear()
        self._series.clear()
        self._families.clear()

    def _one(self, metric: str, labels: Labels, suffix: str = "") -> Any:
        name, (kind, text, _) = metric + suffix, METRICS[metric]
        if name not in self._families:
            family = self._triton.MetricFamily
            own = family.GAUGE if kind == "gauge" else family.COUNTER
            self._families[name] = family(name=name, description=text, kind=own)
        if (key := (name, *labels.values())) not in self._series:
            # No two instances may share a series: it goes when either of them is unloaded.
            self._series[key] = self._families[name].Metric(labels | {"pid": str(os.getpid())})
        return self._series[key]
