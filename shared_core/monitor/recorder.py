"""The last stage: what was answered goes into the trace, the counts and the samples."""

from shared_core.api.settings import Settings
from shared_core.audit.entries import Tracer
from shared_core.monitor.drift import Baseline
from shared_core.monitor.meter import Meter
from shared_core.monitor.samples import DriftWindow, Rechecks
from shared_core.stages.batch import Batch


class Recorder:
    def __init__(
        self, meter: Meter, baseline: Baseline | None, tracer: Tracer | None, settings: Settings
    ) -> None:
        self.meter, self.tracer = meter, tracer
        self.window = DriftWindow(baseline, settings.drift_window) if baseline else None
        self.rechecks = Rechecks(settings.recheck_share)
        self._counts = settings.metrics

    def record(self, batch: Batch, batch_id: str, parse_seconds: float, is_request: bool) -> None:
        """Raises, with nothing counted, if the trace must have the batch and cannot take it."""
        if self.tracer:
            self.tracer.put(batch, batch_id)
        if not self._counts:
            return
        started, ruled, scored, decided = batch.timestamps
        self.meter.count_batch(
            batch.outcome,
            batch.matched,
            is_request,
            parse_seconds,
            batch.model_seconds,
            started,
            ruled,
            scored,
            decided,
        )
        if (window := self.window) and decided >= window.due:
            window.offer(batch, decided)
        rechecks = self.rechecks
        rechecks.rows_to_pass -= len(batch.outcome)
        if rechecks.rows_to_pass < 0:
            rechecks.offer(batch)
