"""During a rollout, each version's windows must count the records that the other one decides."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shared_core.pipeline.pipeline import Pipeline
from shared_core.stages.batch import Batch


def windows_differ(first: Pipeline, second: Pipeline) -> bool:
    """Return whether one version stores something about a record that the other does not."""
    first_measures, second_measures = (p.windows and p.windows.measures for p in (first, second))
    return first_measures != second_measures


class SharedWindows:
    """Counts one request's records for both versions. The one that decides then sees retries."""

    def __init__(
        self,
        pipelines: Sequence[Pipeline],
        row_numbers: Sequence[int],
        records: Sequence[Any] | NDArray[Any],
        vectors: Mapping[str, NDArray[Any]],
    ) -> None:
        self._pipelines, self._records, self._vectors = pipelines, records, vectors
        self._rows = {number: row for row, number in enumerate(row_numbers)}
        self._batches: dict[Pipeline, Batch] | None = None

    def count_records(self) -> None:
        """Count all the records in their order, unless that has been done."""
        if self._batches is not None:
            return
        self._batches = {}
        for pipeline in self._pipelines:
            # A bundle with windows has an id, and so cannot read an array.
            if pipeline.windows and not isinstance(self._records, np.ndarray):
                vectors = {
                    name: vector
                    for name, vector in self._vectors.items()
                    if (field := pipeline.parser.fields.get(name))
                    and field.width == vector.shape[1]
                }
                self._batches[pipeline] = batch = pipeline.parser.records(self._records, vectors)
                pipeline.windows.count(batch)

    def count_actions(
        self, decider: Pipeline, row_numbers: Sequence[int], actions: Sequence[str | None]
    ) -> None:
        """Give the other version the actions that `decider` chose for some of the records."""
        for pipeline, batch in (self._batches or {}).items():
            if pipeline is not decider and pipeline.windows and pipeline.windows.counts_actions:
                codes = {name: code for code, name in enumerate(pipeline.manifest.all_actions)}
                part = batch.take(
                    np.array([self._rows[number] for number in row_numbers], np.int64)
                )
                part.outcome["action"] = [codes.get(action or "", -1) for action in actions]
                pipeline.windows.add_actions(part)
