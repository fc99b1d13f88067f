"""Reading a label cell as a class, a set of labels, or numbers."""

import json
import re
from collections.abc import Sequence
from typing import Any

from laya_plugins.errors import UsageError
from shared_core.api.errors import show, suggest
from shared_core.toolkit.bundles import ModelSection
from shared_core.toolkit.records import fold


def label_size(classes: Sequence[str]) -> int:
    """Return how many of the model's scores have a true value. A predicted variance has none."""
    return 1 if list(classes) == ["mean", "variance"] else len(classes)


def label_type(model: ModelSection) -> str:
    """Return the feature type with which to read the column of labels."""
    return "number" if model.kind == "scores" and label_size(model.classes) == 1 else "text"


def class_index(cell: Any, place: str, model: ModelSection) -> int:
    """Return the index of the class that a label names, ignoring case if none matches exactly."""
    names = [*model.classes, *model.trained_as]
    text = str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
    if text in names:
        return names.index(text) % len(model.classes)
    folded = list(map(label_key, names))
    if label_key(text) not in folded:
        raise UsageError(f"{place}: the label {show(cell)} is not a class; {suggest(text, names)}")
    return folded.index(label_key(text)) % len(model.classes)


def label_key(label: Any) -> str:
    """Return the same text for "TRUE", True, "1" and 1.0."""
    text = fold(str(label)).removesuffix(".0")
    return {"false": "0", "true": "1"}.get(text, text)


def items(cell: Any) -> list[Any]:
    """Return a cell as a list. In a CSV file, it is a JSON list or is separated by `|` or `;`."""
    if not isinstance(cell, str):
        return cell if isinstance(cell, list) else [cell]
    try:
        return list(json.loads(cell)) if cell.startswith("[") else re.split(r"[|;]", cell)
    except ValueError:
        return [cell]
