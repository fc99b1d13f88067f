"""Converts a parsed batch back to plain records, which parse to the same batch."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from shared_core.stages.batch import Batch
from shared_core.stages.parse.fields import Field
from shared_core.stages.parse.strings import CategoryField, JsonListText


def records(batch: Batch, fields: Sequence[Field]) -> list[dict[str, Any]]:
    """Return the records, with defaults filled in, times as numbers and `None` for missing."""
    names, columns = [field.name for field in fields], [column(batch, f) for f in fields]
    rows = zip(*columns, strict=True) if columns else [()] * len(batch)
    return [dict(zip(names, row)) for row in rows]  # noqa: B905


def column(batch: Batch, field: Field) -> list[Any]:
    """Return one field's value for every row, in the form that `records` describes."""
    numbers = batch.values[:, field.slots if field.type == "vector" else field.slot]
    is_present = np.isfinite(numbers)
    if field.per_second != 1:
        scaled = numbers * field.per_second
        numbers = np.where(scaled.round() / field.per_second == numbers, scaled.round(), scaled)
    if isinstance(field, CategoryField) and field.default_is_listed and not (numbers < 0).any():
        values = field.texts[np.where(is_present, numbers, 0).astype(np.intp)]
    elif field.keeps_unlisted:  # keep spaces and case, because the model sees them
        values = np.array(list(map(str, field.values_in(batch, np.arange(len(batch))))), object)
    elif field.numeric:
        values = np.asarray(numbers == 1 if field.type == "bool" else numbers, object)
    else:
        values = np.array(field.strings_in(batch), object)
    values[~is_present] = None
    if getattr(field.feature, "structured", False):
        return [json.loads(text) if isinstance(text, JsonListText) else text for text in values]
    return values.tolist()  # type: ignore[no-any-return]
