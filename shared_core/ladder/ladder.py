"""The ladder stage. Rows that one rung fails go to the next, and the others keep their answer."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from shared_core.arrays import Rows
from shared_core.batch import PENDING, Batch
from shared_core.errors import BundleError
from shared_core.ladder.kernels import accept
from shared_core.models.seam import Model, RungDownError, Scorer
from shared_core.settings import RUNGS, Settings

log = logging.getLogger("laya_plugins")

BATCH_ROWS = 256
SECONDS_BETWEEN_WARNINGS = 10


@dataclass(slots=True)
class Rung:
    index: int
    score: Scorer
    probe: Rows
    """An example that this rung answered at load."""
    warned_at: float = -float("inf")


class Ladder:
    """A model's rungs. The last, `rules`, is the arbiter's: it answers the rows left pending."""

    def __init__(
        self,
        model: Model,
        examples: Batch,
        settings: Settings,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._examples = examples
        self._batch_rows = settings.batch_rows or BATCH_ROWS
        self._clock = clock
        self._rungs: list[Rung] = []
        self.status: dict[str, str] = {}
        """For each rung that was wanted: "up", or "down: " and the reason."""

        wanted = settings.rungs or RUNGS
        loaders = {name: load for name, load in model.rungs(settings).items() if name in wanted}
        for name, load in loaders.items():
            try:
                self._rungs.append(self._mount(name, load()))
                self.status[name] = "up"
            except RungDownError as reason:
                self.status[name] = f"down: {reason}"
                level = logging.WARNING if set(wanted) != set(RUNGS) else logging.INFO
                log.log(level, "rung %s is down: %s", name, reason)
        self.ends_in_rules = "rules" in wanted
        # Serving without the model is never a default, and a model that the CPU fails is broken.
        if not self._rungs and ("cpu" in wanted or not self.ends_in_rules):
            reasons = "; ".join(f"{name} is {state}" for name, state in self.status.items())
            raise BundleError(f"no rung can run the model: {reasons}")
        if self.ends_in_rules:
            self.status["rules"] = "up"

    def score(self, batch: Batch, rows: Rows) -> None:
        """Score `rows` on the highest rung that answers each."""
        step = self._batch_rows
        for rung in self._rungs:
            if 0 < len(rows) <= step:
                answered = self._ask(rung, batch, rows)
            else:
                starts = range(0, len(rows), step)
                answered = sum(self._ask(rung, batch, rows[at : at + step]) for at in starts)
            if answered == len(rows):
                return
            rows = rows[batch.outcome["state"][rows] == PENDING]

    def _ask(self, rung: Rung, batch: Batch, rows: Rows) -> int:
        """Returns how many rows were answered."""
        try:
            scores = rung.score(batch, rows)
        except Exception as error:
            if len(rows) > 1 and self._answers(rung.score, rung.probe):  # a record is at fault
                half = len(rows) // 2
                return self._ask(rung, batch, rows[:half]) + self._ask(rung, batch, rows[half:])
            self._warn(rung, repr(error))
            return 0
        answered = accept(scores, rows, rung.index, batch.scores, batch.outcome)
        if answered < len(rows):
            self._warn(rung, "it gave NaN or infinity")
        return answered

    def _answers(self, score: Scorer, examples: Rows) -> bool:
        try:
            score(self._examples, examples)
        except Exception:
            return False
        return True

    def _mount(self, name: str, score: Scorer) -> Rung:
        singles = np.arange(len(self._examples), dtype=np.int64)[:, None]
        probe = next((row for row in singles if self._answers(score, row)), singles[0])
        return Rung(RUNGS.index(name), score, probe)

    def _warn(self, rung: Rung, reason: str) -> None:
        if (now := self._clock()) - rung.warned_at >= SECONDS_BETWEEN_WARNINGS:
            rung.warned_at = now
            log.warning(
                "rung %s failed, and records went to the next: %s", RUNGS[rung.index], reason
            )
