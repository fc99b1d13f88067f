"""What packing needs to know of a trained model, whichever library it is from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from laya_plugins.packing.columns import Column
from shared_core.bundle.manifest import Kind

Frame = Any
"""A pandas DataFrame."""


@dataclass
class Source:
    predict: Callable[[Frame, Sequence[Column]], NDArray[Any]]
    """The original's own scores for some records, given the columns that it takes."""
    write: Callable[[Path, Frame, Sequence[Column]], Mapping[str, Any]]
    """Writes its files into a bundle's folder. Returns keys for `[model]`."""
    kind: Kind | None = None
    classes: Sequence[str] | None = None
    names: Sequence[str] | None = None
    """Its inputs in order, if it knows their names."""
    width: int | None = None
    categories: Mapping[int, Sequence[Any]] = field(default_factory=dict)
    """The values that it knows, in the order of its codes, for inputs by position."""
    unplaced: Sequence[Sequence[Any]] = ()
    """More of those, in order, where it does not say which inputs they belong to."""
    coded: Sequence[int] | None = None
    """For a model that takes only numbers: the inputs that it splits as categories."""
    text: Mapping[str, Any] | None = None
    """If it takes one text and nothing else: keys for that feature."""
    settings: Mapping[str, Any] = field(default_factory=dict)


def as_matrix(frame: Frame, columns: Sequence[Column]) -> NDArray[np.float64]:
    """The columns as numbers, with each category as its position, as a bundle encodes them."""
    return np.hstack([column.numbers(frame) for column in columns])


def as_given(frame: Frame, columns: Sequence[Column], names: Sequence[str] | None) -> Any:
    """The columns as an estimator was fitted on them: a DataFrame if named, else an array."""
    import pandas as pd

    if names is None and not any(column.values or column.type == "text" for column in columns):
        single = all(column.single for column in columns)
        return as_matrix(frame, columns).astype(np.float32 if single else np.float64)
    if names is None and [column.type for column in columns] == ["text"]:
        return frame[columns[0].name].fillna("").tolist()
    table = pd.DataFrame({column.name: column.originals(frame) for column in columns})
    return table.to_numpy() if names is None else table.set_axis(list(names), axis=1)
