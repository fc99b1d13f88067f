"""The parse stage: every form of input becomes a `Batch`."""

import math
import struct
import time
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shared_core.api.errors import InvalidInput, suggest
from shared_core.api.settings import Settings
from shared_core.native.arrays import Matrix
from shared_core.stages.batch import Batch, Problem, Shape
from shared_core.stages.parse import documents, forms
from shared_core.stages.parse.fields import Field
from shared_core.stages.parse.kernels import Slots, settle
from shared_core.stages.parse.records import Cells, RecordReader

Vectors = Mapping[str, NDArray[Any]]
"""`[rows, size]` for each vector feature that comes as a tensor, not inside the records."""


class Parser:
    """Reads and validates input against one schema."""

    def __init__(self, fields: Sequence[Field], shape: Shape, settings: Settings) -> None:
        self.shape = shape
        self.pool: list[Batch] = []
        """Batches of one row that no call is using, for `one`."""
        self.fields = {field.name: field for field in fields}
        self._owners = [field for field in fields for _ in range(field.width)]
        self.width = len(self._owners)
        self.takes_arrays = all(field.numeric for field in fields)
        self.columns = {*self.fields, *(name.split(".")[0] for name in self.fields)}
        self._all_optional = all(
            f.feature.optional or f.feature.default is not None for f in fields
        )
        # A text's slots hold the hash of its default, and any other's are NaN until it is settled.
        self._gap_slots = [f.slot for f in fields if f.type != "text" or f.feature.default is None]
        self._max_depth = settings.max_json_depth
        self._reader = RecordReader(fields, settings.max_json_depth)
        self._indirect = [field for field in fields if not field.direct]
        self._row = struct.Struct(f"{len(fields)}d")
        owners = self._owners
        slots = Slots(
            np.array([field.low for field in owners], np.float64),
            np.array([field.high for field in owners], np.float64),
            np.array([field.default for field in owners], np.float64),
            np.array([field.may_be_missing for field in owners], np.bool_),
            np.array([field.type == "bool" for field in owners]),
            np.array([field.type == "vector" for field in owners]),
        )
        self._check = partial(settle, *slots)
        per_second = np.array([field.per_second for field in owners], np.float64)
        self._per_second = per_second if (per_second != 1).any() else None
        self._timely: Sequence[Field] = ()
        self._skew, self._clock = settings.max_skew_seconds, time.time

    def check_times_of(self, fields: Sequence[Field]) -> None:
        """From now on, these times must be near the clock."""
        self._timely = fields

    def one(self, record: Any, pooled: Batch) -> Batch:
        """A batch of one record. For the common kinds of record this is `pooled`, filled anew."""
        if type(record) is np.ndarray and record.dtype.kind == "f":
            self.check_array((1, *record.shape))
            pooled.values[0] = record if self._per_second is None else record / self._per_second
            return self._settle(pooled)
        cells = self._reader.read_typed_one(record)
        if cells is not None and not (self._all_optional and self.columns.isdisjoint(record)):
            pooled.cells = [cells]
            self._fill(pooled.values, pooled.cells)
            return self._settle(pooled)
        rows = forms.rows(forms.single(record))
        return self.array(rows) if isinstance(rows, np.ndarray) else self.records(rows)

    def many(self, given: Any) -> Batch:
        """Records, a DataFrame or a 2-D array. An invalid record is marked, and raises nothing."""
        rows = forms.rows(given, self.columns)
        return self.array(rows) if isinstance(rows, np.ndarray) else self.records(rows)

    def records(self, records: Sequence[Any], vectors: Vectors | None = None) -> Batch:
        """Mappings, or JSON objects as bytes."""
        batch = Batch(len(records), self.shape)
        batch.cells, problems = self._reader.read(records)
        self._fill(batch.values, batch.cells)
        if self._all_optional and not vectors:
            for row in self._rows_of_gaps(batch.values):
                if row not in problems and self._is_foreign(records[row]):
                    remedy = suggest("", self.fields)
                    problems[row] = Problem(f"it has none of the bundle's fields; {remedy}")
        for name, vector in vectors.items() if vectors else ():
            batch.values[:, self.fields[name].slots] = vector
        self._settle(batch)
        for row, problem in problems.items():
            batch.problems[row] = problem
            batch.withdraw(row)
        return batch

    def array(self, *arrays: NDArray[Any]) -> Batch:
        """Each is `[rows, slots]`: every feature, unscaled, in manifest order."""
        for array in arrays:
            self.check_array(array.shape)
        batch = Batch(sum(map(len, arrays)), self.shape)
        np.concatenate(arrays, out=batch.values)
        if self._per_second is not None:
            batch.values /= self._per_second
        return self._settle(batch)

    def again(self, parsed: Batch) -> Batch:
        """The same records, as they were before any other stage."""
        batch = Batch(len(parsed), self.shape)
        batch.values[:], batch.cells = parsed.values, parsed.cells
        self._check(batch.values, batch.outcome, batch.faults)
        return batch

    def check_array(self, shape: tuple[int, ...]) -> None:
        if not self.takes_arrays:
            field = next(field for field in self._owners if not field.numeric)
            raise InvalidInput(
                f"an array cannot hold the {field.type} {field.name!r}; send records instead"
            )
        if len(shape) != 2 or shape[1] != self.width:
            raise InvalidInput(
                f"the array has shape {list(shape)}; expected [rows, {self.width}], "
                "with every feature in manifest order"
            )

    def examples(self, count: int) -> Batch:
        """Made-up valid records, the same each time."""
        random = np.random.default_rng(0)
        fields = self.fields.values()
        return self.records([{f.name: f.example(random) for f in fields} for _ in range(count)])

    def _rows_of_gaps(self, values: Matrix) -> list[int]:
        return np.flatnonzero(np.isnan(values[:, self._gap_slots]).all(axis=1)).tolist()

    def _is_foreign(self, record: Any) -> bool:
        """Whether it has fields, and none is ours. It would pass for a record of gaps."""
        try:
            keys = documents.load(record, self._max_depth) if isinstance(record, bytes) else record
        except InvalidInput:  # in a field that is not ours, since ours have been read
            return True
        return bool(keys) and self.columns.isdisjoint(keys)

    def _fill(self, values: Matrix, cells: list[Cells]) -> None:
        if self._indirect:
            for field, column in zip(self.fields.values(), zip(*cells, strict=True), strict=False):
                values.T[field.slots] = field.numbers(column)
            return
        try:  # several times faster than NumPy's own conversion, but it takes no None
            if len(cells) == 1:
                self._row.pack_into(values, 0, *cells[0])  # type: ignore[arg-type, unused-ignore]
            else:
                values.ravel()[:] = np.frombuffer(b"".join(starmap(self._row.pack, cells)))
        except struct.error:
            values[:] = cells

    def _settle(self, batch: Batch) -> Batch:
        if self._check(batch.values, batch.outcome, batch.faults):
            for row in np.flatnonzero(batch.faults >= 0).tolist():
                batch.problems[row] = self._problem(batch.values[row], batch.faults[row])
        for field in self._timely:
            skews = batch.values[:, field.slot] - self._clock()
            for row in np.flatnonzero(np.abs(skews) > self._skew).tolist():
                batch.problems.setdefault(row, self._untimely(field, skews[row]))
                batch.withdraw(row)
        return batch

    def _untimely(self, field: Field, skew: float) -> Problem:
        found = f"{abs(skew):,.0f} s {'ahead of' if skew > 0 else 'behind'} the server's clock"
        return Problem(
            f"field {field.name!r} is {found}; expected at most {self._skew:g} (max_skew_seconds)"
        )

    def _problem(self, values: NDArray[np.float64], slot: int) -> Problem:
        field, value = self._owners[slot], values[slot]
        found = "missing" if math.isnan(value) else f"{value * field.per_second:.15g}"
        place = f" at position {slot - field.slot}" if field.type == "vector" else ""
        return Problem(f"field {field.name!r} is {found}{place}; expected {field.expected}")
