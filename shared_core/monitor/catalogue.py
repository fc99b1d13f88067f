"""Every metric, by name. `docs/monitoring.md` describes each."""

from typing import Any, Literal, NamedTuple

from shared_core.api.settings import Settings


class Metric(NamedTuple):
    kind: Literal["counter", "gauge", "histogram"]
    help: str
    labels: tuple[str, ...] = ()
    """Beside `model`. Their values come from the bundle or from this code, never from a caller."""


REQUEST_LATENCY = "laya_request_latency_seconds"
BATCH_SIZE = "laya_batch_size"

METRICS = {
    REQUEST_LATENCY: Metric("histogram", "From a request's admission to its answer."),
    BATCH_SIZE: Metric("histogram", "Records in a batch."),
    "laya_request_errors_total": Metric("counter", "Requests that were refused.", ("error",)),
    "laya_stage_seconds_total": Metric("counter", "Time in each stage.", ("stage",)),
    "laya_stage_overruns_total": Metric("counter", "Times past a stage's budget.", ("stage",)),
    "laya_decisions_total": Metric("counter", "Records decided.", ("version", "action", "source")),
    "laya_failed_records_total": Metric("counter", "Records answered with an error.", ("error",)),
    "laya_rule_matches_total": Metric("counter", "Records that a rule matched.", ("rule",)),
    "laya_cache_hit_total": Metric("counter", "Records that the cache scored.", ("source",)),
    "laya_cache_miss_total": Metric("counter", "Records that the model scored instead."),
    "laya_similarity_pass_total": Metric("counter", "Records with near enough neighbours."),
    "laya_reuse_threshold_over_total": Metric("counter", "Those that were also sure enough."),
    "laya_cache_size": Metric("gauge", "Entries in the cache."),
    "laya_cache_disagreement_ratio": Metric("gauge", "Answers that similar hits changed."),
    "laya_cache_disagreement_budget_ratio": Metric("gauge", "The bundle's max_disagreement."),
    "laya_active_rung": Metric("gauge", "1 for the rung that is asked first.", ("rung",)),
    "laya_rung_moves_total": Metric("counter", "Demotions and returns.", ("rung", "reason")),
    "laya_decision_consistency_ratio": Metric("gauge", "Sampled answers that come out the same."),
    "laya_feature_drift_psi": Metric("gauge", "From the bundle's statistics.", ("feature",)),
    "laya_action_drift_psi": Metric("gauge", "From the bundle's statistics."),
    "laya_reloads_total": Metric("counter", "Changes of bundle.", ("result",)),
    "laya_shared_cache_hit_total": Metric("counter", "Exact hits that came from Redis."),
    "laya_redis_up": Metric("gauge", "0 while Redis is being skipped."),
    "laya_redis_failures_total": Metric("counter", "Calls of Redis that failed or timed out."),
    "laya_window_evictions_total": Metric("counter", "Keys whose counts were lost, for room."),
    "laya_trace_dropped_total": Metric("counter", "Decisions that the trace had no room for."),
}

Readings = dict[tuple[str, ...], Any]
"""From a metric's name, followed by its labels' values, to a number.

A histogram has `[2, buckets]` instead: the count and the sum of the values in each bucket alone.
"""

_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0)
_ROWS = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0, 1024.0, 4096.0)


def bounds(histogram: str, settings: Settings) -> list[float]:
    """The buckets' upper bounds. One more bucket holds what is above them."""
    budget = round(settings.budget_ms / 1000, 12)
    return sorted({*_SECONDS, budget} if histogram == REQUEST_LATENCY else _ROWS)
