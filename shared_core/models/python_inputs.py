"""What a Python model is given: a DataFrame, a list of texts, or a matrix."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from shared_core.api.extras import require
from shared_core.native.arrays import Rows, Scores
from shared_core.stages.batch import Batch
from shared_core.stages.encode.encoder import NumberEncoder
from shared_core.stages.ladder.base import Scorer
from shared_core.stages.parse.fields import Field

Reader = Callable[[Batch, Rows], Any]

_WHOLE = ("int64", "bool")


def reader(fields: Sequence[Field], wants_frame: bool, dtypes: Mapping[str, str]) -> Reader:
    """A list of strings for a lone text, a DataFrame where names matter, and else an array."""
    has_text = any(field.type == "text" for field in fields)
    if not wants_frame and not has_text:
        return NumberEncoder(fields, np.float64, {})
    if not wants_frame and len(fields) == 1:
        return _column(fields[0], None)
    require("pack", "pandas")
    import pandas as pd

    columns = {field.name: _column(field, dtypes.get(field.name)) for field in fields}
    return lambda batch, rows: pd.DataFrame(
        {name: read(batch, rows) for name, read in columns.items()}
    )


def matrix_reader(fields: Sequence[Field], dtypes: Mapping[str, str], is_sparse: bool) -> Reader:
    is_single = set(dtypes.values()) == {"float32"}
    encoder = NumberEncoder(fields, np.float32 if is_single else np.float64, {})
    if not is_sparse:
        return encoder
    require("pack", "scipy")
    from scipy.sparse import csr_matrix

    return lambda batch, rows: csr_matrix(encoder(batch, rows))


def whole_slots(fields: Sequence[Field], dtypes: Mapping[str, str]) -> list[int]:
    return [field.slot for field in fields if dtypes.get(field.name) in _WHOLE]


def keeping_dtypes(score: Scorer, fields: Sequence[Field], dtypes: Mapping[str, str]) -> Scorer:
    """`score`, with a call of its own for each row that would change a column's dtype for others.

    That is a gap or a fraction among integers or truth values, or a new value of a `category`.
    """
    whole = whole_slots(fields, dtypes)
    coded = [field.slot for field in fields if dtypes.get(field.name) == "category"]

    def score_apart(batch: Batch, rows: Rows) -> Scores:
        values = batch.values[rows]
        is_odd = ~_are_whole(values[:, whole]).all(axis=1) | (values[:, coded] < 0).any(axis=1)
        if not is_odd.any():
            return score(batch, rows)
        groups = [np.flatnonzero(~is_odd), *np.flatnonzero(is_odd)[:, None]]
        scores = np.concatenate([score(batch, rows[group]) for group in groups if len(group)])
        return scores[np.argsort(np.concatenate(groups))]

    return score_apart if whole or coded else score


def _are_whole(numbers: Any) -> Any:
    return (numbers == np.floor(numbers)) & (np.abs(numbers) < 2**63)


def _column(field: Field, dtype: str | None) -> Reader:
    if field.type == "text":
        return field.strings_in
    if field.listed:
        return _categorical(field) if dtype == "category" else field.values_in
    encoder = NumberEncoder([field], np.float32 if dtype == "float32" else np.float64, {})
    if encoder.width > 1:
        return lambda batch, rows: list(encoder(batch, rows))

    def read(batch: Batch, rows: Rows) -> Any:
        numbers = encoder(batch, rows)[:, 0]
        return numbers.astype(dtype) if dtype in _WHOLE and _are_whole(numbers).all() else numbers

    return read


def _categorical(field: Field) -> Reader:
    """The listed values keep their codes, and the unlisted come after them."""
    import pandas as pd

    def read(batch: Batch, rows: Rows) -> Any:
        values = field.values_in(batch, rows)
        given = (value for value in values if value == value)
        return pd.Categorical(values, list(dict.fromkeys([*field.listed, *given])))

    return read
