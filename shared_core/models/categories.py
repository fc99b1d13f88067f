"""The codes of the categories that a graph was packed with, kept in its own metadata.

A retrained graph that is copied over an old one would otherwise be fed the old codes, unnoticed.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx

from shared_core.models.onnx_graph import OnnxGraph
from shared_core.stages.parse.fields import Field

KEY = "laya_plugins.categories"


def stamp(file: Path, values: Mapping[str, Sequence[str | int]]) -> None:
    model = onnx.load(file, load_external_data=False)
    others = {own.key: own.value for own in model.metadata_props}
    onnx.helper.set_model_props(model, others | {KEY: json.dumps(values)})
    onnx.save(model, file)


def check(graph: OnnxGraph, inputs: Sequence[Field]) -> None:
    """Features and values may be renamed, but a value that both list must have the same code."""
    stamped = json.loads(graph.metadata.get(KEY, "{}"))
    for field in inputs:
        codes = {str(value): code for code, value in enumerate(stamped.get(field.name, ()))}
        for code, value in enumerate(field.listed):
            if codes.get(str(value), code) != code:
                raise graph.error(
                    f"it was packed with other `values` for {field.name}, in which {value!r} had "
                    "another place; restore their order or, for a new model, use `pack --from`"
                )
