"""Adds decided batches to the trace, the metrics and the samples, after the last stage."""

from collections.abc import Sequence

from shared_core.api.settings import Settings
from shared_core.audit.entries import Tracer
from shared_core.monitor.drift import Baseline
from shared_core.monitor.meter import Meter
from shared_core.monitor.samples import DriftWindow, Rechecks
from shared_core.stages.batch import Batch


class Recorder:
    """Records one bundle's decided batches."""

    def __init__(
        self, meter: Meter, baseline: Baseline | None, tracer: Tracer | None, settings: Settings
    ) -> None:
        self.meter, self.tracer = meter, tracer
        self.window = DriftWindow(baseline, settings.drift_window) if baseline else None
        self.rechecks = Rechecks(settings.recheck_share)
        self._metrics_enabled = settings.metrics

    def record(
        self,
        batch: Batch,
        batch_id: str,
        parse_seconds: float,
        is_request: bool,
        request_ids: Sequence[str | None] = (),
    ) -> None:
        """Trace, count and sample a decided batch.

        Args:
            batch: The batch, after all its stages have run.
            batch_id: The prefix of its decisions' ids.
            parse_seconds: The time that parsing it took.
            is_request: Whether the batch is a whole request, whose latency is then counted too.
            request_ids: For the trace, the id that each row's caller gave its request, if any did.

        Raises:
            LayaError: The trace refused the batch. Nothing has been counted.
        """
        if self.tracer:
            self.tracer.put(batch, batch_id, request_ids=request_ids)
        if not self._metrics_enabled:
            return
        started, rules_ended, scoring_ended, arbiter_ended = batch.timestamps
        rows = batch.rows
        self.meter.count_batch(
            batch.memory,
            rows,
            0,
            rows,
            is_request,
            parse_seconds,
            batch.model_seconds,
            started,
            rules_ended,
            scoring_ended,
            arbiter_ended,
        )
        if (window := self.window) and arbiter_ended >= window.next_sample_at:
            window.offer(batch, arbiter_ended)
        rechecks = self.rechecks
        rechecks.rows_to_skip -= rows
        if rechecks.rows_to_skip < 0:
            rechecks.offer(batch)
