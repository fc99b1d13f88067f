"""Matches the sample's columns to the model's inputs, and builds the manifest's features."""

import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from laya_plugins.build.pack.columns import InferredColumn, infer, is_named_as_id
from laya_plugins.build.pack.sample import DataSample
from laya_plugins.build.pack.source import SourceModel
from laya_plugins.build.pack.text_columns import TextColumns
from laya_plugins.errors import UsageError
from laya_plugins.io.options import normalize_column_name
from shared_core.api.errors import suggest

log = logging.getLogger("laya_plugins")

_LABEL_NAMES = ("label", "labels", "target", "class", "y")


def match(
    source: SourceModel, sample: DataSample, label: str | None
) -> tuple[list[InferredColumn], list[InferredColumn]]:
    """Return the model's input columns in its order, and the remaining columns for rules."""
    frame = sample.frame
    if label is not None and label not in frame:
        raise UsageError(f"the data has no label column {label!r}; {suggest(label, frame.columns)}")
    columns = {name: infer(name, frame[name]) for name in frame if name != label}
    inputs = [_find_column(name, columns) for name in source.names or ()]
    if label is None:  # drop columns named like a label, unless the model reads them
        columns = {
            n: c
            for n, c in columns.items()
            if normalize_column_name(n) not in _LABEL_NAMES or c in inputs
        }
    texts = [] if source.text is None else _find_text(source, columns)
    if texts and "encoder" not in (source.text or {}):
        inputs = texts
    else:  # a transformer's other columns take no place among the inputs, and so come last
        others = [c for c in columns.values() if c in texts[:1] or not (texts and c.type == "text")]
        inputs = (inputs or _positional_inputs(source, others)) + texts[1:]
    if sample.raw_cells is not None and any(re.fullmatch(r"-?\d+\.\d+", name) for name in frame):
        log.warning("some of the data's column names are numbers; does the file lack a header?")
    for column in inputs:
        column.in_model = True
        if sample.preserves_none and not column.absent_error and frame[column.name].dtype == object:
            column.missing_value = (
                None if any(cell is None for cell in frame[column.name]) else np.nan
            )
    return inputs, [column for column in columns.values() if not column.in_model]


def finalise_unconverted(sample: DataSample, inputs: Sequence[InferredColumn]) -> None:
    """Finalise the column types for a model that is not converted.

    Such a model does not show how it reads each column, so the types come from the sample.
    """
    for column in inputs:
        if column.absent_error:
            raise UsageError(column.absent_error)
        if column.type == "id":  # it looked like an id, but the model reads it
            column.type = "number" if sample.dtype(column).kind in "fiu" else "text"
        elif column.type in ("time", "other"):
            raise UsageError(
                f"the model reads {column.name!r}; give it as finite numbers or strings"
            )
        if column.type == "text":
            sample.keep_literal_strings(column.name)


def numeric_categories_to_numbers(inputs: Sequence[InferredColumn]) -> None:
    """Turn categories with numeric values into numbers, so that no codes are invented."""
    for column in inputs:
        if column.type == "category" and not any(isinstance(v, str) for v in column.values):
            column.type, column.values = "number", ()


def features(
    source: SourceModel, inputs: list[InferredColumn], rule_columns: list[InferredColumn]
) -> list[dict[str, Any]]:
    """Return the manifest's feature tables. Call this after the model has been written."""
    if source.names:  # columns that the model names but then drops go last
        rule_columns = [column for column in inputs if not column.in_model] + rule_columns
        inputs = [column for column in inputs if column.in_model]
    for column in (*inputs, *rule_columns):
        if column.in_model and column.type == "text":
            if (texts := source.text_columns) and column.name == texts.names[0]:
                column.keys |= {**(source.text or {}), **texts.keys}
            column.keys |= {"default": ""} if column.optional else {}
            column.optional = False
        # An id that repeats, such as a customer's, is not inferred as one. As a number it would
        # lose its last digits.
        is_id = is_named_as_id(column.name) and column.type in ("number", "category")
        if is_id and not column.in_model:
            column.type, column.values = "id", ()
    return [
        c.feature() for c in (*inputs, *rule_columns) if c.type != "other" and not c.absent_error
    ]


def _find_column(name: str, columns: dict[str, InferredColumn]) -> InferredColumn:
    """Find the column for an input name, or return a placeholder that is marked as absent.

    The match ignores case and punctuation, because libraries replace spaces and symbols with `_`,
    and files vary in case.
    """

    def normalise(text: str) -> str:
        return re.sub(r"\W", "_", normalize_column_name(text))

    found = columns.get(name) or next(
        (c for n, c in columns.items() if normalise(n) == normalise(name)), None
    )
    return found or InferredColumn(
        name,
        "number",
        optional=False,
        absent_error=f"the model takes {name!r}, which the data lacks; {suggest(name, columns)}",
    )


def _positional_inputs(source: SourceModel, columns: list[InferredColumn]) -> list[InferredColumn]:
    """Choose inputs for a model without input names: the usable columns, in the data's order."""
    if source.width is None and [c.type for c in columns] in (["category"], ["id"]):
        columns[0].type, columns[0].values = "text", ()  # short or few texts look like these types
    usable = [c for c in columns if c.type not in ("id", "time", "other")]
    numeric = [c for c in usable if c.type != "category" and (c.type != "text" or source.text)]
    texts = [c for c in usable if c.type == "text"] or [
        c
        for c in columns
        if normalize_column_name(c.name) == "text" and c.type in ("category", "id")
    ]
    for choice in (texts if source.width is None else [], usable, numeric, columns):
        if choice and source.width in (None, sum(column.size for column in choice)):
            return choice
    raise UsageError(
        f"the model takes {source.width} values and does not name them, but the data has "
        f"{sum(c.size for c in usable)} ({', '.join(c.name for c in usable[:30])}); "
        "give its columns in the order of training, and name the label column, if any"
    )


def _find_text(source: SourceModel, columns: dict[str, InferredColumn]) -> list[InferredColumn]:
    """Return the columns that a transformer reads, and make them texts."""
    if not source.text_columns:
        strings = [c.name for c in columns.values() if c.type == "text"] or [
            c.name
            for c in columns.values()
            if c.type in ("category", "id")
            and (len(columns) == 1 or normalize_column_name(c.name) == "text")
        ]
        if len(strings) != 1:
            raise UsageError(
                "the model reads one text; name its column with --text. To join two, write "
                "--text subject+body, and for a pair, --text premise --text hypothesis"
            )
        source.text_columns = TextColumns(tuple(strings))
    for name in source.text_columns.names:
        if name not in columns:
            raise UsageError(f"--text: {name!r} is the label; name the column of text")
        columns[name].type, columns[name].values = "text", ()
    if source.text_columns.pair and "encoder" in (source.text or {}):
        raise UsageError("an encoder reads one text, not a pair; to join columns, write a+b")
    return [columns[name] for name in source.text_columns.names]
