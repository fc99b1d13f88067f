"""Building a Python model's input: a DataFrame, a list of texts, or a matrix."""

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

_INTEGER_DTYPES = ("int64", "bool")


def reader(fields: Sequence[Field], wants_frame: bool, dtypes: Mapping[str, str]) -> Reader:
    """Return a function that builds the model's input from rows of a batch.

    The input is a DataFrame if `wants_frame` is set, or if there is a text among several features.
    Otherwise it is a list of strings for a single text feature, or else an array.
    """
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
    """Return a function that builds a dense or CSR matrix, in FP32 if every dtype is float32."""
    is_float32 = set(dtypes.values()) == {"float32"}
    encoder = NumberEncoder(fields, np.float32 if is_float32 else np.float64, {})
    if not is_sparse:
        return encoder
    require("pack", "scipy")
    from scipy.sparse import csr_matrix

    return lambda batch, rows: csr_matrix(encoder(batch, rows))


def integer_slots(fields: Sequence[Field], dtypes: Mapping[str, str]) -> list[int]:
    """Return the slots of the features whose dtype is integer or boolean."""
    return [field.slot for field in fields if dtypes.get(field.name) in _INTEGER_DTYPES]


def with_stable_dtypes(score: Scorer, fields: Sequence[Field], dtypes: Mapping[str, str]) -> Scorer:
    """Wrap `score` so that a row that would change a column's dtype is scored in its own call.

    Otherwise it would change the dtype for the other rows too. Such a row has a missing value or a
    fraction in an integer or boolean column, or an unlisted value in a `category` column.
    """
    integer_columns = integer_slots(fields, dtypes)
    category_columns = [field.slot for field in fields if dtypes.get(field.name) == "category"]

    def score_in_groups(batch: Batch, rows: Rows) -> Scores:
        values = batch.values[rows]
        changes_dtype = ~_are_integers(values[:, integer_columns]).all(axis=1) | (
            values[:, category_columns] < 0
        ).any(axis=1)
        if not changes_dtype.any():
            return score(batch, rows)
        groups = [np.flatnonzero(~changes_dtype), *np.flatnonzero(changes_dtype)[:, None]]
        scores = np.concatenate([score(batch, rows[group]) for group in groups if len(group)])
        return scores[np.argsort(np.concatenate(groups))]

    return score_in_groups if integer_columns or category_columns else score


def _are_integers(numbers: Any) -> Any:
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
        return (
            numbers.astype(dtype)
            if dtype in _INTEGER_DTYPES and _are_integers(numbers).all()
            else numbers
        )

    return read


def _categorical(field: Field) -> Reader:
    """Return a reader of a `Categorical`: listed values keep their codes, unlisted ones follow."""
    import pandas as pd

    def read(batch: Batch, rows: Rows) -> Any:
        values = field.values_in(batch, rows)
        present = (value for value in values if value == value)
        return pd.Categorical(values, list(dict.fromkeys([*field.listed, *present])))

    return read
