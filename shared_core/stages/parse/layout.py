"""From a manifest's features to fields, each with its slots and the files that it needs."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from shared_core.api.errors import BundleError
from shared_core.api.settings import Settings
from shared_core.bundle import features
from shared_core.bundle.folder import Folder
from shared_core.stages.parse import vocabulary
from shared_core.stages.parse.fields import BoolField, Field, NumberField, TimeField, VectorField
from shared_core.stages.parse.strings import (
    CategoryField,
    OpenCategoryField,
    StringField,
    TextField,
)

MAX_ENUM_VALUES = 2000
MAPPED_FROM_BYTES = 16 * 1024 * 1024

_PLAIN: dict[type, type[Field]] = {
    features.Number: NumberField,
    features.Bool: BoolField,
    features.Vector: VectorField,
    features.Time: TimeField,
    features.Id: StringField,
}


def lay_out(
    listed: Sequence[features.Feature],
    folder: Folder,
    settings: Settings,
    for_python_model: bool = False,
) -> list[Field]:
    fields: list[Field] = []
    for index, feature in enumerate(listed):
        place = index, fields[-1].slots.stop if fields else 0
        if isinstance(feature, features.Category):
            fields.append(_category(feature, folder, for_python_model, *place))
        elif isinstance(feature, features.Text):
            fields.append(TextField(feature, settings.max_text_chars, *place))
        else:
            fields.append(_PLAIN[type(feature)](feature, *place))
    return fields


def _category(
    feature: features.Category, folder: Folder, for_python_model: bool, *place: Any
) -> Field:
    digest = hashlib.sha256()
    values: Sequence[str | int] = feature.values
    if isinstance(feature.values, str):
        text = folder.text(feature.values)
        digest.update(text.encode())
        values = text.rstrip("\n").split("\n")
        if "" in values or len(set(values)) < len(values):
            raise BundleError(
                f"{feature.values}: a line is blank or repeated; list each value once"
            )
    kind = CategoryField if 0 < len(values) <= MAX_ENUM_VALUES else OpenCategoryField
    unlisted = vocabulary.shared_code
    if feature.encoding == "catboost":
        unlisted = vocabulary.catboost_code
    elif for_python_model and feature.model and values:  # it is given the caller's own values
        unlisted = vocabulary.distinct_code
    field = kind(feature, values, unlisted, *place)
    if feature.table:
        field.table = _table(folder, feature.table, len(values))
        with folder.path(feature.table).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    if feature.table or isinstance(feature.values, str):
        field.digest = digest.hexdigest()
    return field


def _table(folder: Folder, name: str, values: int) -> Any:
    path = folder.path(name)
    try:
        table = np.load(path, "r" if path.stat().st_size >= MAPPED_FROM_BYTES else None)
        fits = table.dtype.kind in "fiu" and table.ndim in (1, 2) and table.size > 0
    except (ValueError, OSError, EOFError, AttributeError):
        fits = False
    if not fits or len(table) not in (values, values + 1):
        raise BundleError(
            f"{name}: expected a .npy file of numbers with a row for each of the {values} values, "
            "and perhaps one more for the unlisted"
        )
    return table.reshape(len(table), -1)
