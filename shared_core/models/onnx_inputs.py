"""Matching a bundle's features to a graph's inputs."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from shared_core.api.errors import suggest
from shared_core.bundle.folder import MANIFEST
from shared_core.models.onnx_graph import OnnxGraph, TensorInfo
from shared_core.native.arrays import Rows
from shared_core.stages.batch import Batch
from shared_core.stages.encode.encoder import Block, NumberEncoder, StringEncoder
from shared_core.stages.parse.fields import Field

Feed = Callable[[Batch, Rows], NDArray[Any]]


def feeds(
    graph: OnnxGraph, fields: Sequence[Field], input_name: str | None, blocks: Mapping[Field, Block]
) -> dict[str, Feed]:
    """Return, by input name, a function that builds that input of the graph from a batch.

    A graph with one input gets all the features in it. Otherwise each input gets the feature of the
    same name. `input_name` is the manifest's `model.input`, and `blocks` encodes the text features.

    Raises:
        BundleError: The features do not fit the graph's inputs.
    """
    names = [tensor.name for tensor in graph.inputs]
    if input_name is not None and input_name not in names:
        raise graph.error(f"has no input {input_name!r}; {suggest(input_name, names)}")
    if len(graph.inputs) == 1:
        return {names[0]: _feed(graph, graph.inputs[0], fields, blocks)}
    # skl2onnx replaces each non-word character of a column's name with "_".
    by_name = {re.sub(r"\W", "_", f.name): f for f in fields} | {f.name: f for f in fields}
    for name in names:
        if name not in by_name:
            raise graph.error(
                f"input {name!r} is not one of the features; {suggest(name, by_name)}"
            )
    return {
        tensor.name: _feed(graph, tensor, [by_name[tensor.name]], blocks) for tensor in graph.inputs
    }


def _feed(
    graph: OnnxGraph, tensor: TensorInfo, fields: Sequence[Field], blocks: Mapping[Field, Block]
) -> Feed:
    takes_strings = tensor.dtype.kind == "O"
    if takes_strings and not all(field.listed for field in fields):
        raise graph.error(
            f"input {tensor.name!r} takes strings, so its features must be categories"
        )
    encoder = (
        StringEncoder(fields) if takes_strings else NumberEncoder(fields, tensor.dtype, blocks)
    )
    shape = tensor.shape[1:] if tensor.shape else (None,)
    if None not in shape and (width := math.prod(filter(None, shape))) != encoder.width:
        widths = ", ".join(f"{name} {count}" for name, count in list(encoder.widths.items())[:40])
        raise graph.error(
            f"input {tensor.name!r} takes {width} values a record, but the features give "
            f"{encoder.width} ({widths}); list the model's features and categories in {MANIFEST}, "
            "with `model = false` on those for rules only"
        )
    if len(shape) == 1:
        return encoder
    sizes = [size or -1 for size in shape]
    return lambda batch, rows: encoder(batch, rows).reshape(len(rows), *sizes)
