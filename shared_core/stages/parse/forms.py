"""Converts the input forms that Python callers use to one of two: a list of records or an array."""

from collections import Counter
from collections.abc import Container, Mapping
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shared_core.api.errors import InvalidInput, show
from shared_core.stages.parse.tables import Table, open_table

RecordsOrArray = list[Any] | NDArray[Any]


def single(record: Any) -> RecordsOrArray:
    """Wrap one record as a batch of one."""
    if isinstance(record, np.ndarray):
        return record[None]
    return [record.to_dict() if hasattr(record, "to_numpy") else record]  # a pandas Series


def rows(
    data: Any, columns: Container[str] | None = None, candidate_columns: Container[str] = ()
) -> RecordsOrArray:
    """Reduce records, a table or an array to a list of records or a 2-D array.

    Args:
        data: What the caller passed.
        columns: The columns of a DataFrame to read; None for all.
        candidate_columns: More columns, which only a shadow or canary reads. They cause no error.

    Raises:
        InvalidInput: `data` has none of these forms.
    """
    if type(data) is list and data and type(data[0]) is dict:  # the usual case, checked first
        return data
    if isinstance(data, np.ma.MaskedArray):
        return np.ma.filled(data.astype(np.float64), np.nan)
    if isinstance(data, np.ndarray):
        return data if data.dtype.kind in "fiub" else _to_float_array(data)
    if isinstance(data := open_table(data), Table):
        return _table_to_records(data, columns, candidate_columns)
    if isinstance(data, Mapping | str | bytes) or not hasattr(data, "__iter__"):
        raise InvalidInput(f"got {show(data)}; expected records, a DataFrame or a 2-D array")
    items = data if isinstance(data, list) else list(data)
    if items and hasattr(items[0], "_asdict"):  # named tuples, as a DataFrame's itertuples gives
        return [item._asdict() if hasattr(item, "_asdict") else item for item in items]
    is_array = items and all(isinstance(item, list | tuple | np.ndarray) for item in items)
    return _to_float_array(items) if is_array else items


def _to_float_array(items: Any) -> NDArray[np.float64]:
    try:
        return np.array(items, np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidInput(f"expected mappings, or an array of numbers: {error}") from None


def _table_to_records(
    table: Table, columns: Container[str] | None, candidate_columns: Container[str]
) -> list[dict[str, Any]]:
    counts = Counter(table.names)
    names = [name for name in counts if columns is None or name in columns]
    if duplicate := next((name for name in names if counts[name] > 1), None):
        raise InvalidInput(f"the DataFrame has two columns named {duplicate!r}; drop one")
    if not names:
        return [dict.fromkeys(table.names[:1])] * table.rows
    names += [n for n in counts if counts[n] == 1 and n in candidate_columns and n not in names]
    positions = {name: position for position, name in enumerate(table.names)}
    values = zip(*(table.values(positions[name]) for name in names), strict=True)
    return list(map(dict, map(zip, repeat(names), values)))
