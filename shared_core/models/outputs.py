"""Converting a model's output to the pipeline's scores, and checking the model when it loads."""

import logging
from typing import Any

import numpy as np

from shared_core.api.errors import BundleError
from shared_core.bundle.folder import MANIFEST
from shared_core.bundle.manifest import ModelSection
from shared_core.models import scorers
from shared_core.models.kernels import to_probabilities
from shared_core.native.arrays import Rows, Scores
from shared_core.native.calls import Call, Scratch, View
from shared_core.stages.batch import Batch
from shared_core.stages.ladder.base import RungDownError, Scorer

log = logging.getLogger("laya_plugins")

FLOAT32 = np.dtype(np.float32)


class ModelOutputs:
    """Converts and checks the outputs of one model. `name` identifies the model in messages."""

    def __init__(self, section: ModelSection, name: str) -> None:
        self._name = name
        self._kind = section.kind
        self.width = len(section.classes)
        self._are_logits = section.scores == "logits"

    def scores(self, raw: Any, rows: int) -> Scores:
        """Convert a raw output to `[rows, classes]` FP32 scores, and logits to probabilities."""
        width = self.width
        if raw.shape != (rows, width) or raw.dtype is not FLOAT32 or not raw.flags.c_contiguous:
            with np.errstate(over="ignore"):
                raw = np.ascontiguousarray(raw, np.float32).reshape(rows, -1)
            self._check_width(raw.shape[1])
        if raw.shape[1] == width and not self._are_logits:
            return raw  # type: ignore[no-any-return]
        out = np.empty((rows, width), np.float32)
        to_probabilities(raw, self._are_logits, self._kind == "labels", out)
        return out

    def calls(self, scratch: Scratch, raw_width: int, scores: View) -> tuple[View, list[Call]]:
        """Describe `scores`. Returns the place for the raw output, and the calls that follow it."""
        self._check_width(raw_width)
        if raw_width == self.width and not self._are_logits:
            return scores, []
        raw = scratch.array(np.float32, scores.shape[0], raw_width)
        return raw, [Call(to_probabilities, raw, self._are_logits, self._kind == "labels", scores)]

    def checked(
        self,
        score: Scorer,
        examples: Batch,
        coupled: bool = False,
        copies: int = 1,
        quietly: bool = False,
    ) -> Scorer:
        """Warm up and check `score` on `examples`, and return the scorer to use.

        That is `score` itself, unless rows cannot share a call: then it runs row by row.

        Args:
            score: The scorer to check.
            examples: The records to run it on.
            coupled: Whether it is already known that rows cannot share a call.
            copies: How many copies of a row one call needs, if the batch size is fixed.
            quietly: Log the switch to row by row at debug level, not as a warning.

        Raises:
            RungDownError: The model fails on every example.
            BundleError: Its scores do not fit the manifest.
        """
        score_each = scorers.row_by_row(score, copies)
        rows, separate_scores = self._score_examples(score_each, examples)
        if not coupled and scorers.rows_are_independent(score, examples, rows, separate_scores):
            return score
        log.log(
            logging.DEBUG if quietly else logging.WARNING,
            "%s runs row by row, which is slow: it takes a fixed number of rows, "
            "or its rows influence each other",
            self._name,
        )
        return score_each

    def _score_examples(self, score: Scorer, examples: Batch) -> tuple[Rows, Scores]:
        """Return the rows of the examples that the model can score, and their scores."""
        answers, reason = {}, "it gives NaN or infinity"
        for row in range(len(examples)):
            try:
                scores = score(examples, np.array([row], np.int64))[0]
            except BundleError:
                raise
            except Exception as error:
                reason = str(error)
            else:
                if np.isfinite(scores).all():
                    answers[row] = scores
        if not answers:
            raise RungDownError(
                f"the model fails on every record made up from the schema ({reason}); "
                "if it takes only some values, give its features a min and a max"
            )
        scores = np.array(list(answers.values()))
        if self._kind != "scores" and (scores.min() < -1e-3 or scores.max() > 1 + 1e-3):
            remedy = f'for logits set model.scores = "logits" in {MANIFEST}'
            raise self._error(f"gives scores outside 0 to 1; {remedy}")
        return np.array(list(answers), np.int64), scores

    def _check_width(self, raw_width: int) -> None:
        if raw_width != self.width and (raw_width, self.width, self._kind) != (1, 2, "classes"):
            raise self._error(f"gives {raw_width} scores a record; list as many model.classes")

    def _error(self, message: str) -> BundleError:
        return BundleError(f"{self._name}: {message}")
