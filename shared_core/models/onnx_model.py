"""A model on ONNX Runtime: over a table's columns, over a text, or over both."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from shared_core.arrays import Rows, Scores
from shared_core.batch import Batch
from shared_core.bundle.digest import digest_of
from shared_core.bundle.folder import MANIFEST, Folder
from shared_core.bundle.manifest import ModelSection
from shared_core.cpus import threads_for
from shared_core.encode.encoder import Block
from shared_core.errors import BundleError
from shared_core.models import batching, onnx_session
from shared_core.models.onnx_graph import Graph
from shared_core.models.onnx_inputs import feeds
from shared_core.models.outputs import Outputs
from shared_core.models.seam import Scorer, slots_of
from shared_core.models.transformer import Transformer
from shared_core.parse.fields import Field
from shared_core.settings import Settings

PROVIDERS = {"cuda": onnx_session.CUDA, "cpu": onnx_session.CPU}


class OnnxModel:
    """A `Model` whose rungs are ONNX Runtime's providers."""

    is_pinned = True

    def __init__(
        self,
        folder: Folder,
        section: ModelSection,
        inputs: Sequence[Field],
        examples: Batch,
        settings: Settings,
    ) -> None:
        self._graph = Graph(folder, str(section.path), section)
        self._inputs, self._input_name = inputs, section.input
        self._texts = {f: self._transformer(f, folder) for f in inputs if f.type == "text"}
        self._graphs = list({self._graph, *(text.graph for text in self._texts.values())})
        self._outputs = Outputs(section, self._graph.file)
        self._examples = examples
        self._threads = threads_for(settings)
        self._device = settings.device
        self.width = len(section.classes)
        self.slots = slots_of(inputs)
        self.digest = digest_of(
            sorted(hashlib.sha256(graph.serialized).hexdigest() for graph in self._graphs),
            [text.tokenizer.digest for text in self._texts.values()],
            [section.kind, section.classes, section.scores],
            [(field.feature, field.digest) for field in inputs],
        )

    def rungs(self) -> Mapping[str, Callable[[], Scorer]]:
        return {rung: partial(self._load, provider) for rung, provider in PROVIDERS.items()}

    def _transformer(self, field: Field, folder: Folder) -> Transformer:
        feature = field.feature
        if not feature.tokenizer or not (feature.encoder or len(self._inputs) == 1):
            raise BundleError(
                f"{MANIFEST}: text {field.name!r} needs a `tokenizer`, and an `encoder` too if the "
                "model has other features; if it is for rules only, add `model = false`"
            )
        graph = Graph(folder, feature.encoder, None) if feature.encoder else self._graph
        return Transformer(graph, feature, folder)

    def _load(self, provider: str) -> Scorer:
        score = self._scorer(provider)
        shapes = [tensor.shape for graph in self._graphs for tensor in graph.inputs if tensor.shape]
        fixed_rows = max((shape[0] or 0 for shape in shapes), default=0)
        # Dynamic quantisation takes its range from the whole batch, which examples may not show.
        coupled = bool(fixed_rows) or any(graph.has("DynamicQuantize") for graph in self._graphs)
        checked = self._outputs.checked(score, self._examples, coupled, fixed_rows or 1)
        if checked is score and self._graph.has("TreeEnsemble") and not self._texts:
            return batching.across_threads(score, self._threads)
        return checked

    def _scorer(self, provider: str) -> Scorer:
        run, to_scores = self._open(self._graph, provider), self._outputs.scores
        blocks = {}
        for field, text in self._texts.items():
            if text.graph is self._graph:
                classify = partial(text.outputs, run, field)
                return lambda batch, rows: to_scores(classify(batch, rows), len(rows))
            embed = partial(text.outputs, self._open(text.graph, provider), field)
            blocks[field] = Block(embed(self._examples, np.zeros(1, np.int64)).shape[1], embed)
        inputs = feeds(self._graph, self._inputs, self._input_name, blocks).items()

        def score(batch: Batch, rows: Rows) -> Scores:
            return to_scores(run({name: feed(batch, rows) for name, feed in inputs}), len(rows))

        return score

    def _open(self, graph: Graph, provider: str) -> onnx_session.Run:
        # ONNX Runtime's threads add trees up in an order that depends on the batch's size. Sharing
        # out rows instead gives a record the same scores, to the last bit, in any batch.
        threads = 1 if graph.has("TreeEnsemble") else self._threads
        return onnx_session.open_run(graph, provider, threads, self._device)
