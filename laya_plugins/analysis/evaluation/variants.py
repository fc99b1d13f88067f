"""Deciding scored records again, under other rules or another threshold."""

from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from shared_core.toolkit.batches import PENDING, Arbiter, Batch, KnownScores, Rows
from shared_core.toolkit.pipelines import Pipeline, batch_shape
from shared_core.toolkit.rules import Rule


class Variant:
    """A bundle with other rules and gates and, if one is given, another `model.threshold`."""

    def __init__(
        self, pipeline: Pipeline, written: Sequence[Rule], threshold: float | None = None
    ) -> None:
        manifest, replace = pipeline.manifest, msgspec.structs.replace
        if threshold is not None:
            manifest = replace(manifest, model=replace(manifest.model, threshold=threshold))
        self._policy = pipeline.policy.with_rules(written)
        self._arbiter = Arbiter(manifest, self._policy, pipeline.ladder.ends_in_rules)
        self._shape = batch_shape(manifest, self._policy)
        self._ladder = pipeline.ladder

    def outcome(self, scored: Batch, rows: Rows) -> NDArray[np.void]:
        """Return the outcome that some rows would have. Their windows keep their values."""
        batch, scores = Batch(len(rows), self._shape), scored.scores[rows]
        batch.values[:], batch.outcome["state"] = scored.values[rows], PENDING
        batch.cells = [scored.cells[row] for row in rows.tolist()] if scored.cells else ()
        self._policy.apply(batch)
        known = KnownScores(scores, ~np.isnan(scores[:, 0]), scored.outcome["truncated"][rows])
        known.fill(batch, batch.rows_to_score, self._ladder.score)
        self._arbiter.decide(batch)
        return batch.outcome
