"""A rung of the ladder, and the health state that the circuit breaker keeps for it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shared_core.api.rungs import CUDA, RUNG_CODES
from shared_core.native.arrays import Rows
from shared_core.stages.batch import Batch
from shared_core.stages.ladder.base import Scorer
from shared_core.system import gpus
from shared_core.system.timeouts import HangError

BATCH_ROWS = 256
RESTART_REMEDY = (
    "only a new process can use the GPU again, so restart this replica, or set restart_on_gpu_error"
)

_MEMORY_ERRORS = ("out of memory", "out_of_memory", "failed to allocate", "bad_alloc")


class ProbeSample(NamedTuple):
    """Rows that can be scored again at any time, to test a rung."""

    batch: Batch
    rows: Rows


class Fault(NamedTuple):
    """Why a rung failed or was demoted."""

    kind: str
    """One of "error", "memory", "hang", "nan", "slow" and "fatal". "fatal" needs a restart."""
    detail: str

    @classmethod
    def of(cls, error: Exception) -> "Fault":
        """Classify an exception that a rung raised."""
        if isinstance(error, HangError):
            return cls("hang", str(error))
        text = f"{type(error).__name__}: {error}"[:500]
        if gpus.is_fatal(str(error)):
            return cls("fatal", f"{text}; {RESTART_REMEDY}")
        is_memory = isinstance(error, MemoryError) or any(
            words in text.lower() for words in _MEMORY_ERRORS
        )
        return cls("memory" if is_memory else "error", text)


NOT_FINITE = Fault("nan", "it gave NaN or infinity")


@dataclass(slots=True, eq=False)
class Rung:
    """One backend for scoring records, with its latency and fault state."""

    name: str
    score: Scorer
    probe: ProbeSample
    """An example that the rung answered at load time."""
    code: int = 0
    """The rung's code in `RUNG_CODES`."""
    min_rows: int = 0
    """A smaller batch goes to a lower rung, which is faster on it."""
    max_rows: int = BATCH_ROWS
    """The most rows in one call."""
    warned_at: float = -np.inf

    # Latency in the current one-second window.
    window_ends: float = -np.inf
    calls: int = 0
    slow_calls: int = 0
    slow_windows: int = 0
    """The number of consecutive slow windows before the current one."""
    slow_sample: ProbeSample | None = None
    slow_seconds: float = 0.0
    """How long the rung took on `slow_sample`."""

    # Demotion and recovery.
    fault: Fault | None = None
    next_probe_at: float = 0.0
    probe_delay: float = 0.0
    passed_probes: int = 0
    restored_at: float = -np.inf

    def __post_init__(self) -> None:
        self.code = RUNG_CODES[self.name]

    @property
    def takes_small_batches(self) -> bool:
        """Whether the batches that are too small for the GPU may be routed here."""
        return self.name not in (CUDA, "reference")

    @property
    def needs_restart(self) -> bool:
        """Whether a fatal CUDA error has ended this process's use of the rung."""
        return self.fault is not None and self.fault.kind == "fatal"

    def check_sample(self, sample: ProbeSample) -> Fault | None:
        """Score a sample. Return the fault, or None if all scores are finite."""
        try:
            return None if np.isfinite(self.score(*sample)).all() else NOT_FINITE
        except Exception as error:
            return Fault.of(error)
