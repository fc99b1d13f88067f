"""The interface that packing uses for a trained model, whichever library it comes from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from laya_plugins.build.pack.columns import InferredColumn
from laya_plugins.build.pack.graph import Tensor
from laya_plugins.build.pack.sample import DataSample
from laya_plugins.build.pack.text_columns import TextColumns
from shared_core.toolkit.bundles import Kind

Frame = Any
"""A pandas DataFrame."""


class Predictions(NamedTuple):
    """The original model's output for some records."""

    scores: NDArray[Any] | None
    """`[rows, outputs]`, or `None` if the model offers only `predict`."""
    predicted: NDArray[Any] | None = None
    """The result of `predict`, if any: each row's class index, or 0 or 1 for each label."""

    def rows(self, chosen: Any) -> "Predictions":
        return Predictions(*(None if part is None else part[chosen] for part in self))


@dataclass
class SourceModel:
    """An adapter around the user's trained model, which this package calls "the original"."""

    predict: Callable[[DataSample, Sequence[InferredColumn]], Predictions]
    """Runs the unmodified original in the way that its user does."""
    write: Callable[[Path, DataSample, Sequence[InferredColumn]], Mapping[str, Any]]
    """Writes the model's files to a bundle, finalises column types, and returns `[model]` keys."""
    kind: Kind | None = None
    classes: Sequence[str] | None = None
    names: Sequence[str] | None = None
    """The model's input names in order, if it has them."""
    width: int | None = None
    """The number of input values, if it is known."""
    text: Mapping[str, Any] | None = None
    """If the model reads one text through a transformer: manifest keys for that feature."""
    text_columns: TextColumns | None = None
    """The columns that make up that text. `schema.match` sets this if the user did not."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The settings that the bundle needs in order to load."""
    is_converted: bool = False
    """Whether our converters write the graph. If so, class scores are never logits."""
    has_probabilities: bool = True
    """If false, scores are derived from margins, and only `predict` is authoritative."""
    split_margin: float | None = None
    """Set by `write` if it converted trees: how close to a split the graph is still exact."""
    margin: Tensor | None = None
    """Set by `write` if our converters wrote the graph: the tensor that reasons add up to."""
