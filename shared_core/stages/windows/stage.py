"""The windows stage, which counts each valid record and gets its values before the rules run."""

import copy
import time
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from shared_core.native.arrays import Flags, Matrix, Rows, Words
from shared_core.native.jit import ONE
from shared_core.stages.batch import INVALID, PENDING, Batch
from shared_core.stages.parse.fields import LARGEST, Field
from shared_core.stages.rules.spans import WindowSlots
from shared_core.stages.windows.events import ContentHasher, Hashes, key_function
from shared_core.stages.windows.groups import GroupReader
from shared_core.stages.windows.store import ADD, FILL, READ, Events, Store


class Windows:
    """Counts each batch's records in the store, and writes their values to `Batch.counts`."""

    def __init__(
        self,
        readers: Sequence[GroupReader],
        fields: Sequence[Field],
        slots: WindowSlots,
        store: Store,
    ) -> None:
        """`fields` are those of a record, and those of the windows that have a name."""
        self.readers, self.slots, self._store = readers, slots, store
        record_fields = [field for field in fields if not field.is_window]
        self._content = ContentHasher(record_fields)
        self._key_functions = {f: key_function(f) for f in record_fields if not f.numeric}
        self.times = list(dict.fromkeys(reader.time for reader in readers if reader.time))
        self._action_readers = [reader for reader in readers if reader.reads_action]
        self.required = [f for f in fields if f.is_window and f.feature.is_required]
        """The windows without which the model cannot score a record."""
        self.is_remote, self._mode = store.is_remote, ADD
        self._known_counts: Matrix | None = None
        self.late_after: float | None = None
        """A record older than this, in seconds, is flagged: its key's events may have expired."""
        self.clock: Callable[[], float] = time.time
        for reader in readers:
            store.prepare(reader.group)

    @property
    def counts_actions(self) -> bool:
        """Whether `add_actions` must be called once a batch is decided."""
        return self._mode == ADD and bool(self._action_readers)

    @property
    def measures(self) -> set[tuple[str, str]]:
        """Identifies all that is stored about a record."""
        return {(r.group.name, measure.name) for r in self.readers for measure in r.group.measures}

    def read_only(self, mode: int = READ) -> Self:
        """Return a copy that gives each record the values it would have, without counting it."""
        windows = copy.copy(self)
        windows._mode = mode
        return windows

    def with_counts(self, counts: Matrix) -> Self:
        """Return a copy that has no store, and gives known values: one row for all, or one each.

        After a column for each window, `counts` may have those for `since_loss` and `reused_id`.
        """
        windows = self.read_only()
        windows._known_counts, windows.is_remote = counts, False
        return windows

    def count(self, batch: Batch) -> None:
        """Count the valid rows and fill `batch.counts`, with NaN where a value is missing."""
        slots, values = self.slots, batch.values
        values[:, slots.since_loss], values[:, slots.reused_id] = LARGEST, 0
        values[:, slots.action] = 0
        if self._known_counts is not None:
            known = self._known_counts
            values[:, slots.counts.start : slots.counts.start + known.shape[-1]] = known
            return
        batch.counts[:], batch.counted_at = np.nan, self.clock()
        self._read(batch, self.readers)

    def withhold_from_model(self, batch: Batch) -> None:
        """Leave to the fallback the rows that lack one of the `required` windows."""
        batch.rows_to_score = self.usable(batch, batch.rows_to_score)

    def usable(self, batch: Batch, rows: Rows) -> Rows:
        """Return those of `rows` that have every `required` window."""
        slots = [field.slot for field in self.required]
        return rows[~np.isnan(batch.values[:, slots][rows]).any(axis=1)]

    def turns(self, batch: Batch) -> list[Rows]:
        """Split the rows so that each is decided after the earlier ones whose action it counts."""
        hashes, is_pending = Hashes(batch, self._key_functions), batch.outcome["state"] == PENDING
        keys_by_row: list[list[tuple[int, int]]] = [[] for _ in range(len(batch))]
        for number, reader in enumerate(self._action_readers):
            rows = reader.rows_with_key(batch, is_pending)
            for row, key in zip(rows.tolist(), hashes.key(reader.keys)[rows].tolist(), strict=True):
                keys_by_row[row].append((number, key))
        next_turns: dict[tuple[int, int], int] = {}
        turns = []
        for keys in keys_by_row:
            turns.append(turn := max([next_turns.get(key, 0) for key in keys], default=0))
            next_turns |= dict.fromkeys(keys, turn + 1)
        return np.split(np.argsort(turns, kind="stable"), np.cumsum(np.bincount(turns))[:-1])

    def read_actions(self, batch: Batch) -> None:
        """Read again the windows that count actions, since more records have been decided."""
        self._read(batch, self._action_readers)

    def add_actions(self, batch: Batch) -> None:
        """Count the records that were answered, in the windows whose `when` reads the action."""
        batch.values[:, self.slots.action] = batch.outcome["action"]
        is_answered = (batch.outcome["state"] < INVALID) & (batch.outcome["action"] >= 0)
        parts = self.events(batch, self._action_readers, is_answered, ADD)
        self._store.count([events for _, events in parts])

    def fill(self, batch: Batch, is_wanted: Flags) -> bool:
        """Store some past records, whose actions are in their slot. Returns whether that worked."""
        batch.counted_at = self.clock()
        # A history often has fields that the requests lacked. As if its schema were another, a
        # record is the same as a served one if it has that one's id and time.
        content, more_content = self._content(batch, Hashes(batch, self._key_functions))
        parts = self.events(batch, self.readers, is_wanted, FILL, (content ^ ONE, more_content))
        return self._store.count([events for _, events in parts]) is not None

    def events(
        self,
        batch: Batch,
        readers: Sequence[GroupReader],
        is_wanted: Flags,
        mode: int,
        content: tuple[Words, Words] | None = None,
    ) -> list[tuple[Rows, Events]]:
        """Return for each reader the wanted rows that have its key, and their events."""
        hashes = Hashes(batch, self._key_functions)
        content = content or self._content(batch, hashes)
        parts = [(reader, reader.rows_with_key(batch, is_wanted)) for reader in readers]
        return [(rows, reader.events(batch, rows, hashes, content, mode)) for reader, rows in parts]

    def _read(self, batch: Batch, readers: Sequence[GroupReader]) -> None:
        values, slots = batch.values, self.slots
        parts = self.events(batch, readers, batch.outcome["state"] == PENDING, self._mode)
        results = self._store.count(
            [
                events._replace(mode=READ) if reader.reads_action and events.mode == ADD else events
                for reader, (_, events) in zip(readers, parts, strict=True)
            ]
        )
        for number, (reader, (rows, events)) in enumerate(zip(readers, parts, strict=True)):
            if results is None:
                values[:, reader.slots] = np.nan
                continue
            values[rows[:, None], reader.slots] = reader.values_in(results[number])
            values[rows[results[number][:, -1] == 1], slots.reused_id] = 1
            if (lost_at := self._store.lost_at) > -np.inf:
                since_loss = np.minimum(events.records["time"], batch.counted_at) - lost_at
                values[rows, slots.since_loss] = np.fmin(values[rows, slots.since_loss], since_loss)
            if self.late_after is not None:
                is_late = events.records["time"] < batch.counted_at - self.late_after
                values[rows[is_late], slots.since_loss] = 0
