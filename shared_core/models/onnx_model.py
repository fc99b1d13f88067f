"""A model on ONNX Runtime: over a table's columns, over a text, or over both."""

import contextlib
import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shared_core.api.errors import BundleError
from shared_core.api.settings import Settings
from shared_core.bundle.digest import digest_of
from shared_core.bundle.folder import MANIFEST, Folder
from shared_core.bundle.manifest import ModelSection
from shared_core.models import categories, gpu_libraries, onnx_session, reference, scorers
from shared_core.models.onnx_graph import OnnxGraph
from shared_core.models.onnx_inputs import feeds
from shared_core.models.outputs import ModelOutputs
from shared_core.models.transformer import Transformer
from shared_core.native.arrays import Rows, Scores
from shared_core.stages.batch import Batch
from shared_core.stages.encode.encoder import Block, NumberEncoder
from shared_core.stages.ladder.base import RungDownError, Scorer, slots_of
from shared_core.stages.parse.fields import Field
from shared_core.system import gpus
from shared_core.system.cpus import threads_for

PROVIDERS = {"cuda": onnx_session.CUDA, "cpu": onnx_session.CPU}
GPU_TREE_ROWS, GPU_DENSE_ROWS = 65_536, 4096
_DENSE = ("MatMul", "Gemm", "Linear")

Opener = Callable[[OnnxGraph, str], onnx_session.Run]
"""Returns the session for a graph and a provider. Rungs share these sessions."""


