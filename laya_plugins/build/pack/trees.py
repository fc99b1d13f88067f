"""Tree ensembles, written to ONNX with every split exactly where its library has it.

The stock converters round thresholds, lose the way that missing values go, or refuse categorical
splits. Here each split is `x <= threshold` in FP64, or `x in categories`.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from onnx import numpy_helper

from laya_plugins.build.pack.graph import DOUBLE, Tensor


class Split(NamedTuple):
    feature: int
    test: float | Sequence[int]
    yes: int
    no: int
    missing_is_yes: bool


Leaf = dict[int, float]
"""What it adds to each output."""

Tree = Sequence[Split | Leaf]
"""Its nodes, the root first. A split names its children by their places here."""


@dataclass
class TreeEnsemble:
    trees: Sequence[Tree]
    base: Sequence[float]
    """Each output's value before any tree."""

    def used_features(self) -> list[int]:
        """Those that it splits on, in order. There is always one, since ONNX needs an input."""
        splits = (node for tree in self.trees for node in tree if isinstance(node, Split))
        return sorted({split.feature for split in splits}) or [0]


def seen_as_fp32(threshold: float, inclusive: bool) -> float:
    """The `t` for which `x <= t` is `float32(x) <= threshold`, or `<` unless `inclusive`."""
    with np.errstate(over="ignore"):
        last = np.float32(threshold)
        if float(last) > threshold or (float(last) == threshold and not inclusive):
            last = np.nextafter(last, np.float32(-np.inf))
        halfway = (float(last) + float(np.nextafter(last, np.float32(np.inf)))) / 2
        return halfway if np.float32(halfway) == last else float(np.nextafter(halfway, -np.inf))


def write(ensemble: TreeEnsemble, columns: Callable[[list[int]], Tensor]) -> Tensor:
    """The sums of its leaves, which ONNX rounds to FP32. `columns` gives the features it uses."""
    keys: dict[str, list[Any]] = defaultdict(list)
    for number, tree in enumerate(ensemble.trees or [[{0: 0.0}]]):
        _write_tree(keys, number, tree)
    tensor = columns(used := ensemble.used_features())
    keys["nodes_featureids"] = np.searchsorted(used, keys["nodes_featureids"]).tolist()
    builder = tensor.builder
    doubles = {
        f"{name}_as_tensor": numpy_helper.from_array(np.array(keys.pop(name), np.float64))
        for name in ("nodes_values", "target_weights")
    }
    raw = builder.add(
        "TreeEnsembleRegressor",
        tensor,
        domain="ai.onnx.ml",
        n_targets=len(ensemble.base),
        base_values_as_tensor=numpy_helper.from_array(np.array(ensemble.base, np.float64)),
        **doubles,
        **keys,
    )
    return Tensor(builder, builder.add("Cast", raw, to=DOUBLE), len(ensemble.base))


def write_precisely(ensemble: TreeEnsemble, columns: Callable[[list[int]], Tensor]) -> Tensor:
    """As `write`, for sums that later cancel each other, and so need more than FP32.

    Each leaf is split in two: a part on a grid so coarse that FP32 holds any sum, and the rest.
    """
    outputs, bounds = len(ensemble.base), np.full(len(ensemble.base), 1e-30)
    for tree in ensemble.trees:
        largest = np.zeros(outputs)
        for output, weight in (item for n in tree if isinstance(n, dict) for item in n.items()):
            largest[output] = max(largest[output], abs(weight))
        bounds += largest
    steps = (2.0 ** (np.ceil(np.log2(bounds)) - 22)).tolist()

    def in_two(leaf: Leaf) -> Leaf:
        coarse = {at: round(weight / steps[at]) * steps[at] for at, weight in leaf.items()}
        return coarse | {outputs + at: weight - coarse[at] for at, weight in leaf.items()}

    made = [[in_two(n) if isinstance(n, dict) else n for n in tree] for tree in ensemble.trees]
    sums = write(TreeEnsemble(made, [0.0] * 2 * outputs), columns)
    return sums[:outputs] + sums[outputs:] + ensemble.base


def _write_tree(keys: dict[str, list[Any]], number: int, tree: Tree) -> None:
    def node(at: int, mode: str, feature: int, value: float, yes: int, no: int, nan: bool) -> None:
        row = {"treeids": number, "nodeids": at, "modes": mode, "featureids": feature}
        row |= {"values": value, "truenodeids": yes, "falsenodeids": no}
        for key, item in (row | {"missing_value_tracks_true": int(nan)}).items():
            keys[f"nodes_{key}"].append(item)

    # A categorical split is a chain of tests for equality, so it takes a number for each category.
    sizes = [
        len(n.test) if isinstance(n, Split) and not isinstance(n.test, float) else 1 for n in tree
    ]
    ids = np.cumsum([0, *sizes]).tolist()
    for at, part in zip(ids, tree, strict=False):
        if isinstance(part, dict):
            node(at, "LEAF", 0, 0.0, 0, 0, False)
            for output, weight in part.items():
                for key, item in {
                    "treeids": number,
                    "nodeids": at,
                    "ids": output,
                    "weights": weight,
                }.items():
                    keys[f"target_{key}"].append(item)
        elif isinstance(part.test, float):
            node(
                at,
                "BRANCH_LEQ",
                part.feature,
                part.test,
                ids[part.yes],
                ids[part.no],
                part.missing_is_yes,
            )
        else:
            for step, category in enumerate(part.test, start=1):
                no = ids[part.no] if step == len(part.test) else at + step
                node(
                    at + step - 1,
                    "BRANCH_EQ",
                    part.feature,
                    category,
                    ids[part.yes],
                    no,
                    part.missing_is_yes,
                )
