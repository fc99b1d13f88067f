"""A small sentence encoder, which lets the cache match paraphrases."""

from collections.abc import Sequence

import numpy as np

from shared_core.api.settings import Settings
from shared_core.bundle.features import Text
from shared_core.bundle.folder import Folder
from shared_core.models import onnx_session
from shared_core.models.onnx_graph import OnnxGraph
from shared_core.models.transformer import Transformer
from shared_core.native.arrays import Matrix32
from shared_core.system.cpus import threads_for

MAX_TOKENS = 128


class SentenceEncoder:
    """Embeds texts, mean-pooled and normalised.

    A text that is too long for the encoder gets a zero vector, so it is similar to no other.
    """

    def __init__(self, folder: Folder, file: str, tokenizer: str, settings: Settings) -> None:
        graph = OnnxGraph(folder, file, None)
        feature = Text(name="text", tokenizer=tokenizer, encoder=file, max_tokens=MAX_TOKENS)
        self._transformer = Transformer(graph, feature, folder)
        try:
            self._run = onnx_session.open_run(graph, onnx_session.CPU, threads_for(settings), 0)
            self.dimensions = self._transformer.run(self._run, ["example"])[0].shape[1]
        except Exception as error:
            raise graph.error(f"fails as a sentence encoder ({error}); export it again") from None

    def __call__(self, texts: Sequence[str]) -> tuple[Matrix32, None]:
        try:
            points, truncated = self._transformer.run(self._run, texts)
        except Exception:  # treat them as misses, since the model may still be able to score them
            return np.zeros((len(texts), self.dimensions), np.float32), None
        points[truncated] = 0
        return np.nan_to_num(points), None
