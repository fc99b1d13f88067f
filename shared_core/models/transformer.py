"""Running a transformer's graph on a text feature: a sequence classifier, or a sentence encoder."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shared_core.bundle.features import Text
from shared_core.bundle.folder import Folder
from shared_core.models import tokens
from shared_core.models.onnx_graph import OnnxGraph
from shared_core.models.onnx_session import Run
from shared_core.native.arrays import Rows
from shared_core.stages.batch import Batch
from shared_core.stages.parse.fields import Field

INPUTS = ("input_ids", "attention_mask", "token_type_ids")


class Transformer:
    """Tokenises texts, runs a graph on them and, for an encoder, pools the output."""

    def __init__(self, graph: OnnxGraph, feature: Text, folder: Folder) -> None:
        names = {tensor.name for tensor in graph.inputs}
        if "input_ids" not in names or not names <= set(INPUTS):
            raise graph.error(f"takes {sorted(names)}; for a text, expected some of {INPUTS}")
        self.graph = graph
        self._feature = feature
        self._can_pad = "attention_mask" in names
        file = folder.path(str(feature.tokenizer))
        self.tokenizer = tokens.Tokenizer(
            file, feature.max_tokens, feature.truncation, feature.prefix
        )

    def outputs(self, run: Run, fields: Sequence[Field], batch: Batch, rows: Rows) -> NDArray[Any]:
        """Return the output for some rows, and flag those that were truncated.

        `fields` are the text feature, and then its companions.
        """
        columns = [field.strings_in(batch, rows) for field in fields]
        second = columns.pop() if self._feature.pair else None
        first = [" ".join(filter(None, parts)) for parts in zip(*columns, strict=True)]
        result, truncated = self.run(
            run, list(zip(first, second, strict=True)) if second else first
        )
        if any(truncated):
            batch.outcome["truncated"][rows[truncated]] = True
        if all(field.may_be_missing for field in fields):
            slots = [field.slot for field in fields]
            result[np.isnan(batch.values[rows][:, slots]).all(axis=1)] = np.nan
        return result

    def run(self, run: Run, texts: Sequence[tokens.TextInput]) -> tuple[NDArray[Any], list[bool]]:
        """Return a classifier's scores or an encoder's embeddings, and which texts were cut."""
        ids, types, truncated = self.tokenizer(texts)
        groups = list(tokens.by_length(ids)) if self._can_pad else [[i] for i in range(len(ids))]
        parts = np.concatenate(
            [
                self._run(run, [ids[i] for i in group], types and [types[i] for i in group])
                for group in groups
            ]
        )
        result = np.empty_like(parts)
        result[np.concatenate(groups)] = parts
        return result, truncated

    def _run(self, run: Run, ids: list[list[int]], types: list[list[int]] | None) -> NDArray[Any]:
        matrix, mask = tokens.pad(ids)
        type_matrix = tokens.pad(types)[0] if types else np.zeros_like(matrix)
        tensors = dict(zip(INPUTS, (matrix, mask, type_matrix), strict=True))
        output = run(
            {t.name: tensors[t.name].astype(t.dtype, copy=False) for t in self.graph.inputs}
        )
        feature = self._feature
        if not feature.encoder:
            return output
        output = output.astype(np.float32, copy=False)
        if output.ndim == 3 and feature.pooling == "first":
            output = output[:, 0]
        elif output.ndim == 3 and feature.pooling == "last":
            output = output[np.arange(len(output)), mask.sum(axis=1) - 1]
        elif output.ndim == 3 and feature.pooling == "max":
            output = output.max(axis=1, where=mask[:, :, None] > 0, initial=-1e9)
        elif output.ndim == 3:
            weights = mask[:, None, :].astype(np.float32)
            output = (weights @ output)[:, 0] / np.maximum(weights.sum(axis=2), 1)
        if feature.normalize:
            output = output / np.maximum(np.linalg.norm(output, axis=1, keepdims=True), 1e-12)
        return output
