groups:
  - name: laya
    rules:
      - alert: LayaOverBudget # replace 0.0328 with your budget_ms, in seconds
        expr: >-
          sum by (model) (rate(laya_request_latency_seconds_bucket{le="0.0328"}[5m]))
          / sum by (model) (rate(laya_request_latency_seconds_count[5m])) < 0.99
        for: 10m
        annotations: { summary: "{{ $labels.model }}: over 1% of requests miss the latency budget" }
      - alert: LayaRefusingRequests
        expr: >-
          sum by (model) (rate(laya_request_errors_total{error=~"Overloaded|Unavailable"}[5m]))
          / sum by (model) (rate(laya_request_latency_seconds_count[5m])) > 0.001
        for: 5m
        annotations: { summary: "{{ $labels.model }}: valid requests are being refused" }
      - alert: LayaWithoutModel
        expr: max by (model) (laya_active_rung{rung=~"reference|rules"}) > 0
        for: 1m
        annotations: { summary: "{{ $labels.model }}: a replica is on its last rungs" }
      - alert: LayaGpuUnused
        expr: max by (model, reason) (laya_gpu_unused) > 0
        for: 5m
        annotations: { summary: "{{ $labels.model }}: a GPU is unused ({{ $labels.reason }})" }
      - alert: LayaCacheOverBudget
        expr: laya_cache_disagreement_ratio > laya_cache_disagreement_budget_ratio
        for: 30m
        annotations: { summary: "{{ $labels.model }}: the cache changes too many answers" }
      - alert: LayaInconsistent
        expr: min by (model) (laya_decision_consistency_ratio) < 0.99
        for: 30m
        annotations: { summary: "{{ $labels.model }}: records decided again get other answers" }
      - alert: LayaFeatureDrift
        expr: avg by (model, feature) (laya_feature_drift_psi >= 0) > 0.2
        for: 1h
        annotations: { summary: "{{ $labels.model }}: {{ $labels.feature }} has drifted" }
      - alert: LayaActionDrift
        expr: avg by (model) (laya_action_drift_psi >= 0) > 0.2
        for: 1h
        annotations: { summary: "{{ $labels.model }}: the mix of actions has drifted" }
      - alert: LayaRolledBack
        expr: max by (model) (laya_rollout_state{state="rolled back"}) > 0
        annotations: { summary: "{{ $labels.model }}: a canary was rolled back" }
      - alert: LayaReloadRefused
        expr: sum by (model) (increase(laya_reloads_total{result="refused"}[15m])) > 0
        annotations: { summary: "{{ $labels.model }}: a changed bundle did not load" }
      - alert: LayaTraceIncomplete
        expr: sum by (model) (increase(laya_trace_dropped_total[15m])) > 0
        annotations: { summary: "{{ $labels.model }}: decisions are missing from the trace" }
      - alert: LayaRedisDown
        expr: min by (model) (laya_redis_up) == 0
        for: 1m
        annotations: { summary: "{{ $labels.model }}: windows are missing, and if_missing decides" }
      - alert: LayaRedisLostEvents
        expr: sum by (model) (increase(laya_redis_rollbacks_total[15m])) > 0
        annotations: { summary: "{{ $labels.model }}: Redis lost window events; see the log" }
      - alert: LayaWindowsFull
        expr: >-
          sum by (model) (increase(laya_window_evictions_total[15m])) > 0
          or sum by (model) (increase(laya_window_dropped_events_total[15m])) > 0
        annotations: { summary: "{{ $labels.model }}: some windowed totals are too low" }
