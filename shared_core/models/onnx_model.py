"""A classifier over a table's columns, on ONNX Runtime."""

import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from shared_core.arrays import Rows, Scores
from shared_core.batch import Batch
from shared_core.bundle.digest import digest_of
from shared_core.bundle.folder import MANIFEST, Folder
from shared_core.bundle.manifest import ModelSection
from shared_core.cpus import threads_for
from shared_core.errors import BundleError
from shared_core.models import batching, onnx_session
from shared_core.models.kernels import to_probabilities
from shared_core.models.onnx_graph import Graph
from shared_core.models.onnx_inputs import feeds
from shared_core.models.seam import RungDownError, Scorer
from shared_core.parse.fields import Field
from shared_core.settings import Settings

log = logging.getLogger("laya_plugins")

FLOAT32 = np.dtype(np.float32)
PROVIDERS = {"cuda": onnx_session.CUDA, "cpu": onnx_session.CPU}


class OnnxModel:
    """A `Model` whose rungs are ONNX Runtime's providers."""

    def __init__(
        self,
        folder: Folder,
        section: ModelSection,
        fields: Sequence[Field],
        examples: Batch,
        settings: Settings,
    ) -> None:
        inputs = [field for field in fields if field.in_model]
        if not inputs:
            raise BundleError(f"{MANIFEST}: no feature reaches the model; list those that it takes")
        self._graph = Graph(folder.path(section.path), section)
        self._feeds = feeds(self._graph, inputs, section.input)
        self._are_logits = section.scores == "logits"
        self._examples = examples
        self._threads = threads_for(settings)
        self._device = settings.device
        self.width = len(section.classes)
        self.slots = np.concatenate([np.arange(f.width, dtype=np.int64) + f.slot for f in inputs])
        self.digest = digest_of(
            hashlib.sha256(self._graph.serialized).hexdigest(),
            section.classes,
            section.scores,
            [field.feature for field in inputs],
        )

    def rungs(self) -> Mapping[str, Callable[[], Scorer]]:
        return {rung: partial(self._load, provider) for rung, provider in PROVIDERS.items()}

    def _load(self, provider: str) -> Scorer:
        # ONNX Runtime's threads add trees up in an order that depends on the batch's size. Sharing
        # out rows instead gives a record the same scores, to the last bit, in any batch.
        has_trees = any(name.startswith("TreeEnsemble") for name in self._graph.operators)
        score = self._scorer(provider, 1 if has_trees else self._threads)
        fixed_rows = max((t.shape[0] or 0 for t in self._graph.inputs if t.shape), default=0)
        each = batching.row_by_row(score, fixed_rows or 1)
        rows, alone = self._try_examples(each)
        # Dynamic quantisation takes its range from the whole batch, which examples may not show.
        quantises = any(name.startswith("DynamicQuantize") for name in self._graph.operators)
        together = batching.rows_are_independent(score, self._examples, rows, alone)
        if fixed_rows or quantises or not together:
            log.warning(
                "%s runs row by row, which is slow: it takes a fixed number of rows, "
                "or its rows influence each other",
                self._graph.file,
            )
            return each
        if has_trees and self._threads > 1:
            return batching.across_threads(score, self._threads)
        return score

    def _scorer(self, provider: str, threads: int) -> Scorer:
        session = onnx_session.open_session(self._graph.serialized, provider, threads, self._device)
        run = getattr(session, "_sess", session).run  # the wrapper's checks cost a fifth of a call
        outputs, inputs, width = [self._graph.output], self._feeds.items(), self.width
        are_logits, error = self._are_logits, self._graph.error

        def score(batch: Batch, rows: Rows) -> Scores:
            raw: Scores = run(outputs, {name: feed(batch, rows) for name, feed in inputs}, None)[0]
            if raw.shape == (len(rows), width) and raw.dtype is FLOAT32 and not are_logits:
                return raw
            raw = np.ascontiguousarray(raw, np.float32).reshape(len(rows), -1)
            if raw.shape[1] != width and (raw.shape[1], width) != (1, 2):
                raise error(f"gives {raw.shape[1]} scores a record; list as many model.classes")
            if raw.shape[1] == width and not are_logits:
                return raw
            out = np.empty((len(rows), width), np.float32)
            to_probabilities(raw, are_logits, out)
            return out

        return score

    def _try_examples(self, score: Scorer) -> tuple[Rows, Scores]:
        """The examples that the model answers, and their scores. This also warms it up."""
        answers, reason = {}, "it gives NaN or infinity"
        for row in range(len(self._examples)):
            try:
                scores = score(self._examples, np.array([row], np.int64))[0]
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
        if scores.min() < -1e-3 or scores.max() > 1 + 1e-3:
            raise self._graph.error(
                f'gives scores outside 0 to 1; for logits set model.scores = "logits" in {MANIFEST}'
            )
        return np.array(list(answers), np.int64), scores
