"""Models that need no converting of ours: ONNX files, PyTorch modules, and Python objects."""

import copy
import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from laya_plugins.errors import UsageError
from laya_plugins.packing.columns import Column
from laya_plugins.packing.source import Frame, Source, as_given, as_matrix
from shared_core.models import python_model
from shared_core.models.onnx_session import CPU, open_session
from shared_core.models.seam import RungDownError


def from_onnx(model: onnx.ModelProto) -> Source:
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

    def predict(frame: Frame, columns: Sequence[Column]) -> Any:
        if len(inputs) == 1 and (coded := [c.name for c in columns if c.values]):
            raise UsageError(
                f"the graph takes numbers, and does not say how {coded[0]!r} becomes one; pack the "
                "original model, or write the manifest yourself (docs/bundles.md)"
            )
        feeds = {}
        for tensor, taken in zip(
            inputs, [columns] if len(inputs) == 1 else [[c] for c in columns], strict=True
        ):
            is_string = dtypes[tensor.name].kind == "O"
            data = (
                frame[[taken[0].name]].fillna("").astype(str).to_numpy()
                if is_string
                else as_matrix(frame, taken)
            )
            shape = [size if isinstance(size, int) else -1 for size in tensor.shape[1:]]
            feeds[tensor.name] = data.astype(dtypes[tensor.name]).reshape(len(frame), *shape)
        step = inputs[0].shape[0] if isinstance(inputs[0].shape[0], int) else len(frame)
        parts = [
            {
                name: np.resize(data[at : at + step], (step, *data.shape[1:]))
                for name, data in feeds.items()
            }
            for at in range(0, len(frame), step)
        ]
        return np.concatenate([_scores(session.run(None, part), labels) for part in parts])[
            : len(frame)
        ]

    def write(folder: Path, frame: Frame, columns: Sequence[Column]) -> dict[str, Any]:
        onnx.save(model, folder / "model.onnx")
        return {"path": "model.onnx"}

    sizes = inputs[0].shape[1:]
    width = (
        math.prod(sizes) if len(inputs) == 1 and all(isinstance(s, int) for s in sizes) else None
    )
    regresses = not labels and any("Regressor" in node.op_type for node in model.graph.node)
    names = [tensor.name for tensor in inputs] if len(inputs) > 1 else None
    return Source(
        predict, write, "scores" if regresses else None, labels[0] if labels else None, names, width
    )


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
    """Every input's first axis is free, and so is the second of those that hold token ids."""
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


def from_torch(original: Any) -> Source:
    import torch

    module = copy.deepcopy(original).cpu().eval()
    dtype = next(module.parameters(), torch.zeros(0)).dtype

    def predict(frame: Frame, columns: Sequence[Column]) -> Any:
        if coded := [column.name for column in columns if column.values]:
            raise UsageError(
                f"the module takes numbers; encode the column {coded[0]!r} as in training"
            )
        with torch.no_grad():
            return module(torch.tensor(as_matrix(frame, columns), dtype=dtype)).numpy()

    def write(folder: Path, frame: Frame, columns: Sequence[Column]) -> dict[str, Any]:
        export_torch(
            module,
            {"features": torch.tensor(as_matrix(frame[:2], columns), dtype=dtype)},
            folder / "model.onnx",
        )
        return {"path": "model.onnx"}

    first = next((part for part in module.modules() if list(part.parameters(recurse=False))), None)
    return Source(predict, write, width=getattr(first, "in_features", None))


def from_factory(spec: str, bundle: Path) -> Source:
    """The bundle holds everything but the model, which the setting `model` supplies."""
    model = python_model.make(spec, bundle)
    classifies = hasattr(model, "predict_proba")
    names = list(model.feature_names_in_) if hasattr(model, "feature_names_in_") else None
    classes = getattr(model, "classes_", None)

    def predict(frame: Frame, columns: Sequence[Column]) -> Any:
        mixed = len(columns) > 1 and any(column.type == "text" for column in columns)
        given = as_given(frame, columns, names or ([c.name for c in columns] if mixed else None))
        if not hasattr(given, "columns") and not isinstance(given, list):
            given = as_matrix(frame, columns)
        return python_model.as_matrix((model.predict_proba if classifies else model.predict)(given))

    return Source(
        predict,
        write=lambda *_: {},
        kind=None if classifies else "scores",
        classes=None
        if classes is None or np.ndim(classes) != 1
        else [str(name) for name in classes],
        names=names,
        width=getattr(model, "n_features_in_", None),
        settings={"model": spec},
    )
