"""Every metric, by name. `docs/monitoring.md` describes each."""

from typing import Any, Literal, NamedTuple

from shared_core.api.settings import Settings


class Metric(NamedTuple):
    """The type, help text and label names of one metric."""

    kind: Literal["counter", "gauge", "histogram"]
    help: str
    labels: tuple[str, ...] = ()
    """The labels besides `model`. No label's value ever comes from a caller."""


REQUEST_LATENCY = "laya_request_latency_seconds"
BATCH_SIZE = "laya_batch_size"

METRICS = {
    REQUEST_LATENCY: Metric("histogram", "Time from accepting a request to answering it."),
    BATCH_SIZE: Metric("histogram", "Records in a batch."),
    "laya_request_errors_total": Metric("counter", "Requests that were refused.", ("error",)),
    "laya_stage_seconds_total": Metric("counter", "Time in each stage.", ("stage",)),
    "laya_stage_overruns_total": Metric(
        "counter", "Times that a stage exceeded its time budget.", ("stage",)
    ),
    "laya_decisions_total": Metric("counter", "Records decided.", ("version", "action", "source")),
    "laya_failed_records_total": Metric("counter", "Records answered with an error.", ("error",)),
    "laya_rule_matches_total": Metric("counter", "Records that a rule matched.", ("rule",)),
    "laya_rule_unknown_total": Metric(
        "counter", "Records for which a rule was settled by its if_missing.", ("rule",)
    ),
    "laya_cache_hit_total": Metric("counter", "Records that the cache scored.", ("source",)),
    "laya_cache_miss_total": Metric("counter", "Records that the model scored, not the cache."),
    "laya_similarity_pass_total": Metric(
        "counter", "Records whose cached neighbours reach similarity_threshold."
    ),
    "laya_reuse_threshold_over_total": Metric(
        "counter", "Records that reach both similarity_threshold and reuse_threshold."
    ),
    "laya_student_examples": Metric("gauge", "Examples that the student has learned and kept."),
    "laya_cache_size": Metric("gauge", "Entries in the cache."),
    "laya_cache_disagreement_ratio": Metric(
        "gauge", "Estimated share of answers that similar or learned hits changed."
    ),
    "laya_cache_disagreement_budget_ratio": Metric("gauge", "The bundle's max_disagreement."),
    "laya_active_rung": Metric("gauge", "1 for the rung that is tried first.", ("rung",)),
    "laya_rung_moves_total": Metric(
        "counter", "Rung demotions and recoveries.", ("rung", "reason")
    ),
    "laya_gpu_unused": Metric("gauge", "1 while the replica's GPU is unused.", ("reason",)),
    "laya_cuda_min_rows": Metric("gauge", "The smallest batch that goes to the GPU."),
    "laya_decision_consistency_ratio": Metric(
        "gauge", "Share of sampled answers that stayed the same when decided again."
    ),
    "laya_feature_drift_psi": Metric(
        "gauge", "PSI of a feature against the bundle's statistics.", ("feature",)
    ),
    "laya_action_drift_psi": Metric("gauge", "PSI of the actions against the bundle's statistics."),
    "laya_reloads_total": Metric("counter", "Reloads of the bundle.", ("result",)),
    "laya_rollout_state": Metric("gauge", "1 for the state of the latest rollout.", ("state",)),
    "laya_rollout_share": Metric("gauge", "Share of the traffic that a canary answers."),
    "laya_rollout_disagreement_ratio": Metric("gauge", "Share on which a candidate differs."),
    "laya_rollout_error_ratio": Metric("gauge", "Share on which only a candidate fails."),
    "laya_live_list_entries": Metric("gauge", "Live entries that are in effect.", ("list",)),
    "laya_stream_lag_records": Metric("gauge", "Records that wait in this consumer's partitions."),
    "laya_shared_cache_hit_total": Metric("counter", "Exact hits that came from Redis."),
    "laya_redis_up": Metric("gauge", "0 while Redis is being skipped."),
    "laya_redis_failures_total": Metric("counter", "Times that Redis was found to be down."),
    "laya_redis_rollbacks_total": Metric(
        "counter", "Times that Redis had lost window events, in a restart or a failover."
    ),
    "laya_window_backlog_events": Metric("gauge", "Events that wait for Redis to come back."),
    "laya_window_dropped_events_total": Metric("counter", "Events dropped from a full backlog."),
    "laya_window_evictions_total": Metric("counter", "Events evicted from a full window store."),
    "laya_trace_dropped_total": Metric(
        "counter", "Decisions left out of the trace because its queue was full."
    ),
}

Readings = dict[tuple[str, ...], Any]
"""Maps each series, as `(metric name, *label values)`, to its value.

A histogram's value is a `[2, buckets]` array: the count and the sum of the values in each bucket.
The buckets are not cumulative.
"""

_LATENCY_BOUNDS = (
    0.0001,
    0.00025,
    0.0005,
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    1.0,
    5.0,
)
_BATCH_SIZE_BOUNDS = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0, 1024.0, 4096.0)


def bounds(histogram: str, settings: Settings) -> list[float]:
    """Return the upper bounds of a histogram's buckets. One more bucket holds larger values."""
    budget = round(settings.budget_ms / 1000, 12)
    return sorted(
        {*_LATENCY_BOUNDS, budget} if histogram == REQUEST_LATENCY else _BATCH_SIZE_BOUNDS
    )
