"""The forms in which Python callers give records, reduced to two: a list or an array."""

from collections import Counter
from collections.abc import Container, Mapping
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shared_core.api.errors import InvalidInput, show

RecordsOrArray = list[Any] | NDArray[Any]


def single(record: Any) -> RecordsOrArray:
    """One record, as a batch of one."""
    if isinstance(record, np.ndarray):
        return record[None]
    return [record.to_dict() if hasattr(record, "to_numpy") else record]  # a pandas Series


def rows(
    given: Any, columns: Container[str] | None = None, candidate_columns: Container[str] = ()
) -> RecordsOrArray:
    """Reduce records, a DataFrame or an array to a list of records or a 2-D array.

    Args:
        given: What the caller passed.
        columns: The columns of a DataFrame to read; None for all.
        candidate_columns: More columns, which only a shadow or canary reads. They cause no error.

    Raises:
        InvalidInput: It is none of those forms.
    """
    if isinstance(given, np.ma.MaskedArray):
        return np.ma.filled(given.astype(np.float64), np.nan)
    if isinstance(given, np.ndarray):
        return given if given.dtype.kind in "fiub" else _numbers(given)
    if hasattr(given, "columns") and hasattr(given, "to_numpy"):
        return _frame(given, columns, candidate_columns)
    if isinstance(given, Mapping | str | bytes) or not hasattr(given, "__iter__"):
        raise InvalidInput(f"got {show(given)}; expected records, a DataFrame or a 2-D array")
    items = given if isinstance(given, list) else list(given)
    if items and hasattr(items[0], "_asdict"):  # named tuples, as a DataFrame's itertuples gives
        return [item._asdict() if hasattr(item, "_asdict") else item for item in items]
    is_array = items and all(isinstance(item, list | tuple | np.ndarray) for item in items)
    return _numbers(items) if is_array else items


def _numbers(items: Any) -> NDArray[np.float64]:
    try:
        return np.array(items, np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidInput(f"expected mappings, or an array of numbers: {error}") from None


def _frame(
    frame: Any, columns: Container[str] | None, candidate_columns: Container[str]
) -> list[dict[str, Any]]:
    labels = [label for label in frame.columns if columns is None or str(label) in columns]
    if len(set(labels)) < len(labels):
        twice = next(label for label in labels if labels.count(label) > 1)
        raise InvalidInput(f"the DataFrame has two columns named {twice!r}; drop one")
    if not labels:
        return [dict.fromkeys(map(str, frame.columns[:1]))] * len(frame)
    if candidate_columns:
        unique = (label for label, count in Counter(frame.columns).items() if count == 1)
        labels += [name for name in unique if str(name) in candidate_columns and name not in labels]
    values = zip(*(frame[label].to_list() for label in labels), strict=True)
    return list(map(dict, map(zip, repeat([str(label) for label in labels]), values)))
