"""Handing the metrics to a platform, in the background, so that no request waits for its API."""

import logging
from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np

from shared_core.monitor.catalogue import METRICS, Readings
from shared_core.system.tasks import PeriodicTask

log = logging.getLogger("laya_plugins")

SECONDS_BETWEEN = 2.0

Labels = dict[str, str]


class Sink(Protocol):
    """A platform's own metrics. `name` is one of `METRICS`."""

    def add(self, name: str, labels: Labels, amount: float) -> None:
        """`amount` is 0 only for a new series."""

    def set(self, name: str, labels: Labels, value: float) -> None: ...

    def observe(self, name: str, labels: Labels, value: float, times: int) -> None: ...


class Publisher:
    """`readers` gives the readings of each model."""

    def __init__(self, readers: Mapping[str, Callable[[], Readings]], sink: Sink) -> None:
        self._readers, self._sink = readers, sink
        self._sent: dict[str, Readings] = {model: {} for model in readers}
        self._task = PeriodicTask(
            "laya-metrics", self._publish_all, delay=SECONDS_BETWEEN, runs_in_child=False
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
        return SECONDS_BETWEEN

    def _publish(self, model: str, readings: Readings, sent: Readings) -> None:
        # No platform can take a series back, so a gauge that a reload has ended becomes NaN.
        ended = dict.fromkeys(sent.keys() - readings.keys(), np.nan)
        for series, value in (readings | ended).items():
            name, metric = series[0], METRICS[series[0]]
            labels = {"model": model, **dict(zip(metric.labels, series[1:], strict=True))}
            more = value - sent.get(series, 0)
            if metric.kind == "gauge":
                self._sink.set(name, labels, float(value))
            elif metric.kind == "histogram":
                # Each bucket's mean, as often as it was hit: counts and sum both come out exact.
                for times, total in more.T[more[0] > 0].tolist():
                    self._sink.observe(name, labels, _tidy(total / times), int(times))
            elif more > 0 or series not in sent:
                self._sink.add(name, labels, float(more))
            sent[series] = value


def _tidy(mean: float) -> float:
    """Rounding must not lift a value that is on a bucket's bound into the next."""
    return float(f"{mean:.12g}")
