"""One rung, and what is known of its health."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shared_core.api.rungs import RUNG_CODES
from shared_core.native.arrays import Rows
from shared_core.stages.batch import Batch
from shared_core.stages.ladder.base import Scorer
from shared_core.system.timeouts import HangError


class ProbeSample(NamedTuple):
    """Rows that can be scored again, at any time."""

    batch: Batch
    rows: Rows


class Fault(NamedTuple):
    kind: str
    """One of "error", "memory", "hang", "nan" and "slow"."""
    detail: str

    @classmethod
    def of(cls, error: Exception) -> "Fault":
        if isinstance(error, HangError):
            return cls("hang", str(error))
        text = f"{type(error).__name__}: {error}"[:500]
        is_memory = isinstance(error, MemoryError) or any(
            words in text.lower() for words in ("out of memory", "failed to allocate", "bad_alloc")
        )
        return cls("memory" if is_memory else "error", text)


NOT_FINITE = Fault("nan", "it gave NaN or infinity")


@dataclass(slots=True, eq=False)
class Rung:
    name: str
    score: Scorer
    probe: ProbeSample
    """An example that it answered at load."""
    code: int = 0
    """Its code in `RUNG_CODES`."""
    warned_at: float = -np.inf

    # Its latency, in the present window of a second.
    window_ends: float = -np.inf
    calls: int = 0
    slow_calls: int = 0
    slow_windows: int = 0
    """In a row, before this one."""
    slow_sample: ProbeSample | None = None
    slow_seconds: float = 0.0
    """What that sample took."""

    # While it is demoted.
    fault: Fault | None = None
    probe_at: float = 0.0
    delay: float = 0.0
    passes: int = 0
    returned_at: float = -np.inf

    def __post_init__(self) -> None:
        self.code = RUNG_CODES[self.name]

    def fails(self, sample: ProbeSample) -> Fault | None:
        try:
            return None if np.isfinite(self.score(*sample)).all() else NOT_FINITE
        except Exception as error:
            return Fault.of(error)
