"""What the executor knows about a stage."""

from collections.abc import Callable
from typing import NamedTuple

from shared_core.native.calls import Call, Scratch
from shared_core.stages.batch import Batch, Timer
from shared_core.stages.columns import BatchViews


class Stage(NamedTuple):
    """Reads what earlier stages wrote into a batch, and writes its own columns."""

    timer: Timer
    run: Callable[[Batch], object]
    calls: Callable[[Scratch, BatchViews], list[Call]] | None = None
    """Describes `run` as kernel calls."""
