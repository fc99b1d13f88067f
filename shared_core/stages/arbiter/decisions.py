"""`BatchDecisions`: a decided batch as `Decision` objects, each built only when it is read."""

from collections.abc import Iterator, Sequence
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from shared_core.api.decision import Decision, Decisions, Reason, Source
from shared_core.api.errors import LayaError, at_row
from shared_core.stages import batch as states
from shared_core.stages.arbiter.json_writer import json_members
from shared_core.stages.arbiter.report import SOURCES, Reporter, add_reasons
from shared_core.stages.batch import Batch

MIN_ROWS_BY_COLUMN = 16
"""Fewer decisions than this are built faster one by one."""


class BatchDecisions(Decisions):
    """One caller's slice of a decided batch. `row_numbers` holds the caller's row numbers."""

    reasons: Sequence[tuple[Reason, ...]] = ()
    """Each row's reasons, if the caller asked for them."""
    are_reasons_estimates = False

    def __init__(
        self,
        reporter: Reporter,
        batch: Batch,
        batch_id: str,
        first_row: int,
        row_numbers: Sequence[int],
    ) -> None:
        self._reporter = reporter
        self._batch = batch
        self._id = batch_id
        self._first_row = first_row
        self._row_numbers = row_numbers
        self._scores: NDArray[np.float32] | None = None

    @property
    def _rows(self) -> slice:
        return slice(self._first_row, self._first_row + len(self._row_numbers))

    def __len__(self) -> int:
        return len(self._row_numbers)

    def __iter__(self) -> Iterator[Decision]:
        if len(self) < MIN_ROWS_BY_COLUMN or self._batch.failures or self.reasons:
            return super().__iter__()
        return self._reporter.decisions(
            Decision, self._batch, self._rows, self._ids(), repeat(None)
        )

    def _json_members(self) -> Iterator[bytes]:
        reporter = self._reporter
        if (
            len(self) < MIN_ROWS_BY_COLUMN
            or self._batch.failures
            or self.reasons
            or reporter.has_labels
        ):
            return super()._json_members()
        return json_members(reporter, self._batch, self._rows, self._id)

    def _ids(self) -> Iterator[str]:
        return map(f"{self._id}-%d".__mod__, range(self._rows.start, self._rows.stop))

    @property
    def probabilities(self) -> NDArray[np.float32]:
        if self._scores is None:  # a view would keep the batch's inputs in memory too
            self._scores = self._batch.scores[self._rows].copy()
        return self._scores

    @property
    def actions(self) -> list[str | None]:
        return self._reporter.action_names(self._batch, self._first_row, len(self._row_numbers))

    @property
    def sources(self) -> list[Source | None]:
        return list(map(SOURCES.__getitem__, self._batch.outcome["state"][self._rows].tolist()))

    def _confidences(self) -> NDArray[np.float32]:
        return self._batch.outcome["confidence"][self._rows]

    def _decision(self, row: int) -> Decision:
        batch_row = self._first_row + row
        decision = self._reporter.decision(self._batch, batch_row, self._id, self._row_numbers[row])
        if self.reasons:
            add_reasons(decision, self.reasons[row], self.are_reasons_estimates)
        return decision

    def _errors(self) -> dict[int, LayaError]:
        return {row: self._error(row) for row in self._failed_rows()}

    def first_error(self) -> LayaError | None:
        """Return the error of the first row without an answer, or None if every row has one."""
        return next(map(self._error, self._failed_rows()), None)

    def _failed_rows(self) -> list[int]:
        if not self._batch.failures:
            return []
        return np.flatnonzero(self._batch.outcome["state"][self._rows] >= states.INVALID).tolist()

    def _error(self, row: int) -> LayaError:
        return at_row(
            self._reporter.error(self._batch, self._first_row + row), self._row_numbers[row]
        )
