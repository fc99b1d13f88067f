"""An ONNX tree ensemble, as arrays with an element for each node."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from shared_core.stages.ladder.base import RungDownError

OPERATORS = ("TreeEnsembleClassifier", "TreeEnsembleRegressor")

_MODES = ("LEAF", "LEQ", "LT", "GT", "GTE", "EQ", "NEQ")
_MODE_OF = {(m if m == "LEAF" else f"BRANCH_{m}").encode(): at for at, m in enumerate(_MODES)}
LEAF, LEQ, LT, GT, GTE, EQ, NEQ = range(len(_MODES))


@dataclass(frozen=True)
class Ensemble:
    """A split goes right if its feature is above its threshold or, if `tests_equal`, at it."""

    tree: NDArray[np.int64]
    is_leaf: NDArray[np.bool_]
    feature: NDArray[np.int64]
    threshold: NDArray[np.float64]
    tests_equal: NDArray[np.bool_]
    missing_goes_right: NDArray[np.bool_]
    left: NDArray[np.int64]
    right: NDArray[np.int64]
    # Each weight of each leaf:
    weight_node: NDArray[np.int64]
    weight_output: NDArray[np.int64]
    weight: NDArray[np.float64]
    base: NDArray[np.float64]
    """Each output's value before any tree."""
    transform: str
    is_binary: bool
    """Whether its one output stands for the second of two classes."""


def read_ensemble(node: onnx.NodeProto, precision: type[np.floating[Any]]) -> Ensemble:
    """`precision` is that of its input, in which ONNX Runtime holds its numbers."""
    given = {attribute.name: attribute for attribute in node.attribute}

    def ints(name: str) -> NDArray[np.int64]:
        return np.array(given[name].ints[:] if name in given else (), np.int64)

    def numbers(name: str) -> NDArray[np.float64]:
        if tensor := given.get(f"{name}_as_tensor"):
            return onnx.numpy_helper.to_array(tensor.t).astype(precision).astype(np.float64).ravel()
        return np.array(given[name].floats[:] if name in given else (), np.float64)

    def word(name: str, default: str) -> str:
        return str(given[name].s.decode()) if name in given else default

    mode = np.array([_MODE_OF.get(name, -1) for name in given["nodes_modes"].strings], np.int64)
    aggregate, threshold = word("aggregate_function", "SUM"), numbers("nodes_values")
    if aggregate not in ("SUM", "AVERAGE") or -1 in mode or np.isnan(threshold[mode != LEAF]).any():
        raise RungDownError("its trees split or combine in a way that is not covered")
    trees, tree = np.unique(ints("nodes_treeids"), return_inverse=True)
    keys = ints("nodes_treeids") << 32 | ints("nodes_nodeids")
    order = np.argsort(keys, kind="stable")

    def find(tree_ids: NDArray[np.int64], name: str) -> NDArray[np.int64]:
        at = np.searchsorted(keys[order], tree_ids << 32 | ints(name))
        return order[np.minimum(at, len(order) - 1)]

    # For numbers, `x < t` is `x <= the one before t`, and "no" to either is `x > that`.
    threshold = np.where(np.isin(mode, (LT, GTE)), np.nextafter(threshold, -np.inf), threshold)
    yes, no = (find(keys >> 32, f"nodes_{side}nodeids") for side in ("true", "false"))
    yes_is_right = np.isin(mode, (GT, GTE, EQ))
    tracks = ints("nodes_missing_value_tracks_true")
    missing_is_yes = (mode == NEQ) | (tracks != 0 if len(tracks) else False)

    prefix = "class" if node.op_type == OPERATORS[0] else "target"
    output, weight = ints(f"{prefix}_ids"), numbers(f"{prefix}_weights")
    labels = [a for name, a in given.items() if name.startswith("classlabels")]
    width = max(len(a.ints) + len(a.strings) for a in labels) if labels else given["n_targets"].i
    is_binary = bool(labels) and width == 2 and len(np.unique(output)) == 1
    base = numbers("base_values")
    if is_binary:
        width, output, base = 1, np.zeros_like(output), base[-1:]
    if not len(output) or output.min() < 0 or output.max() >= width:
        raise RungDownError("its leaves add to outputs that it does not have")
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
        word("post_transform", "NONE"),
        is_binary,
    )
