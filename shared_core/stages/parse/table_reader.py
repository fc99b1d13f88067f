"""Reads a table into a batch column by column, without making a record of each row.

It gives the batch that the table's records would give. Whatever is unusual, such as an invalid
value or a nested field, is left to the record reader, which also words the errors.
"""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from shared_core.api.errors import InvalidInput
from shared_core.stages.batch import Batch
from shared_core.stages.parse import documents
from shared_core.stages.parse.fields import Field
from shared_core.stages.parse.records import Cells, ColumnReader
from shared_core.stages.parse.tables import Table

ROWS_AT_ONCE = 1024
"""Columns are copied in parts, so that the rows that they go to stay in the processor's cache."""

CellColumn = tuple[list[Any], NDArray[Any]]
"""Cells, and each row's index into them."""


class _CellsByColumn(Sequence[Cells]):
    """Each row's cells, made only when something reads them. Only the strings' cells are kept."""

    def __init__(self, columns: list[CellColumn | None], rows: int) -> None:
        self._columns, self._rows = columns, rows

    def __len__(self) -> int:
        return self._rows

    @overload
    def __getitem__(self, index: int) -> Cells: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Cells]: ...
    def __getitem__(self, index: int | slice) -> Cells | Sequence[Cells]:
        if isinstance(index, slice):
            columns = [column and (column[0], column[1][index]) for column in self._columns]
            return _CellsByColumn(columns, len(range(self._rows)[index]))
        return tuple([column and column[0][column[1][index]] for column in self._columns])

    def __iter__(self) -> Iterator[Cells]:
        columns = (
            map(column[0].__getitem__, column[1].tolist()) if column else repeat(None)
            for column in self._columns
        )
        return zip(*columns, strict=False)


def distinct_cells(batch: Batch, field: Field) -> tuple[list[Any], NDArray[Any] | None]:
    """Return a string field's cells, and each row's index into them, or None if that is its own."""
    if isinstance(batch.cells, _CellsByColumn) and (column := batch.cells._columns[field.index]):
        return column
    return [cells[field.index] for cells in batch.cells], None


class TableReader:
    """Reads tables for one schema."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self._fields = fields
        self._readers: dict[Field, ColumnReader] = {}
        self._parents = {parent for field in fields for parent in documents.parents(field.name)}

    def read(self, table: Table, batch: Batch) -> bool:
        """Fill a batch's values and cells, or return False if the table must be read as records."""
        positions = {name: position for position, name in enumerate(table.names)}
        present = {
            field: positions[field.name] for field in self._fields if field.name in positions
        }
        if len(positions) < len(table.names) or not present or self._parents & positions.keys():
            return False
        numbers = table.numbers(
            [n for f, n in present.items() if f.type in ("number", "time") and f.per_second == 1]
        )
        columns: list[tuple[Any, NDArray[Any]]] = []
        cell_columns: list[CellColumn | None] = []
        for field in self._fields:
            if (position := present.get(field)) in numbers:
                columns.append((field.slot, numbers[position]))
                cell_columns.append(None)
                continue
            try:
                cells, indices = self._cells(field, table, position)
            except InvalidInput:
                return False
            slot_values = np.empty((field.width, len(cells)))
            slot_values[:] = field.numbers(cells)
            columns.append((field.slots, slot_values.take(indices, axis=1).T))
            cell_columns.append(None if field.numeric else (cells, indices))
        for start in range(0, table.rows, ROWS_AT_ONCE):
            part = batch.values[start : start + ROWS_AT_ONCE]
            for slots, column in columns:
                part[:, slots] = column[start : start + ROWS_AT_ONCE]
        batch.cells = _CellsByColumn(cell_columns, table.rows) if any(cell_columns) else ()
        return True

    def _cells(self, field: Field, table: Table, position: int | None) -> CellColumn:
        if position is None:
            return [None], np.zeros(table.rows, np.intp)
        values, indices = table.encoded(position)
        if field not in self._readers:
            self._readers[field] = ColumnReader(field)
        cells = self._readers[field].read(values)
        return cells, np.arange(table.rows) if indices is None else indices
