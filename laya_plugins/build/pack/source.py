"""What packing needs to know of a trained model, whichever library it is from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from laya_plugins.build.pack.columns import InferredColumn
from laya_plugins.build.pack.sample import DataSample
from shared_core.toolkit.bundles import Kind

Frame = Any
"""A pandas DataFrame."""


class Predictions(NamedTuple):
    """What the original gives for some records."""

    scores: NDArray[Any] | None
    """`[rows, outputs]`, unless it has no more than a `predict`."""
    picks: NDArray[Any] | None = None
    """Its `predict`, if it has one: each row's class by its position, or its labels as 0 or 1."""

    def rows(self, chosen: Any) -> "Predictions":
        return Predictions(*(None if part is None else part[chosen] for part in self))


@dataclass
class Source:
    answer: Callable[[DataSample, Sequence[InferredColumn]], Predictions]
    """Calls the untouched original, as its user does."""
    write: Callable[[Path, DataSample, Sequence[InferredColumn]], Mapping[str, Any]]
    """Writes its files into a bundle, settles the columns' types, and returns keys of `[model]`."""
    kind: Kind | None = None
    classes: Sequence[str] | None = None
    names: Sequence[str] | None = None
    """Its inputs in order, if it knows their names."""
    width: int | None = None
    text: Mapping[str, Any] | None = None
    """If it takes one text through a transformer: keys for that feature."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Those that its bundle needs to load."""
    is_converted: bool = False
    """Whether we write its graph. Its classes' scores are then probabilities, and never logits."""
    has_probabilities: bool = True
    """If not, its scores are made from its margins, and its `predict` alone is the truth."""
    split_margin: float | None = None
    """Once it is written, if trees were converted: how near to their splits it is exact."""
