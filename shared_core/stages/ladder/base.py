"""The interface through which the cache and the ladder use a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from shared_core.api.settings import Settings
from shared_core.native.arrays import Rows, Scores
from shared_core.native.calls import Call, Scratch, View
from shared_core.stages.batch import Batch
from shared_core.stages.parse.fields import Field

Scorer = Callable[[Batch, Rows], Scores]
"""A function that scores some rows of a batch on one backend.

The result must be FP32 and C-contiguous, because kernels do not check their arguments. A row's
scores must not depend on the other rows.
"""


class NativeScorer(ABC):
    """A `Scorer` that is only kernels, so that it can share a native call with other stages."""

    threads: int
    """How many threads a large batch may use."""
    max_rows: int
    """The most rows that one run of `calls` may have."""
    seconds_per_row: float
    """In a large batch, on one thread."""

    @abstractmethod
    def __call__(self, batch: Batch, rows: Rows) -> Scores:
        """Score some rows of a batch."""

    @abstractmethod
    def calls(self, scratch: Scratch, values: View, rows: View, scores: View) -> list[Call]:
        """Describe the calls that score `values[rows]`, and write `scores`."""


Cause = Literal["install", "model", "check", "slower", "fatal"]
"""Why a rung did not load: its libraries or the driver, a model that it cannot run, wrong scores,
being slower than the CPU, or a CUDA error that needs a new process."""


class RungDownError(Exception):
    """A rung cannot run on this machine or with these settings. The message gives the reason."""

    def __init__(self, message: str, cause: Cause = "model") -> None:
        super().__init__(message)
        self.cause = cause


class Model(Protocol):
    """A model that can be loaded on one or more rungs."""

    digest: str
    """A hash of everything that affects the scores."""
    is_pinned: bool
    """Whether equal digests guarantee equal scores, so that a reload can keep the cache."""
    width: int
    """The number of scores for each record."""
    slots: NDArray[np.int64]
    """The columns of `Batch.values` that determine the scores."""
    gpu_batch_rows: int | None
    """The most rows for a call of the `cuda` rung, which is timed at load on up to that many. None
    if made-up rows say too little about the work in real ones, as for a text."""

    def rungs(self, settings: Settings) -> Mapping[str, Callable[[], Scorer]]:
        """Return, by rung name, a function that loads the rung and warms it up.

        A loader may raise `RungDownError`.
        """

    def trim(self, top_rung: str) -> None:
        """Free what the rungs below the top one on the CPU can load again when they are used."""

    def may_hang(self, rung: str) -> bool:
        """Return whether this rung might hang. If so, servers call it off the event loop."""


def slots_of(fields: Sequence[Field]) -> NDArray[np.int64]:
    """Return the columns of `Batch.values` that the fields occupy."""
    return np.concatenate([np.arange(field.width, dtype=np.int64) + field.slot for field in fields])
