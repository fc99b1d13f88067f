"""Sends the metrics to a platform in the background, so that no request waits for its API."""

import logging
from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np

from shared_core.monitor.catalogue import METRICS, Readings
from shared_core.system.tasks import PeriodicTask

log = logging.getLogger("laya_plugins")

INTERVAL_SECONDS = 2.0

Labels = dict[str, str]


class Sink(Protocol):
    """A platform's metrics API. Each `name` is a key of `METRICS`."""

    def add(self, name: str, labels: Labels, amount: float) -> None:
        """Increase a counter. `amount` is 0 only for a new series."""

    def set(self, name: str, labels: Labels, value: float) -> None:
        """Set a gauge."""

    def observe(self, name: str, labels: Labels, value: float, times: int) -> None:
        """Add `value` to a histogram, `times` times."""


class Publisher:
    """Periodically sends what has changed in each model's metrics to a `Sink`.

    Args:
        readers: For each model's name, a function that returns its current readings.
        sink: The platform's metrics API.
    """

    def __init__(self, readers: Mapping[str, Callable[[], Readings]], sink: Sink) -> None:
        self._readers, self._sink = readers, sink
        self._sent: dict[str, Readings] = {model: {} for model in readers}
        self._task = PeriodicTask(
            "laya-metrics", self._publish_all, delay=INTERVAL_SECONDS, runs_in_child=False
        )
        self._task.start()

    def close(self) -> None:
        """Stop the background task, and publish one last time."""
        self._task.stop()
        self._publish_all()

    def _publish_all(self) -> float:
        for model, read in self._readers.items():
            try:
                self._publish(model, read(), self._sent[model])
            except Exception:
                log.exception("%s: its metrics could not be published", model)
        return INTERVAL_SECONDS

    def _publish(self, model: str, readings: Readings, sent: Readings) -> None:
        # No platform can delete a series, so a gauge that is gone after a reload is set to NaN.
        removed = dict.fromkeys(sent.keys() - readings.keys(), np.nan)
        for series, value in (readings | removed).items():
            name, metric = series[0], METRICS[series[0]]
            labels = {"model": model, **dict(zip(metric.labels, series[1:], strict=True))}
            increase = value - sent.get(series, 0)
            if metric.kind == "gauge":
                self._sink.set(name, labels, float(value))
            elif metric.kind == "histogram":
                # Observing each bucket's mean once per hit makes both the counts and the sum exact.
                for times, total in increase.T[increase[0] > 0].tolist():
                    self._sink.observe(name, labels, _round_mean(total / times), int(times))
            elif increase > 0 or series not in sent:
                self._sink.add(name, labels, float(increase))
            sent[series] = value


def _round_mean(mean: float) -> float:
    """Drop floating-point error, which could push a mean on a bucket's bound into the next."""
    return float(f"{mean:.12g}")
