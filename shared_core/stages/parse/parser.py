"""The parse stage, which converts every form of input to a `Batch`."""

import math
import struct
import time
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shared_core.api.errors import InvalidInput, show, suggest
from shared_core.api.settings import Settings
from shared_core.native.arrays import Matrix
from shared_core.native.calls import Call, Integer, Memory
from shared_core.stages.batch import Batch, Problem
from shared_core.stages.columns import BatchViews, Shape
from shared_core.stages.parse import documents, forms
from shared_core.stages.parse.fields import Field
from shared_core.stages.parse.kernels import SlotConstraints, copy_input, validate_rows
from shared_core.stages.parse.records import Cells, RecordReader
from shared_core.stages.parse.table_reader import TableReader
from shared_core.stages.parse.tables import Table, open_table

Vectors = Mapping[str, NDArray[Any]]
"""By feature name, a `[rows, size]` array for each vector that is sent apart from the records."""

_NATIVE_DTYPES = np.dtype(np.float32), np.dtype(np.float64)


def _is_native(array: NDArray[Any]) -> bool:
    """Return whether `copy_input` can read an array."""
    return array.dtype in _NATIVE_DTYPES and array.flags.c_contiguous


class Parser:
    """Reads and validates input against one schema."""

    def __init__(self, fields: Sequence[Field], shape: Shape, settings: Settings) -> None:
        self.shape, self._windows = shape, [field for field in fields if field.is_window]
        fields = [field for field in fields if not field.is_window]
        self.pool: list[Batch] = []
        """Idle one-row batches, which callers of `one` reuse."""
        self.fields = {field.name: field for field in fields}
        self._field_by_slot = [field for field in fields for _ in range(field.width)]
        self.width = len(self._field_by_slot)
        self.takes_arrays = all(field.numeric for field in fields)
        self.columns = {*self.fields, *(name.split(".")[0] for name in self.fields)}
        self._all_optional = all(
            f.feature.optional or f.feature.default is not None for f in fields
        )
        # Until defaults are filled in, a missing field's slot is NaN. The exception is a text with
        # a default, whose slots already hold the hash of that default.
        self._nan_if_missing_slots = [
            f.slot for f in fields if f.type != "text" or f.feature.default is None
        ]
        self._max_depth = settings.max_json_depth
        self._reader = RecordReader(fields, settings.max_json_depth)
        self._table_reader = TableReader(fields)
        self._converted_fields = [field for field in fields if not field.cell_is_number]
        self._has_wide_fields = any(f.width > 1 or f.type == "vector" for f in fields)
        self._row_struct = struct.Struct(f"{len(fields)}d")
        field_by_slot = self._field_by_slot
        slots = SlotConstraints(
            np.array([field.low for field in field_by_slot], np.float64),
            np.array([field.high for field in field_by_slot], np.float64),
            np.array([field.default for field in field_by_slot], np.float64),
            np.array([field.may_be_missing for field in field_by_slot], np.bool_),
            np.array([field.type == "bool" for field in field_by_slot]),
            np.array([field.type == "vector" for field in field_by_slot]),
            any(field.type == "bool" for field in fields),
            any(field.type == "vector" for field in fields),
        )
        self._validate_rows = partial(validate_rows, *slots)
        per_second = np.array([field.per_second for field in field_by_slot], np.float64)
        self._per_second = per_second if (per_second != 1).any() else None
        is_copied_as_it_is = self.takes_arrays and self._per_second is None
        self._native_row_shape = (self.width,) if is_copied_as_it_is else None
        self._clock_checked_fields: Sequence[Field] = ()
        self._max_skew, self._clock = settings.max_skew_seconds, time.time
        self._accepts_late = settings.late_records == "flag"

    def check_times_of(self, fields: Sequence[Field]) -> None:
        """From now on, reject records whose time fields are not within `max_skew_seconds`."""
        self._clock_checked_fields = fields

    def one(self, record: Any, pooled: Batch) -> Batch:
        """Parse one record. For common types, this refills `pooled`, as `deferred` would."""
        if type(record) is np.ndarray:
            if record.shape == self._native_row_shape and _is_native(record):
                pooled.cells, pooled.pending_input = (), record
                return pooled
        elif (cells := self._reader.read_typed_one(record)) is not None and not (
            self._all_optional and self.columns.isdisjoint(record)
        ):
            pooled.cells = [cells]
            pooled.pending_input = values = pooled.values
            if self._has_wide_fields:
                self._fill_values(values, pooled.cells)
                return pooled
            numbers: Any = list(cells) if self._converted_fields else cells
            for field in self._converted_fields:
                [numbers[field.index]] = field.numbers((cells[field.index],))
            try:
                self._row_struct.pack_into(values, 0, *numbers)  # type: ignore[arg-type, unused-ignore]
            except struct.error:  # a cell is None
                values[0, : len(numbers)] = numbers
            return pooled
        return self.many(forms.single(record))

    def many(self, data: Any) -> Batch:
        """Parse records, a table or a 2-D array. An invalid record is marked, not raised."""
        return self.finish(self.deferred(data))

    def deferred(self, data: Any) -> Batch:
        """Do the same as `many`, but leave to `finish` or a native call what a kernel can do."""
        if (
            type(data) is np.ndarray
            and data.shape[1:] == self._native_row_shape
            and _is_native(data)
        ):
            batch = Batch(len(data), self.shape)
            batch.pending_input = data
            return batch
        if type(data) is not list and isinstance(data := open_table(data), Table):
            batch = Batch(data.rows, self.shape)
            if data.rows and self._table_reader.read(data, batch):
                batch.pending_input = batch.values
                return batch
        rows = forms.rows(data, self.columns)
        return self.array(rows) if isinstance(rows, np.ndarray) else self.records(rows)

    def finish(self, batch: Batch) -> Batch:
        """Finish parsing a batch, if it has a `pending_input`."""
        if (source := batch.pending_input) is not None:
            if source is not batch.values:
                batch.values[:, : self.width] = source
            batch.pending_input = None
            self._validate(batch)
        return batch

    def calls(self, batch: BatchViews, source: Memory, itemsize: Integer) -> tuple[Call, Call]:
        """Describe `finish`. `itemsize` is that of `source`, or 0 if no input is pending.

        The second call's result is the number of invalid rows, whose problems are not described.
        """
        as_floats = (
            batch.part_of(source, dtype, self.width).flat() for dtype in (np.float32, np.float64)
        )
        return (
            Call(copy_input, itemsize, *as_floats, batch.values.flat(), when=itemsize),
            Call(self._validate_rows, batch.values, batch.outcome, batch.faults, when=itemsize),
        )

    def records(self, records: Sequence[Any], vectors: Vectors | None = None) -> Batch:
        """Parse records that are mappings, or JSON objects as bytes."""
        batch = Batch(len(records), self.shape)
        batch.cells, problems = self._reader.read(records)
        self._fill_values(batch.values, batch.cells)
        if self._all_optional and not vectors:
            for row in self._all_missing_rows(batch.values):
                if row not in problems and self._has_only_unknown_fields(records[row]):
                    remedy = suggest("", self.fields)
                    problems[row] = Problem(f"it has none of the bundle's fields; {remedy}")
        for name, vector in vectors.items() if vectors else ():
            batch.values[:, self.fields[name].slots] = vector
        self._validate(batch)
        for row, problem in problems.items():
            batch.problems[row] = problem
            batch.mark_invalid(row)
        return batch

    def array(self, *arrays: NDArray[Any]) -> Batch:
        """Parse arrays as one batch. Each is `[rows, slots]`: raw features in manifest order."""
        for array in arrays:
            self.check_array(array.shape)
        batch = Batch(sum(map(len, arrays)), self.shape)
        values = batch.values[:, : self.width]
        if len(arrays) == 1:
            values[:] = arrays[0]
        else:
            np.concatenate(arrays, out=values)
        if self._per_second is not None:
            values /= self._per_second
        return self._validate(batch)

    def fresh_copy(self, parsed: Batch) -> Batch:
        """Return a new batch of the same records, without the results of any later stage."""
        batch = Batch(len(parsed), self.shape)
        batch.values[:], batch.cells = parsed.values, parsed.cells
        self._validate_rows(batch.values, batch.outcome, batch.faults)
        return batch

    def check_array(self, shape: tuple[int, ...]) -> None:
        """Raise `InvalidInput` unless an array of this shape can hold this schema's records."""
        if not self.takes_arrays:
            field = next(field for field in self._field_by_slot if not field.numeric)
            raise InvalidInput(
                f"an array cannot hold the {field.type} {field.name!r}; send records instead"
            )
        if len(shape) != 2 or shape[1] != self.width:
            raise InvalidInput(
                f"the array has shape {list(shape)}; expected [rows, {self.width}], "
                "with every feature in manifest order"
            )

    def examples(self, count: int) -> Batch:
        """Return a batch of valid synthetic records, which are the same on every call."""
        random = np.random.default_rng(0)
        fields = self.fields.values()
        records = [{f.name: f.example(random) for f in fields} for _ in range(count)]
        return self.with_windows(
            [r | {w.name: w.example(random) for w in self._windows} for r in records]
        )

    def with_windows(self, records: Sequence[Mapping[str, Any]]) -> Batch:
        """Parse made-up records that also give a value for each window that has a name."""
        batch = self.records(records)
        batch.counts[:] = np.nan
        for window in self._windows:
            batch.values[:, window.slot] = [record.get(window.name) for record in records]
        return batch

    def _all_missing_rows(self, values: Matrix) -> list[int]:
        return np.flatnonzero(np.isnan(values[:, self._nan_if_missing_slots]).all(axis=1)).tolist()

    def _has_only_unknown_fields(self, record: Any) -> bool:
        """Return whether a record has fields, but none from the schema.

        Such a record would otherwise be accepted as one whose fields are all missing.
        """
        try:
            keys = documents.load(record, self._max_depth) if isinstance(record, bytes) else record
        except InvalidInput:  # the schema's fields were read, so the error is in an unknown field
            return True
        return bool(keys) and self.columns.isdisjoint(keys)

    def _fill_values(self, values: Matrix, cells: Sequence[Cells]) -> None:
        if self._converted_fields:
            for field, column in zip(self.fields.values(), zip(*cells, strict=True), strict=False):
                values.T[field.slots] = field.numbers(column)
            return
        try:  # several times faster than NumPy's own conversion, but it fails on None
            numbers = np.frombuffer(b"".join(starmap(self._row_struct.pack, cells)))
            values[:, : self.width] = numbers.reshape(-1, self.width)
        except struct.error:
            values[:, : self.width] = cells

    def _validate(self, batch: Batch) -> Batch:
        if self._validate_rows(batch.values, batch.outcome, batch.faults):
            for row in np.flatnonzero(batch.faults >= 0).tolist():
                batch.problems[row] = self._value_problem(batch, row)
        for field in self._clock_checked_fields:
            skews = batch.values[:, field.slot] - self._clock()
            is_refused = (skews if self._accepts_late else np.abs(skews)) > self._max_skew
            for row in np.flatnonzero(is_refused).tolist():
                batch.problems.setdefault(row, self._skew_problem(field, skews[row]))
                batch.mark_invalid(row)
        return batch

    def _skew_problem(self, field: Field, skew: float) -> Problem:
        description = (
            f"{abs(skew):,.0f} s {'ahead of' if skew > 0 else 'behind'} the server's clock"
        )
        return Problem(
            f"field {field.name!r} is {description}; "
            f"expected at most {self._max_skew:g} (max_skew_seconds)"
        )

    def _value_problem(self, batch: Batch, row: int) -> Problem:
        slot = batch.faults[row]
        field, value = self._field_by_slot[slot], batch.values[row, slot]
        shown_value = "missing" if math.isnan(value) else f"{value * field.per_second:.15g}"
        if field.type == "ip" and math.isinf(value):
            shown_value = show(batch.cells[row][field.index])
        position = f" at position {slot - field.slot}" if field.type == "vector" else ""
        return Problem(
            f"field {field.name!r} is {shown_value}{position}; expected {field.expected}"
        )
