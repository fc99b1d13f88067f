"""A model of any library, wrapped in the cache stage."""

import logging
from collections.abc import Hashable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from laya_plugins.classifier import inputs, models, reference
from laya_plugins.classifier.models import OutputKind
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
    make_selector,
    open_cache,
    work_lock,
)
from shared_core.toolkit.bundles import CacheSection, ModelSection, digest_of
from shared_core.toolkit.similarity import (
    NUMBER,
    MinHashes,
    ScaleSample,
    Space,
    TextColumn,
    TextReader,
)

if TYPE_CHECKING:
    from shared_core.toolkit.students import FeatureHasher

log = logging.getLogger("laya_plugins")

MAX_LAYOUTS = 4
ABOVE_HALF = float(np.nextafter(np.float32(0.5), np.float32(1)))
_PENDING_OUTCOME = np.array((PENDING, NO_RUNG, False, False, NO_ACTION, 0), OUTCOME)


class _OutputChangedError(Exception):
    """The model's output has changed in kind or width, so the cached scores no longer apply."""


class _LayoutCache:
    """The cache for one layout of inputs."""

    def __init__(
        self,
        section: CacheSection,
        model: ModelSection,
        parsed: inputs.PredictInputs,
        sample: ScaleSample | None,
    ) -> None:
        names = model.classes
        slots, width = parsed.values.shape[1], len(names)
        self._shape = Shape(slots, width, width)
        self._choose_actions = make_selector(model, names)
        space, hasher = partial(_space, parsed, sample), partial(_hasher, parsed)
        spec = CacheSpec(digest_of(), np.arange(slots), model, names, self._judge, space, hasher)
        self.cache, state = open_cache(section, spec)
        self._student = state.student if state else None

    def teach(self, parsed: inputs.PredictInputs, scores: Scores) -> None:
        """Have the student, if there is one, learn the model's scores for some inputs."""
        from shared_core.toolkit.students import examples_of

        batch, rows = self._batch(parsed), np.arange(len(scores))
        accept(scores, rows, 0, batch.scores, batch.outcome)
        if student := self._student:
            student.learn(examples_of(student, batch, rows, _hasher(parsed)(batch, rows)))

    def scores(self, parsed: inputs.PredictInputs, score: Any) -> Scores:
        batch = self._batch(parsed)

        def on_miss(batch: Batch, rows: Rows) -> None:
            accept(score(rows), rows, 0, batch.scores, batch.outcome)

        self.cache.fill(batch, np.arange(len(batch)), on_miss)
        self._judge(batch, batch.scores, batch.outcome)  # also sets failed rows to NaN
        return batch.scores

    def _batch(self, parsed: inputs.PredictInputs) -> Batch:
        batch = Batch(len(parsed.values), self._shape)
        batch.values[:], batch.outcome[:], batch.allowed[:] = parsed.values, _PENDING_OUTCOME, True
        batch.cells = parsed.texts  # type: ignore[assignment]
        return batch

    def _judge(self, batch: Batch, scores: Scores, outcome: Outcomes) -> None:
        self._choose_actions(scores, batch.allowed, outcome, batch.signals)


def _space(
    parsed: inputs.PredictInputs, sample: ScaleSample | None, random: np.random.Generator
) -> Space:
    texts = [TextColumn(TextReader(_strings), MinHashes(random))] if parsed.form == "texts" else []
    return Space(parsed.columns, sample, texts, [], random)


def _hasher(parsed: inputs.PredictInputs) -> "FeatureHasher":
    from shared_core.toolkit.students import FeatureHasher

    return FeatureHasher(
        [TextReader(_strings)] if parsed.form == "texts" else [],
        [column.slot for column in parsed.columns if column.kind == NUMBER],
        [column.slot for column in parsed.columns if column.kind != NUMBER],
    )


def _strings(batch: Batch, rows: Rows) -> list[Any]:
    return [batch.cells[row] for row in rows.tolist()]


