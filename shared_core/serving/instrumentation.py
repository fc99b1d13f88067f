"""Records each finished request: its metrics, a line in the log, and a span.

The last two hold no value from a record, and so not an error's message either.
"""

import logging
from time import perf_counter
from typing import Any

from shared_core.api.decision import Decisions
from shared_core.api.errors import LayaError
from shared_core.pipeline.request import Request
from shared_core.serving import spans
from shared_core.stages.arbiter.decisions import BatchDecisions

log = logging.getLogger("laya_plugins")


def record(
    request: Request, answer: Decisions | LayaError, started_at: float | None = None
) -> None:
    """Record a request's answer. `started_at` is when it left the queue, if it ever did."""
    error = answer if isinstance(answer, LayaError) else None
    request.count(error, started_at)
    level, caller = logging.INFO if error else logging.DEBUG, request.caller
    if not ((caller.traceparent or log.isEnabledFor(level)) and request.parts):
        return
    now, manifest = perf_counter(), request.parts[0].pipeline.manifest
    seconds, error_name = now - request.admitted_at, type(error).__name__ if error else ""
    fields: dict[str, Any] = {"model": manifest.name, "records": request.rows}
    fields |= {"request_id": caller.request_id} if caller.request_id else {}
    log.log(
        level,
        "request %r to %s: %s in %.1f ms",
        caller.request_id,
        manifest.name,
        error_name or f"{request.rows} decided",
        1e3 * seconds,
        extra={"fields": fields | {"ms": round(1e3 * seconds, 3), "error": error_name or None}},
    )
    if caller.traceparent and spans.provider():
        fields["queue_ms"] = 1e3 * ((started_at or now) - request.admitted_at)
        fields |= {"version": manifest.version} if error else _describe(request)
        try:
            spans.record(caller, seconds, {f"laya.{k}": v for k, v in fields.items()}, error_name)
        except Exception:  # the SDK lets a host's sampler or span processor raise
            log.exception("the span of request %r could not be recorded", caller.request_id)


def _describe(request: Request) -> dict[str, Any]:
    """Summarise the decisions. Where several records differ, a field lists their values."""
    parts = [p.decisions for p in request.parts if isinstance(p.decisions, BatchDecisions)]
    decisions, fields = [decision for part in parts for decision in part], dict[str, Any]()
    for name in ("action", "source", "rung", "version"):
        if values := sorted({getattr(decision, name) for decision in decisions} - {None}):
            fields[name] = values[0] if len(values) == 1 else values
    if len(decisions) == 1:
        fields["decision_id"] = decisions[0].id
    for batch in (part._batch for part in parts):
        started, rules_ended, scoring_ended, arbiter_ended = batch.timestamps
        stages = {
            "rules": rules_ended - started,
            "cache": max(scoring_ended - rules_ended - batch.model_seconds, 0),
            "model": batch.model_seconds,
            "arbiter": arbiter_ended - scoring_ended,
        }
        for stage, seconds in stages.items():
            fields[f"{stage}_ms"] = fields.get(f"{stage}_ms", 0) + 1e3 * seconds
    return fields
