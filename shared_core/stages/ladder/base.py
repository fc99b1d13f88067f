"""All that the cache and the ladder know of a model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from shared_core.api.settings import Settings
from shared_core.native.arrays import Rows, Scores
from shared_core.stages.batch import Batch
from shared_core.stages.parse.fields import Field

Scorer = Callable[[Batch, Rows], Scores]
"""One way of running a model. It gives FP32 and C-contiguous, as kernels take it on trust, and no
row's scores may depend on the other rows."""


class RungDownError(Exception):
    """A rung cannot run here. The text is the reason."""


class Model(Protocol):
    digest: str
    """Of everything that shapes the scores."""
    is_pinned: bool
    """Whether an equal digest is sure to mean equal scores, so that a reload can keep the cache."""
    width: int
    """The number of scores for each record."""
    slots: NDArray[np.int64]
    """The columns of `Batch.values` that settle the scores."""

    def rungs(self, settings: Settings) -> Mapping[str, Callable[[], Scorer]]:
        """How to load each rung, warmed up. A loader may raise `RungDownError`."""

    def may_hang(self, rung: str) -> bool:
        """Whether a call of this rung might not return. A server runs those off its event loop."""


def slots_of(fields: Sequence[Field]) -> NDArray[np.int64]:
    return np.concatenate([np.arange(field.width, dtype=np.int64) + field.slot for field in fields])
