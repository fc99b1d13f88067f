"""LightGBM."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from laya_plugins.build.pack import trees
from laya_plugins.build.pack.convert import curves
from laya_plugins.build.pack.convert.features import Features
from laya_plugins.build.pack.convert.outputs import GraphOutputs
from laya_plugins.build.pack.graph import Tensor, Unconvertible
from laya_plugins.errors import UsageError
from shared_core.toolkit.bundles import Kind
from shared_core.toolkit.records import scalars

ZERO = float(np.float32(1e-35))
"""LightGBM takes any number up to this size as 0."""
MOST_PLACINGS = 1000

_LOG_LINKS = ("poisson", "gamma", "tweedie")


def input_names(model: Any) -> tuple[list[str] | None, int]:
    names = _booster(model).feature_name()
    return None if names[0] == "Column_0" else names, len(names)


def kind(model: Any) -> Kind:
    objective = _booster(model).dump_model(1).get("objective", "")
    return (
        "classes" if objective.startswith(("binary", "multiclass", "cross_entropy")) else "scores"
    )


def scores(model: Any, given: Any) -> Any:
    """What a model without `predict_proba`, or one that gives scores, answers."""
    return model.predict(given)


def convert(model: Any, features: Features) -> GraphOutputs:
    dump = _booster(model).dump_model()
    objective, outputs = dump.get("objective", "custom"), dump["num_tree_per_iteration"]
    name, _, slope = objective.partition(" sigmoid:")
    if name.startswith("cross_entropy_lambda"):
        raise Unconvertible(f"LightGBM with the objective {objective!r}")
    rounds = len(dump["tree_info"]) / outputs
    reader = _Reader(outputs, float(slope or 1) / (rounds if dump["average_output"] else 1))
    made = [
        reader.tree(tree["tree_structure"], number % outputs)
        for number, tree in enumerate(dump["tree_info"])
    ]
    ensemble = trees.TreeEnsemble(made, [0.0] * (outputs + len(reader.slopes)))
    features = _prepared(curves.aligned(features, ensemble, rounds_to_fp32=False), dump, reader)
    write = trees.write_precisely if reader.slopes else trees.write
    sums = write(ensemble, lambda used: features[used].numbers())
    margins = sums[:outputs]
    if reader.slopes:
        targets, columns = np.transpose(list(reader.slopes))
        x = features[columns].numbers()
        margins += (sums[outputs:] * x.if_missing(0)) @ np.eye(outputs)[targets]
    if name.startswith(("binary", "cross_entropy", "multiclassova")):
        return GraphOutputs(margins.sigmoid(), _margins(model, margins, slope))
    if name.startswith("multiclass"):
        return GraphOutputs(margins.softmax(), _margins(model, margins, slope))
    if "sqrt" in name:
        return GraphOutputs(margins=margins * abs(margins))
    return GraphOutputs(margins=margins.apply("Exp") if name.startswith(_LOG_LINKS) else margins)


def _booster(model: Any) -> Any:
    return getattr(model, "booster_", model)


def _margins(model: Any, scaled: Tensor, slope: str) -> Tensor | None:
    """From version 4.7, its classifier has a `decision_function`."""
    return scaled / float(slope or 1) if hasattr(model, "decision_function") else None


class _Reader:
    """Reads the trees, and notes what they need of each feature."""

    def __init__(self, outputs: int, scale: float) -> None:
        self._outputs, self._scale = outputs, scale
        self.categorical: set[int] = set()
        self.zero_is_missing: set[int] = set()
        self.slopes: dict[tuple[int, int], int] = {}
        """For linear trees: the extra output that sums an output's slopes on a feature."""

    def tree(self, root: dict[str, Any], output: int) -> trees.Tree:
        order, nodes = [root], list[trees.Split | trees.Leaf]()
        for node in order:
            children = len(order), len(order) + 1
            if "leaf_value" not in node:
                nodes.append(self._split(node, *children))
                order += (node["left_child"], node["right_child"])
            elif unchecked := node.get("unchecked", node.get("leaf_features")):
                # A linear leaf gives its plain value if any of its features is missing.
                nodes.append(trees.Split(unchecked[0], np.inf, *children, False))
                order += (node | {"unchecked": unchecked[1:]}, {"leaf_value": node["leaf_value"]})
            else:
                nodes.append(self._leaf(node, output))
        return nodes

    def _split(self, node: dict[str, Any], left: int, right: int) -> trees.Split:
        feature = node["split_feature"]
        if node["decision_type"] == "==":
            self.categorical.add(feature)
            codes = list(map(int, str(node["threshold"]).split("||")))
            return trees.Split(feature, codes, left, right, False)
        threshold = float(node["threshold"])
        if node["missing_type"] == "Zero":
            self.zero_is_missing.add(feature)
        # A feature that was never missing in training takes NaN as zero.
        nan_is_left = threshold >= 0 if node["missing_type"] == "None" else node["default_left"]
        threshold = float(np.nextafter(-ZERO, -1)) if threshold == -ZERO else threshold
        return trees.Split(feature, threshold, left, right, nan_is_left)

    def _leaf(self, node: dict[str, Any], output: int) -> trees.Leaf:
        leaf = {output: node.get("leaf_const", node["leaf_value"]) * self._scale}
        for feature, slope in zip(
            node.get("leaf_features", ()), node.get("leaf_coeff", ()), strict=True
        ):
            extra = self.slopes.setdefault((output, feature), self._outputs + len(self.slopes))
            leaf[extra] = slope * self._scale
        return leaf


