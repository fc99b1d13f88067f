"""OpenTelemetry spans for the requests that come with a `traceparent`.

A span is made after its request has ended, from the times that the stages have already noted.
OpenTelemetry is imported only if it is configured.
"""

import os
import sys
import time
from collections.abc import Mapping
from functools import cache
from typing import Any

from shared_core.api.extras import require
from shared_core.api.options import TRACE_HEADERS, Caller
from shared_core.system.tasks import supervisor

ENDPOINTS = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT"
PROTOCOLS = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"
FLUSH_SECONDS = 2


def provider() -> Any:
    """Return the host's tracer provider, or else one for the standard variables, or else None."""
    if api := sys.modules.get("opentelemetry.trace"):
        host_provider = api.get_tracer_provider()
        if not isinstance(host_provider, api.ProxyTracerProvider | api.NoOpTracerProvider):
            return host_provider
    return _provider_from_environment()


def has_endpoint() -> bool:
    """Return whether the environment names a collector for spans."""
    exporters = os.environ.get("OTEL_TRACES_EXPORTER") or "otlp"
    return any(map(os.environ.get, ENDPOINTS)) and "otlp" in exporters


@cache
def _provider_from_environment() -> Any:
    if not has_endpoint():
        return None
    require("otel", "opentelemetry.sdk", "opentelemetry.exporter.otlp")
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    is_named = "service.name" in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "")
    name = {"service.name": os.environ.get("OTEL_SERVICE_NAME") or "laya-plugins"}
    created = TracerProvider(
        resource=Resource.create(None if is_named else name), shutdown_on_exit=False
    )
    protocol = next(filter(None, map(os.environ.get, PROTOCOLS)), "")
    exporters: Any = over_grpc if protocol == "grpc" else over_http
    created.add_span_processor(BatchSpanProcessor(exporters.OTLPSpanExporter()))
    return created


def record(caller: Caller, seconds: float, attributes: Mapping[str, Any], error: str) -> None:
    """Add a span that has just ended to the caller's trace, if OpenTelemetry is configured."""
    if not (configured := provider()):
        return
    from opentelemetry.trace import SpanKind, StatusCode
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    headers = dict(zip(TRACE_HEADERS, (caller.traceparent, caller.tracestate), strict=True))
    parent, now = TraceContextTextMapPropagator().extract(headers), time.time_ns()
    span = configured.get_tracer("laya_plugins").start_span(
        "laya decide", parent, SpanKind.SERVER, attributes, start_time=now - int(seconds * 1e9)
    )
    if error:
        span.set_attribute("error.type", error)
        span.set_status(StatusCode.ERROR)
    span.end(now)


def flush() -> None:
    """Send the spans that are waiting in our own provider, before the process ends."""
    if created := _provider_from_environment():
        # The SDK ignores its own timeout, and a silent collector would hold up the stop.
        supervisor.start_thread("laya-spans", created.force_flush).join(FLUSH_SECONDS)
