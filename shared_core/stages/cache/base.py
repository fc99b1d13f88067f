"""The interface between the pipeline and a cache."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from shared_core.bundle.manifest import ModelSection
from shared_core.native.arrays import Ints, Rows, Scores
from shared_core.stages.batch import Batch, Outcomes

if TYPE_CHECKING:
    from shared_core.stages.cache.learned.features import FeatureHasher
    from shared_core.stages.cache.similar.space import Space

Score = Callable[[Batch, Rows], None]
"""Runs the model on some rows of a batch. Rows that the model fails on stay pending."""

ActionChooser = Callable[[Batch, Scores, Outcomes], object]
"""Writes into the outcomes the final actions that the given scores would lead to."""


class CacheSpec(NamedTuple):
    """Describes the model whose scores a cache holds."""

    key: str
    """A digest of everything that affects the scores."""
    slots: Ints
    """The columns of `Batch.values` that the model reads."""
    model: ModelSection
    actions: tuple[str, ...]
    choose_actions: ActionChooser
    space: Callable[[np.random.Generator], "Space"]
    hasher: Callable[[], "FeatureHasher"]
    space_key: str = ""
    """Equal for two specs if their similarity spaces are equal. Empty if that is unknown."""
    student_key: str = ""
    """Equal for two specs if a student of one's model is a student of the other's."""
    taught: Path | None = None
    """A file of examples for a new student to learn."""


class Cache(Protocol):
    def fill(self, batch: Batch, rows: Rows, on_miss: Score) -> None:
        """Give `rows` their scores, calling `on_miss` for the rows that are not cached."""

    def stats(self) -> dict[str, Any]:
        """Return the cache's counters as plain data."""


def score_stage(cache: Cache, on_miss: Score) -> Callable[[Batch], None]:
    """Return the stage that scores the rows that no rule decided: from `cache`, or by `on_miss`."""
    if isinstance(cache, NoCache):
        return lambda batch: on_miss(batch, batch.rows_to_score)
    fill = cache.fill
    return lambda batch: fill(batch, batch.rows_to_score, on_miss)


class NoCache:
    """The null cache: every row goes to the model."""

    def fill(self, batch: Batch, rows: Rows, on_miss: Score) -> None:
        on_miss(batch, rows)

    def stats(self) -> dict[str, Any]:
        return {}