def _prepared(features: Features, dump: dict[str, Any], reader: _Reader) -> Features:
    """As LightGBM reads them: categories as codes, and zeros as missing where it was told so."""
    lists = dump.get("pandas_categorical") or []
    codes = {}
    for at, known in zip(_places(features, lists, dump), lists, strict=True):
        codes[at] = features.codes(at, known)
        if column := features.column(at):
            column.categories = column.categories or []
    for at in reader.categorical - codes.keys():  # it truncates a number to a code
        x = features[at].numbers()
        codes[at] = (abs(x) < 1).where(0, x.apply("Floor"))
    features = features.with_columns(codes)
    if reader.zero_is_missing & {feature for _, feature in reader.slopes}:
        raise Unconvertible("LightGBM with both linear_tree and zero_as_missing")
    if not (columns := sorted(reader.zero_is_missing)):
        return features
    x = features[columns].numbers()
    gaps = (abs(x) > ZERO).where(x, np.nan)
    return features.with_columns({at: gaps[place] for place, at in enumerate(columns)})


def _places(
    features: Features, lists: Sequence[Sequence[Any]], dump: dict[str, Any]
) -> Sequence[int]:
    """The model keeps each pandas column's categories, in order, but not which column it was."""
    if not lists:
        return []
    samples = [features.values(at) for at in range(len(features))]
    typed = [
        at for at, cells in enumerate(samples) if cells is not None and cells.dtype == "category"
    ]
    if len(typed) == len(lists):
        return typed
    infos = [dump["feature_infos"].get(name, {}) for name in dump["feature_names"]]
    fitting = [
        [at for at, cells in enumerate(samples) if _fits(cells, known, infos[at])]
        for known in lists
    ]
    strings = {at for at, dtype in enumerate(features.dtypes) if dtype == "O"} | set(typed)
    strings -= {at for at in strings if (c := features.column(at)) and c.type in ("number", "bool")}
    found = list(itertools.islice(_placings(fitting, strings, 0), MOST_PLACINGS))
    # A list that counts from 0 has its values as its codes, so it matters little where it goes.
    matters = [list(known) != list(range(len(known))) for known in lists]
    if len({tuple(itertools.compress(places, matters)) for places in found}) == 1:
        return max(found, key=lambda places: sum(bool(infos[at].get("values")) for at in places))
    raise UsageError(
        "cannot tell for certain which columns the model's categories belong to; give the data as "
        "a DataFrame with the dtypes of training, or as a Parquet file of one"
    )


def _fits(cells: pd.Series | None, known: Sequence[Any], info: dict[str, Any]) -> bool:
    """Whether most of a column's values are among `known`, and the model's codes for it too."""
    if cells is None or not -1 <= info.get("min_value", 0) <= info.get("max_value", 0) < len(known):
        return False
    names = {_name(value) for value in known}
    present = cells.dropna().astype(object)
    shares = present.value_counts(normalize=True)
    share = sum(part for value, part in shares.items() if _name(value) in names)
    return not len(present) or share > (0 if isinstance(known[0], str) else 0.5)


def _name(value: Any) -> str:
    is_number = isinstance(value, int | float | np.number) and not isinstance(value, bool)
    return scalars.to_name(value) if is_number else str(value).lower()


def _placings(
    fitting: Sequence[Sequence[int]], needed: set[int], start: int
) -> Iterator[list[int]]:
    """Each way to give every list a column, in order, that leaves out no column in `needed`."""
    left = sorted(at for at in needed if at >= start)
    if not fitting:
        yield from [] if left else [[]]
        return
    for at in fitting[0]:
        if start <= at <= (left[0] if left else at) and all(f and f[-1] > at for f in fitting[1:]):
            yield from ([at, *rest] for rest in _placings(fitting[1:], needed, at + 1))
