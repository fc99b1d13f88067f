"""One model behind the cache stage."""

import logging
from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np

from laya_plugins.classifier import inputs, models, reference
from laya_plugins.classifier.models import Reading
from shared_core.api.rungs import NO_RUNG
from shared_core.toolkit.batches import (
    NO_ACTION,
    OUTCOME,
    PENDING,
    Batch,
    CacheSpec,
    Outcomes,
    Rows,
    Scores,
    Shape,
    accept,
    open_cache,
    weigher,
    work_lock,
)
from shared_core.toolkit.bundles import CacheSection, ModelSection, digest_of
from shared_core.toolkit.similarity import MinHashes, ScaleSample, Space, TextColumn

log = logging.getLogger("laya_plugins")

MAX_LAYOUTS = 4
ABOVE_HALF = float(np.nextafter(np.float32(0.5), np.float32(1)))
_BLANK = np.array((PENDING, NO_RUNG, False, False, NO_ACTION, 0), OUTCOME)


class _MisreadError(Exception):
    """The model has given something that the cached answers are not of a kind with."""


class _Stage:
    """The cache for one layout of inputs."""

    def __init__(
        self,
        section: CacheSection,
        model: ModelSection,
        read: inputs.PredictInputs,
        sample: ScaleSample | None,
    ) -> None:
        names = model.classes
        slots, width = read.values.shape[1], len(names)
        self._shape = Shape(slots, width, width, 0, 0, 0, 0)
        self._weigh = weigher(model, names)
        space = partial(_space, read, sample)
        subject = CacheSpec(digest_of(), np.arange(slots), model, names, self._judge, space)
        self.cache, _ = open_cache(section, subject)

    def scores(self, read: inputs.PredictInputs, score: Any) -> Scores:
        batch = Batch(len(read.values), self._shape)
        batch.values[:], batch.outcome[:], batch.allowed[:] = read.values, _BLANK, True
        batch.cells = read.texts  # type: ignore[assignment]

        def on_miss(batch: Batch, rows: Rows) -> None:
            accept(score(rows), rows, 0, batch.scores, batch.outcome)

        self.cache.fill(batch, np.arange(len(batch)), on_miss)
        self._judge(batch, batch.scores, batch.outcome)  # which blanks what the model failed
        return batch.scores

    def _judge(self, batch: Batch, scores: Scores, outcome: Outcomes) -> None:
        self._weigh(scores, batch.allowed, outcome, batch.signals)


def _space(
    read: inputs.PredictInputs, sample: ScaleSample | None, random: np.random.Generator
) -> Space:
    def strings(batch: Batch, rows: Rows) -> list[Any]:
        return [batch.cells[row] for row in rows.tolist()]

    texts = [TextColumn(strings, (), MinHashes(random))] if read.form == "texts" else []
    return Space(read.columns, sample, texts, [], random)


class CachedModel:
    """The outputs' width, type and meaning are taken from the model's own answers."""

    def __init__(self, model: Any, section: CacheSection, given_reference: Any) -> None:
        self._section, self._reference = section, given_reference
        self._call = models.caller(model)
        self._stages: dict[Hashable, _Stage] = {}
        self._lock = work_lock()
        self._has_warned = False
        self.reading = models.first_reading(model)
        self.dtype: Any = np.float32
        self.gives_lists = False
        self.threshold = models.threshold_of(model)
        self._width = len(getattr(model, "classes_", "01"))

    def scores(self, given: Any) -> Scores:
        read = inputs.read(given)
        if read is None:
            return self._uncached(given)
        count = len(read.values)
        if stage := self._stages.get((read.form, read.layout)):
            try:
                return stage.scores(read, partial(self._score_rows, given, count, self._stages))
            except _MisreadError:
                return self.scores(given)
        first, reading = self._score(given, count), self.reading
        stage = self._open(read, first.shape[1])  # the reference may show another reading
        return (
            stage.scores(read, first.__getitem__) if self.reading == reading else self.scores(given)
        )

    def stats(self) -> dict[str, Any]:
        stages = list(self._stages.values())
        return stages[-1].cache.stats() if stages else {}

    def _score(self, given: Any, count: int) -> Scores:
        return self._read(self._call(given), count)

    def _read(self, output: Any, count: int) -> Scores:
        matrix, reading = models.read(output, count, self.reading)
        scores = models.probabilities(matrix, reading)
        if (reading, scores.shape[1]) != (self.reading, self._width):
            self.reading, self._width, self._stages = reading, scores.shape[1], {}
        self.dtype = np.result_type(matrix.dtype, np.float32)
        self.gives_lists = models.is_list_of_labels(output)
        return scores

    def _score_rows(self, given: Any, count: int, stages: object, rows: Rows) -> Scores:
        scores = self._score(given if len(rows) == count else inputs.take(given, rows), len(rows))
        if self._stages is not stages:
            raise _MisreadError
        return scores

    def _uncached(self, given: Any) -> Scores:
        output = self._call(given)
        rows = len(output[0] if models.is_list_of_labels(output) else output)
        if rows and not self._has_warned:
            self._has_warned = True
            log.warning("a %s of this form is not cached", type(given).__name__)
        return self._read(output, rows) if rows else np.empty((0, self._width), np.float32)

    def _open(self, read: inputs.PredictInputs, width: int) -> _Stage:
        key = read.form, read.layout
        with self._lock:
            if key not in self._stages:
                sample, names = self._sample(read), tuple(map(str, range(width)))
                stage = _Stage(self._section, self._section_for(names), read, sample)
                self._stages = dict([*self._stages.items(), (key, stage)][-MAX_LAYOUTS:])
                return stage
            return self._stages[key]

    def _section_for(self, names: tuple[str, ...]) -> ModelSection:
        if self.reading == Reading.LABELS:
            return ModelSection(kind="labels", classes=names, thresholds=ABOVE_HALF)
        if self.threshold:
            column, at = self.threshold
            both = {str(column): at, str(1 - column): 1 - at}
            return ModelSection(kind="labels", classes=names, thresholds=both)
        return ModelSection(classes=names)

    def _sample(self, read: inputs.PredictInputs) -> ScaleSample | None:
        if self._reference is None or read.form == "texts":
            return None
        own = inputs.read(self._reference)
        if own is None or (own.form, own.values.shape[1]) != (read.form, read.values.shape[1]):
            log.warning("reference is not of these inputs' form and width, and is not used")
            return None
        return reference.sample_of(self._reference, own, self._score)
