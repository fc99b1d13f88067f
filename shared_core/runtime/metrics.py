"""One runtime's metrics, summed over every bundle that it has loaded, so no counter decreases."""

import itertools
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any, get_args

import numpy as np

from shared_core.api.settings import Settings
from shared_core.monitor.catalogue import METRICS, Readings, bounds
from shared_core.monitor.meter import Meter
from shared_core.pipeline.executor import run_stages
from shared_core.pipeline.pipeline import Pipeline
from shared_core.runtime.rollouts.rollout import State
from shared_core.stages.batch import Batch
from shared_core.system import forks

_CACHE_COUNTERS = {
    "shared_hits": "laya_shared_cache_hit_total",
    "near": "laya_similarity_pass_total",
    "near_and_sure": "laya_reuse_threshold_over_total",
}
_CACHE_GAUGES = {
    "entries": "laya_cache_size",
    "examples": "laya_student_examples",
    "disagreement": "laya_cache_disagreement_ratio",
    "max_disagreement": "laya_cache_disagreement_budget_ratio",
}
_ROLLOUT_GAUGES = {
    "share": "laya_rollout_share",
    "disagreement": "laya_rollout_disagreement_ratio",
    "errors": "laya_rollout_error_ratio",
}


@dataclass
class _TrackedPipeline:
    pipeline: "weakref.ref[Pipeline]"
    meter: Meter
    stage_counters: Readings = field(default_factory=dict)
    """The last values read from the stages' counters, for use once the pipeline is freed."""


class RuntimeMetrics:
    """Sums the counters of the live pipelines and of those that have been freed."""

    def __init__(self) -> None:
        self._tracked: list[_TrackedPipeline] = []
        self._retired_totals: Readings = {}
        self._lock = forks.work_lock()

    def add(self, pipeline: Pipeline) -> None:
        """Include a new pipeline in the totals."""
        self._counters()
        with self._lock:
            self._tracked.append(_TrackedPipeline(weakref.ref(pipeline), pipeline.recorder.meter))

    def read(self, current: Pipeline) -> Readings:
        """Return the counters of all pipelines, and the gauges of `current`, which is serving."""
        readings, recorder = self._counters(), current.recorder
        readings |= _as_readings(current.cache.stats(), _CACHE_GAUGES)
        active = current.ladder.stats()["rung"]
        for rung in dict.fromkeys([*current.ladder.status, active]):
            readings["laya_active_rung", rung] = int(rung == active)
        for reason, holds in current.ladder.why_gpu_is_unused().items():
            readings["laya_gpu_unused", reason] = int(holds)
        if gpu := current.ladder.gpu:
            readings["laya_cuda_min_rows",] = max(gpu.min_rows, 1)
        readings |= recorder.rechecks.read()
        return readings | (recorder.window.read() if recorder.window else {})

    def _counters(self) -> Readings:
        with self._lock:
            live_totals: Readings = {}
            for tracked in list(self._tracked):
                if pipeline := tracked.pipeline():
                    tracked.stage_counters = _stage_counters(pipeline)
                else:
                    self._tracked.remove(tracked)
                _add(
                    live_totals if pipeline else self._retired_totals,
                    tracked.meter.read() | tracked.stage_counters,
                )
            return _add(live_totals, self._retired_totals)


def _add(total: Readings, addition: Readings) -> Readings:
    total.update({series: total.get(series, 0) + value for series, value in addition.items()})
    return total


def _as_readings(stats: dict[str, Any], names: dict[str, str]) -> Readings:
    return {(name,): stats[key] for key, name in names.items() if key in stats}


def _stage_counters(pipeline: Pipeline) -> Readings:
    readings = _as_readings(pipeline.cache.stats(), _CACHE_COUNTERS)
    for move in pipeline.ladder.stats()["moves"]:
        readings["laya_rung_moves_total", move["rung"], move["reason"]] = move["count"]
    if tracer := pipeline.recorder.tracer:
        readings["laya_trace_dropped_total",] = tracer.dropped
    return readings


def of_rollout(stats: dict[str, Any] | None) -> Readings:
    """Return the gauges of the current or the last rollout, given its `stats`."""
    state, is_running = stats and stats["state"], stats and stats["state"] in ("shadow", "canary")
    figures = stats if stats and is_running else dict.fromkeys(_ROLLOUT_GAUGES, 0.0)
    states: Readings = {("laya_rollout_state", s): int(s == state) for s in get_args(State)}
    return states | _as_readings(figures, _ROLLOUT_GAUGES)


def recheck(pipeline: Pipeline) -> None:
    """Decide a sample of the served records again without the cache, and note if they agree."""
    pipeline.recorder.rechecks.run(partial(_agrees, pipeline))


def _agrees(pipeline: Pipeline, served: Batch) -> bool:
    repeated = pipeline.parser.fresh_copy(served)
    run_stages(pipeline.as_when_decided(served), repeated)
    return pipeline.reporter.answer(served, 0) == pipeline.reporter.answer(repeated, 0)


def to_plain_data(readings: Readings, settings: Settings) -> dict[str, list[dict[str, Any]]]:
    """Convert readings to plain data for `Runtime.stats`.

    Returns:
        For each metric, a list with one dict per series. The dict has the series' labels, and
        either its `value` or its cumulative `buckets`, `count` and `sum`.
    """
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
