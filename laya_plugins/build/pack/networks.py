"""Wraps models that need none of our converters: ONNX graphs and PyTorch modules."""

import copy
import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from laya_plugins.build.pack import schema
from laya_plugins.build.pack.columns import InferredColumn
from laya_plugins.build.pack.graph import Unconvertible
from laya_plugins.build.pack.sample import DataSample
from laya_plugins.build.pack.source import Predictions, SourceModel
from laya_plugins.errors import UsageError
from shared_core.toolkit.models import CPU, RungDownError, open_session


def from_onnx(model: onnx.ModelProto) -> SourceModel:
    """Wrap an ONNX model, whose graph goes into the bundle unchanged."""
    try:
        session = open_session(model.SerializeToString(), CPU, 0, 0)
    except RungDownError as error:
        raise UsageError(str(error)) from None
    dtypes = {
        i.name: onnx.helper.tensor_dtype_to_np_dtype(i.type.tensor_type.elem_type)
        for i in model.graph.input
    }
    inputs = session.get_inputs()
    attributes = [
        a for node in model.graph.node for a in node.attribute if a.name.startswith("classlabels_")
    ]
    labels = [[s.decode() for s in a.strings] or list(map(str, a.ints)) for a in attributes]

    def predict_sample(sample: DataSample, columns: Sequence[InferredColumn]) -> Predictions:
        frame, feeds = sample.frame, {}
        for tensor, input_columns in zip(
            inputs, [columns] if len(inputs) == 1 else [[c] for c in columns], strict=True
        ):
            is_string = dtypes[tensor.name].kind == "O"
            data = (
                sample.as_frame(input_columns).astype(object).fillna("").astype(str).to_numpy()
                if is_string
                else sample.as_array(input_columns).astype(np.float64)
            )
            shape = [size if isinstance(size, int) else -1 for size in tensor.shape[1:]]
            feeds[tensor.name] = data.astype(dtypes[tensor.name]).reshape(len(frame), *shape)
        batch_size = inputs[0].shape[0] if isinstance(inputs[0].shape[0], int) else len(frame)
        batches = [
            {
                name: np.resize(data[start : start + batch_size], (batch_size, *data.shape[1:]))
                for name, data in feeds.items()
            }
            for start in range(0, len(frame), batch_size)
        ]
        scores = np.concatenate([_scores(session.run(None, batch), labels) for batch in batches])
        return Predictions(scores[: len(frame)])

    def write(
        folder: Path, sample: DataSample, columns: Sequence[InferredColumn]
    ) -> dict[str, Any]:
        schema.finalise_unconverted(sample, columns)
        schema.numeric_categories_to_numbers(columns)
        for column, tensor in zip(columns, itertools.cycle(inputs), strict=False):
            if column.type == "category" and dtypes[tensor.name].kind != "O":
                raise UsageError(
                    f"the graph takes numbers, and does not say how to encode {column.name!r}; "
                    "pack the original model, or write the manifest yourself (docs/bundles.md)"
                )
            if column.type == "category":
                column.values = sorted({*column.values, *_known_strings(model, tensor.name)})
        onnx.save(model, folder / "model.onnx")
        return {"path": "model.onnx"}

    sizes = inputs[0].shape[1:]
    width = (
        math.prod(sizes) if len(inputs) == 1 and all(isinstance(s, int) for s in sizes) else None
    )
    is_regressor = not labels and any("Regressor" in node.op_type for node in model.graph.node)
    names = [tensor.name for tensor in inputs] if len(inputs) > 1 else None
    return SourceModel(
        predict_sample,
        write,
        "scores" if is_regressor else None,
        labels[0] if labels else None,
        names,
        width,
    )


def _known_strings(model: onnx.ModelProto, tensor: str) -> set[str]:
    """Return the categories of the first encoder nodes that a string input reaches."""
    reached, known = {tensor}, set[str]()
    for node in model.graph.node:
        if reached.intersection(node.input):
            lists = [
                a.strings for a in node.attribute if a.name in ("cats_strings", "keys_strings")
            ]
            known.update(value.decode() for strings in lists for value in strings)
            reached.update(() if lists else node.output)
    return known - {""}


def _scores(outputs: list[Any], labels: list[list[str]]) -> Any:
    for output in reversed(outputs):
        if isinstance(output, list):  # a sequence of maps
            return [
                [{str(k): v for k, v in row.items()}[name] for name in labels[0]] for row in output
            ]
        if output.dtype.kind == "f":
            return output
    raise UsageError("the graph has no output of scores; export it with its probabilities")


def export_torch(module: Any, example: Mapping[str, Any], path: Path) -> None:
    """Export a PyTorch module to ONNX at `path`, tracing it on the named inputs in `example`.

    The first axis of every input is dynamic, and so is the second axis of token id inputs.
    """
    import torch

    axes = {
        n: {0: "rows"} | ({} if t.is_floating_point() else {1: "tokens"})
        for n, t in example.items()
    }
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            module,
            tuple(example.values()),
            str(path),
            input_names=list(example),
            output_names=["scores"],
            dynamic_axes=axes | {"scores": {0: "rows"}},
            opset_version=17,
            dynamo=False,
        )


def from_torch(original: Any) -> SourceModel:
    """Wrap a copy of a PyTorch module, which PyTorch will export to ONNX."""
    import torch

    module = copy.deepcopy(original).cpu().eval()
    dtype = next(module.parameters(), torch.zeros(0)).dtype

    def to_tensor(sample: DataSample, columns: Sequence[InferredColumn]) -> Any:
        return torch.tensor(sample.as_array(columns).astype(np.float64), dtype=dtype)

    def predict_sample(sample: DataSample, columns: Sequence[InferredColumn]) -> Predictions:
        with torch.no_grad():
            return Predictions(module(to_tensor(sample, columns)).numpy())

    def write(
        folder: Path, sample: DataSample, columns: Sequence[InferredColumn]
    ) -> dict[str, Any]:
        schema.finalise_unconverted(sample, columns)
        schema.numeric_categories_to_numbers(columns)
        if string_columns := [
            column.name for column in columns if column.type in ("category", "text")
        ]:
            raise UsageError(
                f"the module takes numbers; encode the column {string_columns[0]!r} as in training"
            )
        example = to_tensor(sample.with_rows(sample.frame[:2]), columns)
        try:
            export_torch(module, {"features": example}, folder / "model.onnx")
        except Exception as error:
            reason = str(error).partition("\n")[0][:200]
            raise Unconvertible(f"this {type(module).__name__} ({reason})") from None
        return {"path": "model.onnx"}

    first_layer = next(
        (layer for layer in module.modules() if list(layer.parameters(recurse=False))), None
    )
    return SourceModel(predict_sample, write, width=getattr(first_layer, "in_features", None))
