"""The columns of a pandas, Polars or Arrow table, behind one interface.

None of these libraries is imported unless the caller has passed one of its tables.
"""

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

MIN_ROWS_TO_ENCODE = 256
"""In a shorter column, finding the distinct strings costs more than reading all of them."""

Encoded = tuple[list[Any], NDArray[Any] | None]
"""Values, and each row's index into them. Without indices, there is a value for each row."""


class Table:
    """A caller's table. Columns are addressed by position, because names may repeat.

    This class reads any DataFrame whose columns have `to_list`. Its subclasses are faster.
    """

    def __init__(self, table: Any, labels: Sequence[Any]) -> None:
        self._table, self._labels = table, labels
        self.names, self.rows = list(map(str, labels)), len(table)

    def numbers(self, columns: list[int]) -> dict[int, NDArray[Any]]:
        """Return those of `columns` that hold integers or floats, with NaN for null.

        Where the library allows it, the arrays are views of the table's own memory.
        """
        return {}

    def values(self, column: int) -> list[Any]:
        """Return a column as Python objects."""
        return self._table[self._labels[column]].to_list()  # type: ignore[no-any-return]

    def _encode_strings(self, column: int) -> Encoded | None:
        """Dictionary-encode a column, if it holds strings or categories."""
        return None

    def encoded(self, column: int) -> Encoded:
        """Return a column as Python objects, with each distinct string only once if that pays."""
        encoded = self._encode_strings(column) if self.rows >= MIN_ROWS_TO_ENCODE else None
        return encoded or (self.values(column), None)


class _PandasTable(Table):
    def numbers(self, columns: list[int]) -> dict[int, NDArray[Any]]:
        dtypes = self._table.dtypes.tolist()
        columns = [column for column in columns if dtypes[column].kind in "fiu"]
        # pandas takes microseconds for each column, so they are read as one matrix.
        is_all = columns == list(range(len(dtypes)))
        frame = self._table if is_all else self._table.take(columns, axis=1)
        is_numpy = all(isinstance(dtypes[column], np.dtype) for column in columns)
        matrix = frame.to_numpy() if is_numpy else frame.to_numpy(np.float64, na_value=np.nan)
        return dict(zip(columns, matrix.T, strict=True))

    def _encode_strings(self, column: int) -> Encoded | None:
        if (series := self._table[self._labels[column]]).dtype.name not in (
            "str",
            "string",
            "category",
        ):
            return None  # in a column of objects, 1, 1.0 and True would count as one value
        indices, distinct = series.array.factorize()
        return [*distinct.tolist(), None], indices  # null is -1


class _PolarsTable(Table):
    def __init__(self, table: Any) -> None:
        super().__init__(table, table.columns)
        self._series = table.get_columns()

    def numbers(self, columns: list[int]) -> dict[int, NDArray[Any]]:
        series = {column: self._series[column] for column in columns}
        return {n: s.to_numpy() for n, s in series.items() if str(s.dtype) in _POLARS_NUMBERS}

    def _encode_strings(self, column: int) -> Encoded | None:
        series = self._series[column]
        is_string = str(series.dtype).startswith(("String", "Categorical", "Enum"))
        # Polars's own ways take longer than reading every string.
        return (
            _encode_arrow(series.to_frame().to_arrow()[0]) if is_string and _has_pyarrow() else None
        )


_POLARS_NUMBERS = {"Float32", "Float64"} | {
    f"{kind}{bits}" for kind in ("Int", "UInt") for bits in (8, 16, 32, 64)
}


class _ArrowTable(Table):
    def numbers(self, columns: list[int]) -> dict[int, NDArray[Any]]:
        from pyarrow import types

        arrays = {column: self._table.column(column) for column in columns}
        return {
            column: array.to_numpy()
            for column, array in arrays.items()
            if types.is_floating(kind := array.type) or types.is_integer(kind)
        }

    def values(self, column: int) -> list[Any]:
        return self._table.column(column).to_pylist()  # type: ignore[no-any-return]

    def _encode_strings(self, column: int) -> Encoded | None:
        array = self._table.column(column)
        is_string = str(array.type).startswith(("string", "large_string", "dictionary"))
        return _encode_arrow(array) if is_string else None


def _encode_arrow(array: Any) -> Encoded | None:
    import pyarrow

    try:
        encoded = array.dictionary_encode().combine_chunks()
    except pyarrow.ArrowException:  # Arrow cannot merge the dictionaries of some chunks
        return None
    indices = encoded.indices.cast("int64").fill_null(-1) if array.null_count else encoded.indices
    return [*encoded.dictionary.to_pylist(), None], indices.to_numpy()


@cache
def _has_pyarrow() -> bool:
    return find_spec("pyarrow") is not None


def open_table(data: Any) -> Any:
    """Return a table as a `Table`, and anything else as it is."""
    library = type(data).__module__.partition(".")[0]
    if library == "pyarrow" and hasattr(data, "__arrow_c_stream__") and hasattr(data, "schema"):
        import pyarrow

        table = data if isinstance(data, pyarrow.Table) else pyarrow.table(data)
        return _ArrowTable(table, table.column_names)
    if not hasattr(data, "to_numpy") or not hasattr(data, "columns"):
        return data
    if hasattr(data, "iloc"):
        return _PandasTable(data, data.columns.tolist())
    return _PolarsTable(data) if hasattr(data, "get_columns") else Table(data, list(data.columns))
