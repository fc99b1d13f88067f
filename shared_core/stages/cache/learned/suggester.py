"""Offering the student's predictions to the guard, and the model's answers to the student."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shared_core.bundle.manifest import CacheSection
from shared_core.native.arrays import Rows
from shared_core.stages.batch import MODEL, Batch
from shared_core.stages.cache.base import CacheSpec
from shared_core.stages.cache.guard.cases import BIAS, DISSENT, GATED, LOG_DISTANCE, Cases
from shared_core.stages.cache.guard.suggester import Boundaries, Prior, Suggestions
from shared_core.stages.cache.kernels import Misses
from shared_core.stages.cache.learned import suggestion_kernels as kernels
from shared_core.stages.cache.learned.features import FeatureHasher, HashedRecords
from shared_core.stages.cache.learned.student import Examples, Student

YOUNG_EXAMPLES = 1000
"""With this many examples, the risks of a student's suggestions count double."""


class StudentSuggester:
    """A `Suggester` of a student's calibrated scores."""

    source, needs_agreement = "learned", False
    prior = Prior(
        {
            BIAS: (0.0, 1.0),
            kernels.MARGIN: (-0.7, 0.1),
            kernels.COMPRESSED_MARGIN: (-0.3, 0.3),
            kernels.NEIGHBOUR_MARGIN: (-0.1, 0.05),
            kernels.UNSEEN_SHARE: (0.5, 1.0),
            LOG_DISTANCE: (0.5, 0.3),
            kernels.LOG_FEATURE_COUNT: (0.0, 0.1),
            kernels.NEIGHBOUR_GAP: (0.0, 0.5),
            DISSENT: (0.5, 1.0),
            GATED: (0.0, 1.0),
        },
        balance=30,
        action_balance=40,
    )

    def __init__(
        self, student: Student, hasher: FeatureHasher, section: CacheSection, spec: CacheSpec
    ) -> None:
        self._student, self._hash = student, hasher
        self.min_confidence = float(section.reuse_threshold or 0)
        kind, edges, _ = Boundaries.of(spec)
        min_cosine = float(section.similarity_threshold or 0)
        fitted = student.link, student.weights, student.uses, student.calibration
        examples = student.records, student.sketches, student.targets
        self._suggest: Callable[..., int] = partial(
            kernels.suggest, kind, edges, min_cosine, *fitted, *examples
        )
        self._distances = np.empty(len(student.records), np.int32)
        self._scratch = np.empty((2, len(spec.model.classes)), np.float32)
        self._near = 0
        """How many records were not refused."""

    def suggest(self, batch: Batch, rows: Rows, misses: Misses, out: Suggestions) -> HashedRecords:
        student, hashed = self._student, self._hash(batch, rows)
        with student.lock:
            scratch = self._distances[: student.count], self._scratch
            limits = student.rung, student.max_length
            self._near += self._suggest(*scratch, *limits, *hashed, misses, batch.allowed, *out)
        return hashed

    def caution(self) -> float:
        """The guard has seen few of a new student's mistakes, and underestimates the rare ones."""
        return 1 + (YOUNG_EXAMPLES / max(self._student.count, 1)) ** 2

    def note_hits(self, batch: Batch, misses: Misses, cases: Cases, found: HashedRecords) -> None:
        """A learned hit comes from no one entry."""

    def learn(self, batch: Batch, rows: Rows, misses: Misses, found: HashedRecords) -> None:
        if len((examples := examples_of(self._student, batch, rows, found)).records):
            self._student.offer(examples)

    def stats(self) -> dict[str, Any]:
        return {"near": self._near} | self._student.stats()


def examples_of(student: Student, batch: Batch, rows: Rows, hashed: HashedRecords) -> Examples:
    """Return those of `rows` that the model has scored, in arrays that outlive the batch."""
    is_scored = batch.outcome["state"][rows] == MODEL
    outcome, targets = (
        batch.outcome[rows[is_scored]],
        student.targets_of(batch.scores[rows[is_scored]]),
    )
    features = hashed.features.copy()  # which frees the rest of their buffer
    return Examples(
        hashed.records[is_scored], features, targets, outcome["rung"], outcome["truncated"]
    )
