"""The category codes that a graph was packed with, stored in the graph's metadata.

Without them, a retrained graph copied over an old one would silently be fed the old codes.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx

from shared_core.models.onnx_graph import OnnxGraph
from shared_core.stages.parse.fields import Field

KEY = "laya_plugins.categories"


def stamp(file: Path, values: Mapping[str, Sequence[str | int]]) -> None:
    """Record each category feature's `values`, in order of code, in an ONNX file's metadata."""
    model = onnx.load(file, load_external_data=False)
    existing = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, existing | {KEY: json.dumps(values)})
    onnx.save(model, file)


def check(graph: OnnxGraph, inputs: Sequence[Field]) -> None:
    """Raise `BundleError` if the manifest gives a value another code than the graph recorded.

    Features and values may be renamed: only the values that both list are compared.
    """
    recorded = json.loads(graph.metadata.get(KEY, "{}"))
    for field in inputs:
        codes = {str(value): code for code, value in enumerate(recorded.get(field.name, ()))}
        for code, value in enumerate(field.listed):
            if codes.get(str(value), code) != code:
                raise graph.error(
                    f"it was packed with other `values` for {field.name}, in which {value!r} had "
                    "another position; restore their order or, for a new model, use `pack --from`"
                )