class CachedModel:
    """A model with a cache for each layout of inputs.

    The width, dtype and meaning of the outputs are inferred from what the model returns.
    """

    def __init__(self, model: Any, section: CacheSection, reference_data: Any) -> None:
        self._section, self._reference = section, reference_data
        self._call = models.scoring_function(model)
        self._caches: dict[Hashable, _LayoutCache] = {}
        self._lock = work_lock()
        self._has_warned = False
        self.output_kind = models.declared_output_kind(model)
        self.dtype: Any = np.float32
        self.gives_lists = False
        self.threshold = models.threshold_of(model)
        self._width = len(getattr(model, "classes_", "01"))

    def scores(self, data: Any) -> Scores:
        """Return `[rows, classes]` probabilities, running the model only on rows that miss."""
        parsed = inputs.read(data)
        if parsed is None:
            return self._uncached(data)
        count = len(parsed.values)
        if cache := self._caches.get((parsed.form, parsed.layout)):
            try:
                return cache.scores(parsed, partial(self._score_rows, data, count, self._caches))
            except _OutputChangedError:
                return self.scores(data)
        first_scores, output_kind = self._score(data, count), self.output_kind
        # Opening a cache scores the reference, which may reveal another kind of output.
        cache = self._open(parsed, first_scores.shape[1])
        return (
            cache.scores(parsed, first_scores.__getitem__)
            if self.output_kind == output_kind
            else self.scores(data)
        )

    def stats(self) -> dict[str, Any]:
        """Return the counters of the cache that was opened last."""
        caches = list(self._caches.values())
        return caches[-1].cache.stats() if caches else {}

    def _score(self, data: Any, count: int) -> Scores:
        return self._to_scores(self._call(data), count)

    def _to_scores(self, output: Any, count: int) -> Scores:
        matrix, output_kind = models.read(output, count, self.output_kind)
        scores = models.probabilities(matrix, output_kind)
        if (output_kind, scores.shape[1]) != (self.output_kind, self._width):
            self.output_kind, self._width, self._caches = output_kind, scores.shape[1], {}
        self.dtype = np.result_type(matrix.dtype, np.float32)
        self.gives_lists = models.is_list_of_labels(output)
        return scores

    def _score_rows(self, data: Any, count: int, caches: object, rows: Rows) -> Scores:
        scores = self._score(data if len(rows) == count else inputs.take(data, rows), len(rows))
        if self._caches is not caches:
            raise _OutputChangedError
        return scores

    def _uncached(self, data: Any) -> Scores:
        output = self._call(data)
        rows = len(output[0] if models.is_list_of_labels(output) else output)
        if rows and not self._has_warned:
            self._has_warned = True
            log.warning(
                "this %s input cannot be cached, so it goes straight to the model",
                type(data).__name__,
            )
        return self._to_scores(output, rows) if rows else np.empty((0, self._width), np.float32)

    def _open(self, parsed: inputs.PredictInputs, width: int) -> _LayoutCache:
        key = parsed.form, parsed.layout
        with self._lock:
            if key not in self._caches:
                cache = self._new_cache(parsed, tuple(map(str, range(width))))
                self._caches = dict([*self._caches.items(), (key, cache)][-MAX_LAYOUTS:])
                return cache
            return self._caches[key]

    def _section_for(self, names: tuple[str, ...]) -> ModelSection:
        if self.output_kind == OutputKind.LABELS:
            return ModelSection(kind="labels", classes=names, thresholds=ABOVE_HALF)
        if self.threshold:
            column, threshold = self.threshold
            thresholds = {str(column): threshold, str(1 - column): 1 - threshold}
            return ModelSection(kind="labels", classes=names, thresholds=thresholds)
        return ModelSection(classes=names)

    def _new_cache(self, parsed: inputs.PredictInputs, names: tuple[str, ...]) -> _LayoutCache:
        """Build a cache. The reference gives it a scale or, in "learned" mode, teaches it."""
        data, known = self._reference, self._parsed_reference(parsed)
        sample = scores = None
        if known and self._section.mode == "learned":
            parts = np.array_split(np.arange(len(known.values)), -(-len(known.values) // 256))
            scores = np.concatenate([self._score(inputs.take(data, p), len(p)) for p in parts])
        elif known and parsed.form != "texts":
            sample = reference.sample_of(data, known, self._score)
        cache = _LayoutCache(self._section, self._section_for(names), parsed, sample)
        if known and scores is not None:
            cache.teach(known, scores)
        return cache

    def _parsed_reference(self, parsed: inputs.PredictInputs) -> inputs.PredictInputs | None:
        if self._reference is None:
            return None
        known = inputs.read(self._reference)
        if known and (known.form, known.values.shape[1]) == (parsed.form, parsed.values.shape[1]):
            return known
        log.warning("`reference` is ignored, because its form or width differs from the input's")
        return None
