"""The parse stage: every form of input becomes a `Batch`."""

import math
import struct
from collections.abc import Mapping, Sequence
from itertools import starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shared_core.batch import Batch, Problem
from shared_core.errors import InvalidInput
from shared_core.parse import forms
from shared_core.parse.fields import Field
from shared_core.parse.kernels import SLOT, settle
from shared_core.parse.records import Cells, RecordReader
from shared_core.settings import Settings

Vectors = Mapping[str, NDArray[Any]]
"""`[rows, size]` for each vector feature that comes as a tensor, not inside the records."""


class Parser:
    """Reads and validates input against one schema."""

    def __init__(self, fields: Sequence[Field], settings: Settings) -> None:
        self.fields = {field.name: field for field in fields}
        self._owners = [field for field in fields for _ in range(field.width)]
        self.width = len(self._owners)
        self.takes_arrays = all(field.numeric for field in fields)
        self._columns = {*self.fields, *(name.split(".")[0] for name in self.fields)}
        self._reader = RecordReader(fields, settings.max_json_depth)
        self._indirect = [field for field in fields if not field.direct]
        self._pack = struct.Struct(f"{len(fields)}d").pack
        self._slots = np.array(
            [
                (f.low, f.high, f.default, f.may_be_missing, f.type == "bool", f.type == "vector")
                for f in self._owners
            ],
            SLOT,
        )

    def one(self, record: Any) -> Batch:
        return self.records([record]) if type(record) is dict else self.many(forms.single(record))

    def many(self, given: Any) -> Batch:
        """Records, a DataFrame or a 2-D array. An invalid record is marked, and raises nothing."""
        rows = forms.rows(given, self._columns)
        return self.array(rows) if isinstance(rows, np.ndarray) else self.records(rows)

    def records(self, records: Sequence[Any], vectors: Vectors | None = None) -> Batch:
        """Mappings, or JSON objects as bytes."""
        cells, problems = self._reader.read(records)
        batch = Batch(self._values(cells), cells)
        if vectors:
            for name, vector in vectors.items():
                batch.values[:, self.fields[name].slots] = vector
        for row, problem in problems.items():
            batch.problems[row] = problem
            batch.withdraw(row)
        return self._settle(batch)

    def array(self, array: NDArray[Any]) -> Batch:
        """`[rows, slots]`: every feature, unscaled, in manifest order."""
        self.check_array(array.shape)
        return self._settle(Batch(np.array(array, np.float64, order="C"), []))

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

    def _values(self, cells: list[Cells]) -> NDArray[np.float64]:
        shape = (len(cells), self.width)
        if not self._indirect:
            try:  # several times faster than NumPy's own conversion, but it takes no None
                return np.ndarray(shape, np.float64, bytearray().join(starmap(self._pack, cells)))
            except struct.error:
                return np.array(cells, np.float64)
        values = np.empty(shape)
        for field, column in zip(self.fields.values(), zip(*cells, strict=True), strict=False):
            values.T[field.slots] = field.numbers(column)
        return values

    def _settle(self, batch: Batch) -> Batch:
        for row, slot in settle(batch.values, self._slots, batch.outcome):
            field, value = self._owners[slot], batch.values[row, slot]
            found = "missing" if math.isnan(value) else f"{value:.15g}"
            place = f" at position {slot - field.slot}" if field.width > 1 else ""
            text = f"field {field.name!r} is {found}{place}; expected {field.expected}"
            batch.problems.setdefault(row, Problem(text))
        return batch
