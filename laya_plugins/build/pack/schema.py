"""Matching a sample's columns to what a model takes."""

import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from laya_plugins.build.pack.columns import InferredColumn, infer, is_named_as_id
from laya_plugins.build.pack.sample import DataSample
from laya_plugins.build.pack.source import Source
from laya_plugins.errors import UsageError
from laya_plugins.io.options import plain
from shared_core.api.errors import suggest

log = logging.getLogger("laya_plugins")

_LABELS = ("label", "labels", "target", "class", "y")


def match(
    source: Source, sample: DataSample, label: str | None
) -> tuple[list[InferredColumn], list[InferredColumn]]:
    """The columns that the model is given, in its own order; and the others, for rules."""
    frame = sample.frame
    if label is not None and label not in frame:
        raise UsageError(f"the data has no label column {label!r}; {suggest(label, frame.columns)}")
    columns = {name: infer(name, frame[name]) for name in frame if name != label}
    inputs = [_named(name, columns) for name in source.names or ()]
    if label is None:  # one that the model does not name is not for rules either
        columns = {n: c for n, c in columns.items() if plain(n) not in _LABELS or c in inputs}
    inputs = inputs or _in_order(source, list(columns.values()))
    if sample.spelt is not None and any(re.fullmatch(r"-?\d+\.\d+", name) for name in frame):
        log.warning("the data's first line has numbers for names; does the file lack a header?")
    for column in inputs:
        column.in_model = True
        if sample.keeps_none and not column.absence and frame[column.name].dtype == object:
            column.gap = None if any(cell is None for cell in frame[column.name]) else np.nan
    return inputs, [column for column in columns.values() if not column.in_model]


def take_as_they_are(sample: DataSample, inputs: Sequence[InferredColumn]) -> None:
    """For a model that is not converted, and so does not show how it reads each column."""
    for column in inputs:
        if column.absence:
            raise UsageError(column.absence)
        if column.type == "id":  # whatever it looks like, the model reads it
            column.type = "number" if sample.dtype(column).kind in "fiu" else "text"
        elif column.type in ("time", "other"):
            raise UsageError(
                f"the model reads {column.name!r}; give it as finite numbers or strings"
            )
        if column.type == "text":
            sample.keep_spellings(column.name)


def take_as_numbers(inputs: Sequence[InferredColumn]) -> None:
    """A category whose values are numbers is those numbers. No codes are made up for it."""
    for column in inputs:
        if column.type == "category" and not any(isinstance(v, str) for v in column.values):
            column.type, column.values = "number", ()


def features(
    source: Source, inputs: list[InferredColumn], others: list[InferredColumn]
) -> list[dict[str, Any]]:
    """The manifest's, once the model has been written."""
    if source.names:  # those that it drops go last
        others = [column for column in inputs if not column.in_model] + others
        inputs = [column for column in inputs if column.in_model]
    for column in (*inputs, *others):
        if column.in_model and column.type == "text":
            column.keys |= {**(source.text or {}), **({"default": ""} if column.optional else {})}
            column.optional = False
        # A customer's id repeats, and as a number would lose its last digits.
        is_id = is_named_as_id(column.name) and column.type in ("number", "category")
        if is_id and not column.in_model:
            column.type, column.values = "id", ()
    return [c.feature() for c in (*inputs, *others) if c.type != "other" and not c.absence]


def _named(name: str, columns: dict[str, InferredColumn]) -> InferredColumn:
    """Libraries put `_` in place of spaces and signs, and files vary case."""

    def loose(text: str) -> str:
        return re.sub(r"\W", "_", plain(text))

    found = columns.get(name) or next(
        (c for n, c in columns.items() if loose(n) == loose(name)), None
    )
    return found or InferredColumn(
        name,
        "number",
        optional=False,
        absence=f"the model takes {name!r}, which the data lacks; {suggest(name, columns)}",
    )


def _in_order(source: Source, columns: list[InferredColumn]) -> list[InferredColumn]:
    """For a model without names: the columns as they come, less those that it cannot take."""
    if source.width is None and [c.type for c in columns] in (["category"], ["id"]):
        columns[0].type, columns[0].values = "text", ()  # short texts, or few of them
    if source.text is not None:
        strings = [c for c in columns if c.type == "text"] or [
            c
            for c in columns
            if c.type in ("category", "id") and (len(columns) == 1 or plain(c.name) == "text")
        ]
        if len(strings) != 1:
            raise UsageError(
                "the model reads one text; keep just one column of text in the data, named `text`"
            )
        strings[0].type, strings[0].values = "text", ()
        if "encoder" not in source.text:
            return strings
    usable = [c for c in columns if c.type not in ("id", "time", "other")]
    numeric = [c for c in usable if c.type != "category" and (c.type != "text" or source.text)]
    texts = [c for c in usable if c.type == "text"] or [
        c for c in columns if plain(c.name) == "text" and c.type in ("category", "id")
    ]
    for choice in (texts if source.width is None else [], usable, numeric, columns):
        if choice and source.width in (None, sum(column.size for column in choice)):
            return choice
    raise UsageError(
        f"the model takes {source.width} values and does not name them, but the data has "
        f"{sum(c.size for c in usable)} ({', '.join(c.name for c in usable[:30])}); "
        "give its columns in the order of training, and name the label column, if any"
    )
