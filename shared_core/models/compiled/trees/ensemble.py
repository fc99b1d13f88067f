"""An ONNX tree ensemble, as arrays with an element for each node."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from shared_core.stages.ladder.base import RungDownError

OPERATORS = ("TreeEnsembleClassifier", "TreeEnsembleRegressor")

_MODES = ("LEAF", "LEQ", "LT", "GT", "GTE", "EQ", "NEQ")
_MODE_OF = {(m if m == "LEAF" else f"BRANCH_{m}").encode(): i for i, m in enumerate(_MODES)}
LEAF, LEQ, LT, GT, GTE, EQ, NEQ = range(len(_MODES))


@dataclass(frozen=True)
class Ensemble:
    """The nodes and leaf weights of all the trees.

    A split goes right if its feature is above its threshold or, if `tests_equal`, equal to it.
    """

    tree: NDArray[np.int64]
    is_leaf: NDArray[np.bool_]
    feature: NDArray[np.int64]
    threshold: NDArray[np.float64]
    tests_equal: NDArray[np.bool_]
    missing_goes_right: NDArray[np.bool_]
    left: NDArray[np.int64]
    right: NDArray[np.int64]
    # These three have an element for each weight of each leaf:
    weight_node: NDArray[np.int64]
    weight_output: NDArray[np.int64]
    weight: NDArray[np.float64]
    base: NDArray[np.float64]
    """Each output's value before any tree is added."""
    transform: str
    is_binary: bool
    """Whether its one output stands for the second of two classes."""


def read_ensemble(node: onnx.NodeProto, precision: type[np.floating[Any]]) -> Ensemble:
    """Read a tree ensemble operator, or raise `RungDownError` if its form is not supported.

    `precision` is the dtype of the operator's input, in which ONNX Runtime holds its numbers.
    """
    attributes = {attribute.name: attribute for attribute in node.attribute}

    def ints(name: str) -> NDArray[np.int64]:
        return np.array(attributes[name].ints[:] if name in attributes else (), np.int64)

    def numbers(name: str) -> NDArray[np.float64]:
        if tensor := attributes.get(f"{name}_as_tensor"):
            return onnx.numpy_helper.to_array(tensor.t).astype(precision).astype(np.float64).ravel()
        return np.array(attributes[name].floats[:] if name in attributes else (), np.float64)

    def string(name: str, default: str) -> str:
        return str(attributes[name].s.decode()) if name in attributes else default

    mode = np.array(
        [_MODE_OF.get(name, -1) for name in attributes["nodes_modes"].strings], np.int64
    )
    aggregate, threshold = string("aggregate_function", "SUM"), numbers("nodes_values")
    if aggregate not in ("SUM", "AVERAGE") or -1 in mode or np.isnan(threshold[mode != LEAF]).any():
        raise RungDownError("the trees use an unsupported kind of split or aggregation")
    trees, tree = np.unique(ints("nodes_treeids"), return_inverse=True)
    keys = ints("nodes_treeids") << 32 | ints("nodes_nodeids")
    order = np.argsort(keys, kind="stable")

    def find(tree_ids: NDArray[np.int64], name: str) -> NDArray[np.int64]:
        position = np.searchsorted(keys[order], tree_ids << 32 | ints(name))
        return order[np.minimum(position, len(order) - 1)]

    # With u the float just below t, `x < t` is `x <= u`, and `x >= t` is `x > u`.
    threshold = np.where(np.isin(mode, (LT, GTE)), np.nextafter(threshold, -np.inf), threshold)
    yes, no = (find(keys >> 32, f"nodes_{side}nodeids") for side in ("true", "false"))
    yes_is_right = np.isin(mode, (GT, GTE, EQ))
    missing_tracks_true = ints("nodes_missing_value_tracks_true")
    missing_is_yes = (mode == NEQ) | (
        missing_tracks_true != 0 if len(missing_tracks_true) else False
    )

    prefix = "class" if node.op_type == OPERATORS[0] else "target"
    output, weight = ints(f"{prefix}_ids"), numbers(f"{prefix}_weights")
    labels = [a for name, a in attributes.items() if name.startswith("classlabels")]
    width = (
        max(len(a.ints) + len(a.strings) for a in labels) if labels else attributes["n_targets"].i
    )
    is_binary = bool(labels) and width == 2 and len(np.unique(output)) == 1
    base = numbers("base_values")
    if is_binary:
        width, output, base = 1, np.zeros_like(output), base[-1:]
    if not len(output) or output.min() < 0 or output.max() >= width:
        raise RungDownError("the trees' leaves refer to outputs that the ensemble does not have")
    return Ensemble(
        tree,
        mode == LEAF,
        ints("nodes_featureids"),
        threshold,
        np.isin(mode, (EQ, NEQ)),
        missing_is_yes == yes_is_right,
        np.where(yes_is_right, no, yes),
        np.where(yes_is_right, yes, no),
        find(ints(f"{prefix}_treeids"), f"{prefix}_nodeids"),
        output,
        weight / len(trees) if aggregate == "AVERAGE" else weight,
        base if len(base) == width else np.zeros(width),
        string("post_transform", "NONE"),
        is_binary,
    )
