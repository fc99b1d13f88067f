"""Decisions as the columns of an Arrow table."""

from operator import attrgetter
from typing import Any

import numpy as np

from shared_core.api.decision import Decisions
from shared_core.bundle.manifest import ModelSection

PREFIX = "decision_"

_TEXTS = ("id", "action", "source", "rung", "version", "error")
_LISTS = ("labels", "rules", "flags")


def to_arrow(decisions: Decisions, model: ModelSection) -> dict[str, Any]:
    """Return an array for each column. Their names and types depend only on the model."""
    import pyarrow

    rows, text = list(decisions), pyarrow.string()
    types = dict.fromkeys(_TEXTS, text) | dict.fromkeys(_LISTS, pyarrow.list_(text))
    types |= {"gated": pyarrow.bool_(), "confidence": pyarrow.float32()}
    if model.kind != "labels":
        del types["labels"]
    columns = {
        name: pyarrow.array(list(map(attrgetter(name), rows)), kind) for name, kind in types.items()
    }
    scores = decisions.probabilities.reshape(len(rows), len(model.classes))
    for name, column in zip(model.classes, scores.T, strict=True):
        columns[f"score_{name}"] = pyarrow.array(column, pyarrow.float32(), mask=np.isnan(column))
    return {PREFIX + name: column for name, column in columns.items()}
