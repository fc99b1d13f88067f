"""The stage before the rules: each valid record is counted, and gets its totals."""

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
from shared_core.stages.rules.compiler import blame
from shared_core.stages.rules.policy import Policy
from shared_core.stages.rules.program import RuleProgram
from shared_core.stages.rules.syntax import parse_condition
from shared_core.stages.rules.tree import Rule
from shared_core.stages.windows.store import Event, Store

_KEY_TYPES = ("id", "category", "text", "number", "bool")


def _hash(*parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()


class _Counted:
    """One windowed feature, checked against the schema."""

    def __init__(
        self,
        feature: Windowed,
        name: str,
        fields: Mapping[str, Field],
        policy: Policy,
        slack: float,
    ) -> None:
        self._place, self._fields = f"{MANIFEST}: feature {feature.name}", fields
        self._by = [self._field("by", own, _KEY_TYPES) for own in feature.keys]
        self._of = self._field("of", feature.of, ("number",)) if isinstance(feature, Sum) else None
        self.time = self._field("time", feature.time, ("time",)) if feature.time else None
        self._id = self._field("id", feature.id, ("id",))
        if self._id in self._by:
            raise BundleError(
                f"{self._place}: `id` tells a retry from a new record, so it cannot be in `by`; "
                "name an id that each record has of its own"
            )
        for own in filter(None, (self._id, self.time)):
            if own.feature.optional or own.feature.default is not None:
                raise BundleError(
                    f"{self._place}: every record needs {own.name}; "
                    "remove `optional` and `default` from that feature"
                )
        self._filter = None
        if feature.when:
            with blame(self._place):
                rule = Rule("", self._place, parse_condition(feature.when), feature.if_missing)
            self._filter = RuleProgram(policy.new_compiler(spans=()).rules([rule]))
        self.columns = [at for at, span in enumerate(policy.spans) if span.feature is feature]
        self._spans = [policy.spans[at].seconds for at in self.columns]
        self._keep = max(self._spans, default=0) + (slack if self.time else 0)
        self._name = digest_of(name, feature)

    def events(self, batch: Batch, rows: Rows) -> tuple[list[int], list[Event]]:
        """For those of `rows` that have a key."""
        keys = zip(*(_keys(batch, field) for field in self._by), strict=True)
        values = batch.values[:, self._of.slot] if self._of else np.ones(len(batch))
        counts = ~np.isnan(values)
        if self._filter:
            counts &= self._filter.holds(batch)[:, 0]
        times = batch.values[:, self.time.slot] if self.time else np.full(len(batch), batch.stamp)
        each = list(
            zip(
                keys,
                self._id.strings_in(batch),
                times.tolist(),
                values.tolist(),
                counts,
                strict=True,
            )
        )
        keyed, events = [], []
        for row in rows.tolist():
            key, id_, at, value, is_counted = each[row]
            if None not in key:
                place = _hash(self._name, key), _hash(id_), at, self.time is None
                amount = value if is_counted else None, self._of is not None
                keyed.append(row)
                events.append(Event(*place, *amount, self._spans, self._keep))
        return keyed, events

    def _field(self, key: str, name: str, types: Sequence[str]) -> Field:
        fitting = [field.name for field in self._fields.values() if field.type in types]
        if name not in fitting:
            raise BundleError(
                f"{self._place}: `{key}` must name a feature of type {' or '.join(types)}, "
                f"and {name!r} is not one; {suggest(name, fitting) if fitting else 'add one'}"
            )
        return self._fields[name]


def _keys(batch: Batch, field: Field) -> list[Any]:
    """Equal for the values that rules take to be equal."""
    values = plain.column(batch, field)
    key: Callable[[str], str] = field.key
    if field.type == "category" and len({fold(str(v)) for v in field.listed}) == len(field.listed):
        key = fold  # which stays the same when more values are listed
    return [None if v is None else v + 0.0 if field.numeric else key(str(v)) for v in values]


class Windows:
    def __init__(
        self,
        features: Sequence[Windowed],
        name: str,
        fields: Sequence[Field],
        policy: Policy,
        store: Store,
        skew: float,
    ) -> None:
        """A record's time may be `skew` from the clock, and so twice that from another's."""
        by_name = {field.name: field for field in fields}
        counted = [_Counted(own, name, by_name, policy, 2 * skew) for own in features]
        self._counted = [own for own in counted if own.columns]
        self.times = list(dict.fromkeys(own.time for own in self._counted if own.time))
        self._store = store
        self._adds = True
        self.clock: Callable[[], float] = time.time

    def read_only(self) -> Self:
        """One that gives each record the totals that it would have, and counts none."""
        other = copy.copy(self)
        other._adds = False
        return other

    def count(self, batch: Batch) -> None:
        batch.counts[:], batch.stamp = np.nan, self.clock()
        rows = np.flatnonzero(batch.outcome["state"] == PENDING)
        asked = [own.events(batch, rows) for own in self._counted]
        totals = self._store.count([event for _, events in asked for event in events], self._adds)
        start = 0
        for own, (keyed, _) in zip(self._counted, asked, strict=True):
            if totals and keyed:
                found = totals[start : (start := start + len(keyed))]
                batch.counts[np.ix_(keyed, own.columns)] = np.clip(found, -LARGEST, LARGEST)


class KnownCounts:
    """In the place of `Windows`: totals that are known already, for one row or for each."""

    def __init__(self, counts: Matrix) -> None:
        self._counts = counts

    def read_only(self) -> Self:
        return self

    def count(self, batch: Batch) -> None:
        batch.counts[:] = self._counts
