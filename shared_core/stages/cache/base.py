"""What the pipeline knows of a cache, and a cache of the stages around it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from shared_core.bundle.manifest import ModelSection
from shared_core.native.arrays import Ints, Rows, Scores
from shared_core.stages.batch import Batch, Outcomes

if TYPE_CHECKING:
    from shared_core.stages.cache.similar.space import Space

Score = Callable[[Batch, Rows], None]
"""Has the model answer some rows. Those that it fails stay pending."""

Judge = Callable[[Batch, Scores, Outcomes], object]
"""Puts in the outcomes the final actions that the scores would lead to."""


class CacheSpec(NamedTuple):
    """What is cached."""

    key: str
    """A digest of all that shapes the scores."""
    slots: Ints
    model: ModelSection
    actions: tuple[str, ...]
    judge: Judge
    space: Callable[[np.random.Generator], "Space"]
    space_key: str = ""
    """Equal for two subjects if their spaces are. Empty if that cannot be known."""


class Cache(Protocol):
    def fill(self, batch: Batch, rows: Rows, on_miss: Score) -> None:
        """Give `rows` their scores, calling `on_miss` for those that are not known."""

    def stats(self) -> dict[str, Any]:
        """What it has done so far, as plain data."""


def score_stage(cache: Cache, on_miss: Score) -> Callable[[Batch], None]:
    """Return the stage that scores the rows that no rule decided: from `cache`, or by `on_miss`."""
    if isinstance(cache, NoCache):
        return lambda batch: on_miss(batch, batch.rows_to_score)
    fill = cache.fill
    return lambda batch: fill(batch, batch.rows_to_score, on_miss)


class NoCache:
    def fill(self, batch: Batch, rows: Rows, on_miss: Score) -> None:
        on_miss(batch, rows)

    def stats(self) -> dict[str, Any]:
        return {}
