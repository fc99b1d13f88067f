"""Reading an ONNX model as it was exported, and reducing it to the one output that is needed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from shared_core.api.errors import BundleError, suggest
from shared_core.bundle.folder import MANIFEST, Folder
from shared_core.bundle.manifest import ModelSection


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None
    """The shape, or a dimension, is `None` if the graph does not specify it."""


class OnnxGraph:
    """A graph reduced to one output: its scores or, if `section` is `None`, its embeddings."""

    def __init__(self, folder: Folder, file: str, section: ModelSection | None) -> None:
        self.file, path = file, folder.path(file)
        try:
            model = onnx.load(path, format="protobuf", load_external_data=False)
            folder.used |= {str(Path(file).parent / name) for name in _weight_files(model.graph)}
            onnx.load_external_data_for_model(model, str(path.parent))  # from the same folder
        except Exception as error:
            raise self.error(f"cannot be read as ONNX ({error}); export it again") from None
        graph = model.graph
        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        if section:
            self._check_class_order(graph, section.classes)
            self.output = self._find_scores_output(graph, section, _drop_zipmaps(graph))
        elif graph.output:
            self.output = graph.output[0].name
        else:
            raise self.error("has no output; export it again")
        selected = next(output for output in graph.output if output.name == self.output)
        selected.type.tensor_type.ClearField("shape")  # exporters often get it wrong
        for output in [output for output in graph.output if output.name != self.output]:
            graph.output.remove(output)
        _drop_unused_nodes(graph)

        weights = {initializer.name for initializer in graph.initializer}
        self.inputs = [self._tensor_info(info) for info in graph.input if info.name not in weights]
        self._operators = {node.op_type for node in _nodes(graph)}
        self.serialized: bytes = model.SerializeToString(deterministic=True)

    def has(self, operator: str) -> bool:
        """Return whether the graph has an operator whose name starts with `operator`."""
        return any(name.startswith(operator) for name in self._operators)

    def error(self, message: str) -> BundleError:
        """Return an error whose message starts with the graph's file name."""
        return BundleError(f"{self.file}: {message}")

    def _tensor_info(self, info: onnx.ValueInfoProto) -> TensorInfo:
        kind = info.type.tensor_type
        if not kind.elem_type:
            raise self.error(f"input {info.name!r} is not a tensor; export it with tensor inputs")
        shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in kind.shape.dim)
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
        return TensorInfo(info.name, dtype, shape or None)

    def _find_scores_output(
        self, graph: onnx.GraphProto, section: ModelSection, renamed: dict[str, str]
    ) -> str:
        kinds = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT16)
        floats = [o for o in graph.output if o.type.tensor_type.elem_type in kinds]
        names = [output.name for output in floats]
        if section.output is not None:
            if renamed.get(section.output, section.output) not in names:
                remedy = suggest(section.output, names)
                raise self.error(f"has no output of scores named {section.output!r}; {remedy}")
            return renamed.get(section.output, section.output)
        if len(names) > 1:
            widths = {
                o.name: [d.dim_value for d in o.type.tensor_type.shape.dim[1:]] for o in floats
            }
            names = [name for name in names if widths[name] == [len(section.classes)]] or names
        if len(names) > 1 and section.scores in names:
            return section.scores
        if not names:
            raise self.error("has no output of scores; export it with its probabilities")
        if len(names) > 1:
            raise self.error(f"has the outputs {names}; name one as model.output in {MANIFEST}")
        return str(names[0])

    def _check_class_order(self, graph: onnx.GraphProto, classes: Sequence[str]) -> None:
        for attribute in (a for node in graph.node for a in node.attribute):
            if attribute.name == "classlabels_strings":
                labels = [label.decode(errors="replace") for label in attribute.strings]
                if sorted(labels) == sorted(classes) and labels != list(classes):
                    raise self.error(f"gives {labels}; list model.classes in that order")


def _drop_zipmaps(graph: onnx.GraphProto) -> dict[str, str]:
    """Replace each ZipMap output with the tensor behind it. Returns the new names by old name."""
    renamed = {n.output[0]: n.input[0] for n in graph.node if n.op_type == "ZipMap"}
    for node in graph.node:
        if node.op_type == "Identity" and node.input[0] in renamed:
            renamed[node.output[0]] = renamed[node.input[0]]
    for output in graph.output:
        if output.name in renamed:
            name = renamed[output.name]
            output.CopyFrom(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
    return renamed


def _drop_unused_nodes(graph: onnx.GraphProto) -> None:
    producers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    needed, pending = set(), [output.name for output in graph.output]
    while pending:
        if (index := producers.get(pending.pop())) is not None and index not in needed:
            needed.add(index)
            pending += (name for node in _with_subgraphs(graph.node[index]) for name in node.input)
    for index in sorted(set(range(len(graph.node))) - needed, reverse=True):
        del graph.node[index]


def _weight_files(graph: Any) -> set[str]:
    attributes = [attribute for node in _nodes(graph) for attribute in node.attribute]
    tensors = [
        tensor for part in (graph, *(a.g for a in attributes)) for tensor in part.initializer
    ]
    entries = (e for tensor in (*tensors, *(a.t for a in attributes)) for e in tensor.external_data)
    return {entry.value for entry in entries if entry.key == "location"}


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    return (inner for node in graph.node for inner in _with_subgraphs(node))


def _with_subgraphs(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    yield node
    for attribute in node.attribute:
        for graph in (attribute.g, *attribute.graphs):
            yield from _nodes(graph)
