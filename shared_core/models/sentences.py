"""A small sentence encoder, by which the cache finds texts that say the same in other words."""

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
    """Mean-pooled and normalised. A text that is too long for it is like no other."""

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
        except Exception:  # the model may yet answer these
            return np.zeros((len(texts), self.dimensions), np.float32), None
        points[truncated] = 0
        return np.nan_to_num(points), None
