"""One runtime's metrics, over all the bundles that it has loaded. No counter ever falls."""

import itertools
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from shared_core.api.settings import Settings
from shared_core.monitor.catalogue import METRICS, Readings, bounds
from shared_core.monitor.meter import Meter
from shared_core.pipeline.executor import run_stages
from shared_core.pipeline.pipeline import Pipeline
from shared_core.stages.batch import Batch
from shared_core.system import forks

_CACHE_COUNTERS = {
    "shared_hits": "laya_shared_cache_hit_total",
    "near": "laya_similarity_pass_total",
    "near_and_sure": "laya_reuse_threshold_over_total",
}
_CACHE_GAUGES = {
    "entries": "laya_cache_size",
    "disagreement": "laya_cache_disagreement_ratio",
    "max_disagreement": "laya_cache_disagreement_budget_ratio",
}


@dataclass
class _Loaded:
    pipeline: "weakref.ref[Pipeline]"
    meter: Meter
    stages: Readings = field(default_factory=dict)
    """The counters that its stages keep, as they last were."""


class RuntimeMetrics:
    def __init__(self) -> None:
        self._loaded: list[_Loaded] = []
        self._of_the_gone: Readings = {}
        self._lock = forks.work_lock()

    def add(self, pipeline: Pipeline) -> None:
        self._counters()
        with self._lock:
            self._loaded.append(_Loaded(weakref.ref(pipeline), pipeline.recorder.meter))

    def read(self, current: Pipeline) -> Readings:
        """The gauges are those of the bundle that serves."""
        found, recorder = self._counters(), current.recorder
        found |= _named(current.cache.stats(), _CACHE_GAUGES)
        active = current.ladder.stats()["rung"]
        for rung in dict.fromkeys([*current.ladder.status, active]):
            found["laya_active_rung", rung] = int(rung == active)
        found |= recorder.rechecks.read()
        return found | (recorder.window.read() if recorder.window else {})

    def _counters(self) -> Readings:
        with self._lock:
            present: Readings = {}
            for own in list(self._loaded):
                if pipeline := own.pipeline():
                    own.stages = _stage_counters(pipeline)
                else:
                    self._loaded.remove(own)
                _add(present if pipeline else self._of_the_gone, own.meter.read() | own.stages)
            return _add(present, self._of_the_gone)


def _add(total: Readings, more: Readings) -> Readings:
    total.update({series: total.get(series, 0) + value for series, value in more.items()})
    return total


def _named(stats: dict[str, Any], names: dict[str, str]) -> Readings:
    return {(name,): stats[key] for key, name in names.items() if key in stats}


def _stage_counters(pipeline: Pipeline) -> Readings:
    found = _named(pipeline.cache.stats(), _CACHE_COUNTERS)
    for move in pipeline.ladder.stats()["moves"]:
        found["laya_rung_moves_total", move["rung"], move["reason"]] = move["count"]
    if tracer := pipeline.recorder.tracer:
        found["laya_trace_dropped_total",] = tracer.dropped
    return found


def recheck(pipeline: Pipeline) -> None:
    """Decide a sample of the served records again without the cache, and note if they agree."""
    pipeline.recorder.rechecks.run(partial(_agrees, pipeline))


def _agrees(pipeline: Pipeline, served: Batch) -> bool:
    again = pipeline.parser.again(served)
    run_stages(pipeline.with_counts(served.counts), again)
    return pipeline.reporter.answer(served, 0) == pipeline.reporter.answer(again, 0)


def as_plain(readings: Readings, settings: Settings) -> dict[str, list[dict[str, Any]]]:
    """For each metric, a dict for each series: its labels, and its `value` or its buckets."""
    plain = defaultdict(list)
    for (name, *labels), value in readings.items():
        series: dict[str, Any] = dict(zip(METRICS[name].labels, labels, strict=True))
        if isinstance(value, np.ndarray):
            counts = list(itertools.accumulate(map(int, value[0])))
            series["buckets"] = dict(zip(bounds(name, settings), counts, strict=False))
            series |= {"count": counts[-1], "sum": float(value[1].sum())}
        else:
            series["value"] = value
        plain[name].append(series)
    return dict(plain)