class OnnxModel:
    """A `Model` whose rungs are ONNX Runtime's providers and our own kernels."""

    is_pinned = True

    def __init__(
        self,
        folder: Folder,
        section: ModelSection,
        inputs: Sequence[Field],
        examples: Batch,
    ) -> None:
        self._graph = OnnxGraph(folder, str(section.path), section)
        categories.check(self._graph, inputs)
        self._fields = {field.name: field for field in inputs}
        companions = {name for f in inputs if f.type == "text" for name in f.feature.companions}
        self._inputs = [field for field in inputs if field.name not in companions]
        self._input_name = section.input
        texts = [field for field in self._inputs if field.type == "text"]
        self._vectorizers = {f: _vectorizer(f, folder) for f in texts if f.feature.vectorizer}
        self._texts = {f: self._transformer(f, folder) for f in texts if not f.feature.vectorizer}
        self._graphs = list(
            dict.fromkeys([self._graph, *(text.graph for text in self._texts.values())])
        )
        self._outputs = ModelOutputs(section, self._graph.file)
        self._examples = examples
        self._cpu_session: onnx_session.ClosableRun | None = None
        self.width = len(section.classes)
        self.slots = slots_of(inputs)
        has_trees = self._graph.has("TreeEnsemble")
        self.gpu_batch_rows = (
            None if self._texts else GPU_TREE_ROWS if has_trees else GPU_DENSE_ROWS
        )
        self.digest = digest_of(
            [hashlib.sha256(graph.serialized).hexdigest() for graph in self._graphs],
            [text.tokenizer.digest for text in self._texts.values()]
            + [folder.digest(field.feature.vectorizer) for field in self._vectorizers],
            [section.kind, section.classes, section.scores],
            [(field.feature, field.digest) for field in inputs],
        )

    def rungs(self, settings: Settings) -> Mapping[str, Callable[[], Scorer]]:
        threads = threads_for(settings)

        @cache
        def open_run(graph: OnnxGraph, provider: str) -> onnx_session.Run:
            # ONNX Runtime's threads add trees up in an order that depends on the batch's size.
            # Splitting the rows between threads gives a record identical scores in any batch.
            session_threads = 1 if graph.has("TreeEnsemble") else threads
            arguments = graph, provider, session_threads, settings.device, settings.hang_ms
            if graph is not self._graph or provider != onnx_session.CPU:
                return onnx_session.open_run(*arguments)
            self._cpu_session = onnx_session.ClosableRun(partial(onnx_session.open_run, *arguments))
            return self._cpu_session

        return {
            "cuda": partial(self._load_on_gpu, open_run, settings),
            "compiled": partial(self._compile, open_run, threads),
            "cpu": partial(self._load, open_run, PROVIDERS["cpu"], threads),
            "reference": partial(self._interpret, open_run, settings.budget_ms),
        }

    def trim(self, top_rung: str) -> None:
        """Below `compiled`, ONNX Runtime is rarely needed, and trees take it 5 times their size."""
        if top_rung == "compiled" and self._cpu_session:
            self._cpu_session.close()

    def may_hang(self, rung: str) -> bool:
        """A GPU driver can hang. On the CPU, only a graph with a loop can run for ever."""
        return rung == "cuda" or any(graph.has("Loop") for graph in self._graphs)

    def _transformer(self, field: Field, folder: Folder) -> Transformer:
        feature = field.feature
        if not feature.tokenizer or not (feature.encoder or len(self._inputs) == 1):
            raise BundleError(
                f"{MANIFEST}: text {field.name!r} needs a `tokenizer`, and an `encoder` too if the "
                "model has other features; or name it in another text's `join` or `pair`; or, if "
                "it is for rules only, add `model = false`"
            )
        graph = OnnxGraph(folder, feature.encoder, None) if feature.encoder else self._graph
        return Transformer(graph, feature, folder)

    def _read_with(self, text: Field) -> list[Field]:
        return [text, *(self._fields[name] for name in text.feature.companions)]

    def _load_on_gpu(self, open_run: Opener, settings: Settings) -> Scorer:
        """Put the model's main work on the GPU: its text encoders, its trees, or its layers."""
        if settings.device == gpus.NO_DEVICE:
            raise RungDownError("this replica has been given no GPU")
        graph, cuda, threads = self._graph, PROVIDERS["cuda"], threads_for(settings)
        if any(other is not graph for other in self._graphs):
            # Embeddings are pooled on the CPU, and the small model that reads them stays there.
            def open_mixed(opened: OnnxGraph, _: str) -> onnx_session.Run:
                return open_run(opened, onnx_session.CPU if opened is graph else cuda)

            with contextlib.suppress(RungDownError):
                return self._compile(open_mixed, threads)
            return self._load(open_mixed, cuda, threads)
        if graph.has("TreeEnsemble"):
            try:
                gpu_libraries.require_numba_cuda()
                return self._compile_for_gpu(open_run, settings)
            except RungDownError as reason:
                if reason.cause == "check" or not any(map(graph.has, onnx_session.GPU_OPERATORS)):
                    raise
        return self._load(open_run, cuda, threads)

    def _load(self, open_run: Opener, provider: str, threads: int) -> Scorer:
        score = self._scorer(open_run, provider)
        coupled = self._copies_per_call(self._graphs)
        checked = self._outputs.checked(score, self._examples, bool(coupled), coupled or 1)
        is_trees_on_cpu = self._graph.has("TreeEnsemble") and provider == onnx_session.CPU
        if checked is score and is_trees_on_cpu and not self._texts:
            return scorers.across_threads(score, threads)
        return checked

    @staticmethod
    def _copies_per_call(graphs: Sequence[OnnxGraph]) -> int:
        """Return 0 if rows can share a call, or else how many copies of a row one call needs."""
        shapes = [tensor.shape for graph in graphs for tensor in graph.inputs if tensor.shape]
        # Dynamic quantisation takes its range from the whole batch, which examples may not show.
        quantises = any(graph.has("DynamicQuantize") for graph in graphs)
        return max((int(quantises), *(shape[0] or 0 for shape in shapes)))

    def _scorer(self, open_run: Opener, provider: str) -> Scorer:
        run, to_scores = open_run(self._graph, provider), self._outputs.scores
        for field, text in self._texts.items():
            if text.graph is self._graph:
                classify = partial(text.outputs, run, self._read_with(field))
                return lambda batch, rows: to_scores(classify(batch, rows), len(rows))
        blocks = self._blocks(open_run, provider)
        inputs = feeds(self._graph, self._inputs, self._input_name, blocks).items()

        def score(batch: Batch, rows: Rows) -> Scores:
            return to_scores(run({name: feed(batch, rows) for name, feed in inputs}), len(rows))

        return score

    def _compile(self, open_run: Opener, threads: int) -> Scorer:
        graph, outputs = self._graph, self._outputs
        is_tabular = not self._texts and not self._vectorizers
        if not graph.has("TreeEnsemble") and not (is_tabular and any(map(graph.has, _DENSE))):
            raise RungDownError("it is for trees, and for linear models and MLPs on tables")
        from shared_core.models.compiled import rung, scorer  # slow to load

        run, blocks = open_run(graph, onnx_session.CPU), self._blocks(open_run, onnx_session.CPU)
        program, seconds_per_row = rung.compile_graph(graph, run, self._example_matrix(blocks))
        encode = NumberEncoder(self._inputs, np.float64, blocks)
        if not encode.has_blocks:
            native = scorer.CompiledScorer(encode, program, outputs, threads, seconds_per_row)
            return outputs.checked(native, self._examples)
        run_program = scorer.run_on_matrix(program)

        def score(batch: Batch, rows: Rows) -> Scores:
            return outputs.scores(run_program(encode(batch, rows)), len(rows))

        coupled = self._copies_per_call([text.graph for text in self._texts.values()])
        checked = outputs.checked(score, self._examples, bool(coupled), coupled or 1)
        return checked if self._texts else scorers.across_threads(checked, threads, seconds_per_row)

    def _compile_for_gpu(self, open_run: Opener, settings: Settings) -> Scorer:
        from shared_core.models.compiled import rung  # slow to load

        if self._texts:
            raise RungDownError("the trees read a text's tokens")
        run, blocks = open_run(self._graph, onnx_session.CPU), self._blocks(open_run, "")
        encode = NumberEncoder(self._inputs, np.float64, blocks)
        examples = self._example_matrix(blocks)
        score = rung.compile_for_gpu(self._graph, run, examples, encode, self._outputs, settings)
        return self._outputs.checked(score, self._examples)

    def _example_matrix(self, blocks: Mapping[Field, Block]) -> NDArray[Any]:
        """Return the graph's input for the examples, if it has the form that a program takes."""
        feed, *extra_feeds = feeds(self._graph, self._inputs, self._input_name, blocks).values()
        examples = feed(self._examples, np.arange(len(self._examples)))
        if extra_feeds or examples.ndim != 2 or examples.dtype not in (np.float32, np.float64):
            raise RungDownError("this rung needs a graph whose only input is a matrix of floats")
        return examples

    def _interpret(self, open_run: Opener, budget_ms: float) -> Scorer:
        score = self._scorer(reference.open_run, "")
        if copies := self._copies_per_call(self._graphs):
            score = scorers.row_by_row(score, copies)
        expected = scorers.row_by_row(self._scorer(open_run, onnx_session.CPU), copies or 1)
        reference.check(score, expected, self._examples, budget_ms)
        return self._outputs.checked(score, self._examples, quietly=True)

    def _blocks(self, open_run: Opener, provider: str) -> dict[Field, Block]:
        blocks = dict(self._vectorizers)
        for field, text in self._texts.items():
            embed = partial(text.outputs, open_run(text.graph, provider), self._read_with(field))
            blocks[field] = Block(embed(self._examples, np.zeros(1, np.int64)).shape[1], embed)
        return blocks


def _vectorizer(field: Field, folder: Folder) -> Block:
    from shared_core.models.vectorizer import TextVectorizer  # its kernel takes a while to load

    vectorizer = TextVectorizer(folder, field.feature.vectorizer)
    return Block(vectorizer.width, lambda batch, rows: vectorizer(field.strings_in(batch, rows)))
