"""The windows stage, which counts each valid record and gets its totals before the rules run."""

import copy
import hashlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from shared_core.api.errors import BundleError, suggest
from shared_core.bundle.digest import digest_of
from shared_core.bundle.features import Sum, Windowed
from shared_core.bundle.folder import MANIFEST
from shared_core.native.arrays import Matrix, Rows
from shared_core.stages.batch import PENDING, Batch
from shared_core.stages.parse import plain
from shared_core.stages.parse.fields import LARGEST, Field
from shared_core.stages.parse.vocabulary import fold
from shared_core.stages.rules.compiler import errors_located_at
from shared_core.stages.rules.policy import Policy
from shared_core.stages.rules.program import RuleProgram
from shared_core.stages.rules.syntax import parse_condition
from shared_core.stages.rules.tree import Rule
from shared_core.stages.windows.store import Event, Store

_KEY_TYPES = ("id", "category", "text", "number", "bool")


def _hash(*parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()


class _WindowCounter:
    """One windowed feature, validated against the schema. It turns records into events."""

    def __init__(
        self,
        feature: Windowed,
        bundle_name: str,
        fields: Mapping[str, Field],
        policy: Policy,
        extra_seconds: float,
    ) -> None:
        self._location, self._fields = f"{MANIFEST}: feature {feature.name}", fields
        self._key_fields = [self._find_field("by", key, _KEY_TYPES) for key in feature.keys]
        self._summed_field = (
            self._find_field("of", feature.of, ("number",)) if isinstance(feature, Sum) else None
        )
        self.time = self._find_field("time", feature.time, ("time",)) if feature.time else None
        self._id_field = self._find_field("id", feature.id, ("id",))
        if self._id_field in self._key_fields:
            raise BundleError(
                f"{self._location}: `id` distinguishes a retry from a new record, "
                "so it cannot be in `by`; set `id` to a feature that is unique to each record"
            )
        for field in filter(None, (self._id_field, self.time)):
            if field.feature.optional or field.feature.default is not None:
                raise BundleError(
                    f"{self._location}: every record needs {field.name}; "
                    "remove `optional` and `default` from that feature"
                )
        self._filter = None
        if feature.when:
            with errors_located_at(self._location):
                rule = Rule("", self._location, parse_condition(feature.when), feature.if_missing)
            self._filter = RuleProgram(policy.new_compiler(spans=()).rules([rule]))
        self.columns = [
            column for column, span in enumerate(policy.spans) if span.feature is feature
        ]
        self._span_seconds = [policy.spans[column].seconds for column in self.columns]
        self._retention = max(self._span_seconds, default=0) + (extra_seconds if self.time else 0)
        self._feature_digest = digest_of(bundle_name, feature)

    def events(self, batch: Batch, rows: Rows) -> tuple[list[int], list[Event]]:
        """Return the rows that have a complete key, and an event for each of them."""
        keys = zip(*(_keys(batch, field) for field in self._key_fields), strict=True)
        values = (
            batch.values[:, self._summed_field.slot] if self._summed_field else np.ones(len(batch))
        )
        is_counted_by_row = ~np.isnan(values)
        if self._filter:
            is_counted_by_row &= self._filter.holds(batch)[:, 0]
        times = (
            batch.values[:, self.time.slot] if self.time else np.full(len(batch), batch.counted_at)
        )
        row_data = list(
            zip(
                keys,
                self._id_field.strings_in(batch),
                times.tolist(),
                values.tolist(),
                is_counted_by_row,
                strict=True,
            )
        )
        keyed_rows, events = [], []
        for row in rows.tolist():
            key, id_, event_time, value, is_counted = row_data[row]
            if None not in key:
                identity = (
                    _hash(self._feature_digest, key),
                    _hash(id_),
                    event_time,
                    self.time is None,
                )
                amount = value if is_counted else None, self._summed_field is not None
                keyed_rows.append(row)
                events.append(Event(*identity, *amount, self._span_seconds, self._retention))
        return keyed_rows, events

    def _find_field(self, key: str, name: str, types: Sequence[str]) -> Field:
        candidates = [field.name for field in self._fields.values() if field.type in types]
        if name not in candidates:
            raise BundleError(
                f"{self._location}: `{key}` must name a feature of type {' or '.join(types)}, "
                f"and {name!r} is not one; {suggest(name, candidates) if candidates else 'add one'}"
            )
        return self._fields[name]


def _keys(batch: Batch, field: Field) -> list[Any]:
    """Return a field's values as keys, which are equal when rules treat the values as equal."""
    values = plain.column(batch, field)
    key: Callable[[str], str] = field.key
    if field.type == "category" and len({fold(str(v)) for v in field.listed}) == len(field.listed):
        key = fold  # so that a value keeps its key when it is later added to `values`
    return [None if v is None else v + 0.0 if field.numeric else key(str(v)) for v in values]


class Windows:
    """Counts each batch's records in the store, and writes their totals to `Batch.counts`."""

    def __init__(
        self,
        features: Sequence[Windowed],
        bundle_name: str,
        fields: Sequence[Field],
        policy: Policy,
        store: Store,
        max_skew: float,
    ) -> None:
        """Validate the windowed features, and keep those that a rule or gate reads.

        A record's time may differ from the clock by `max_skew` seconds, so two records' times may
        differ by twice that. Events are retained that much longer.
        """
        by_name = {field.name: field for field in fields}
        counters = [
            _WindowCounter(feature, bundle_name, by_name, policy, 2 * max_skew)
            for feature in features
        ]
        self._counters = [counter for counter in counters if counter.columns]
        self.times = list(dict.fromkeys(counter.time for counter in self._counters if counter.time))
        self._store, self.is_remote = store, store.is_remote
        self._add_events = True
        self.clock: Callable[[], float] = time.time

    def read_only(self) -> Self:
        """Return a copy that gives each record the totals it would have, without counting it."""
        windows = copy.copy(self)
        windows._add_events = False
        return windows

    def count(self, batch: Batch) -> None:
        """Count the valid rows and fill `batch.counts`, with NaN where a total is unknown."""
        batch.counts[:], batch.counted_at = np.nan, self.clock()
        rows = np.flatnonzero(batch.outcome["state"] == PENDING)
        rows_and_events = [counter.events(batch, rows) for counter in self._counters]
        totals = self._store.count(
            [event for _, events in rows_and_events for event in events], self._add_events
        )
        batch.counts_lost_at = self._store.lost_at if totals else 0.0
        start = 0
        for counter, (keyed_rows, _) in zip(self._counters, rows_and_events, strict=True):
            if totals and keyed_rows:
                counter_totals = totals[start : (start := start + len(keyed_rows))]
                batch.counts[np.ix_(keyed_rows, counter.columns)] = np.clip(
                    counter_totals, -LARGEST, LARGEST
                )


class KnownCounts:
    """A stand-in for `Windows` with known totals: one row for all records, or a row for each."""

    is_remote = False

    def __init__(self, counts: Matrix) -> None:
        self._counts = counts

    def read_only(self) -> Self:
        return self

    def count(self, batch: Batch) -> None:
        batch.counts[:] = self._counts
