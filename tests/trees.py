"""Random tree ensembles, as ONNX graphs."""

import itertools
from types import SimpleNamespace

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from shared_core.bundle.folder import Folder
from shared_core.models import onnx_session
from shared_core.models.onnx_graph import OnnxGraph
from tests.bundles import feature, write

MODES = ["LEQ", "LT", "GT", "GTE", "EQ", "NEQ"]
NODE_FIELDS = "nodeids modes featureids values missing_value_tracks_true truenodeids falsenodeids"


class RandomTrees:
    """Makes trees as lists of nodes, each with the `NODE_FIELDS`. `numbers` are the thresholds."""

    def __init__(self, random, dtype, features, numbers):
        self.random, self.dtype, self.features = random, dtype, features
        self.numbers = np.append(random.normal(size=numbers), np.arange(20)).astype(dtype)

    def split(self):
        random = self.random
        mode = "BRANCH_" + random.choice(MODES, p=[0.22] * 4 + [0.06] * 2)
        return mode, random.integers(self.features), random.choice(self.numbers), random.integers(2)

    def nodes(self, children, splits):
        """Write a tree's nodes, the root first and the others shuffled."""
        count = 1 + len({child for pair in children.values() for child in pair})
        return [
            (node, *splits[node], *children[node]) if node in children else (node, "LEAF", *[0] * 5)
            for node in [0, *self.random.permutation(count - 1) + 1]
        ]

    def grown(self, splits, is_chain=False):
        leaves, children = [0], {}
        for _ in range(splits):
            parent = leaves.pop(-1 if is_chain else self.random.integers(len(leaves)))
            children[parent] = 2 * len(children) + 1, 2 * len(children) + 2
            leaves += children[parent]
        return self.nodes(children, {node: self.split() for node in children})

    def chain(self, splits):
        return self.grown(splits, is_chain=True)

    def symmetric(self, splits):
        """One split for each level, with some subtrees pruned."""
        level, children, tests = [0], {}, {}
        for _ in range(min(splits.bit_length(), 9)):
            parents, split = [n for n in level if self.random.random() < 0.95], self.split()
            for parent in parents:
                children[parent] = 2 * len(children) + 1, 2 * len(children) + 2
                tests[parent] = split
            level = [child for parent in parents for child in children[parent]]
        return self.nodes(children, tests)

    def with_sets(self, splits):
        """Each split is a set of categories, written as a chain of tests with one true child."""
        random, leaves, children, tests, count = self.random, [0], {}, {}, 1
        for _ in range(splits // 8):
            node, feature = leaves.pop(random.integers(len(leaves))), random.integers(self.features)
            yes, count, missing = count, count + 1, random.integers(2)
            for category in np.sort(random.permutation(20)[: random.integers(1, 16)]):
                children[node], tests[node] = (
                    (yes, count),
                    ("BRANCH_EQ", feature, category, missing),
                )
                node, count = count, count + 1
            leaves += [yes, node]
        return self.nodes(children, tests)

    def model(self, trees, outputs, shares_trees, leaf=None):
        nodes = [(3 * number, *node) for number, tree in enumerate(trees) for node in tree]
        weights = [
            (tree, node, output, (leaf or self.random.normal)())
            for tree, node, mode, *_ in nodes
            for output in (range(outputs) if shares_trees else [tree // 3 % outputs])
            if mode == "LEAF"
        ]
        names = [f"nodes_{name}" for name in f"treeids {NODE_FIELDS}".split()]
        names += [f"target_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
        columns = [*zip(*nodes, strict=True), *zip(*weights, strict=True)]
        attributes = dict(zip(names, map(list, columns), strict=True))
        for name in ("nodes_values", "target_weights"):
            numbers = np.array(attributes.pop(name), self.dtype)
            if self.dtype == np.float64:
                attributes[f"{name}_as_tensor"] = numpy_helper.from_array(numbers)
            else:
                attributes[name] = numbers.tolist()
        node = helper.make_node(
            "TreeEnsembleRegressor",
            ["x"],
            ["y"],
            domain="ai.onnx.ml",
            n_targets=outputs,
            **attributes,
        )
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        inputs = [helper.make_tensor_value_info("x", kind, [None, self.features])]
        outputs = [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)]
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3)]
        graph = helper.make_graph([node], "g", inputs, outputs)
        return helper.make_model(graph, opset_imports=opsets, ir_version=8)

    def rows(self, count):
        """Values at and next to the thresholds, with some missing or infinite."""
        adjacent = [np.nextafter(self.numbers, self.dtype(side)) for side in (-99, 99)]
        values = np.concatenate([self.numbers, *adjacent, np.tile(self.numbers[-20:], 9)])
        matrix = self.random.choice(values, (count, self.features))
        for special, share in ((np.nan, 0.1), (np.inf, 0.01), (-np.inf, 0.01)):
            matrix[self.random.random(matrix.shape) < share] = special
        return matrix


def open_graph(folder, model):
    graph = OnnxGraph(Folder(write(folder, onnx=model.SerializeToString())), "model.onnx", None)
    return graph, onnx_session.open_run(graph, onnx_session.CPU, 1, 0)


def classifier_bundle(folder, trees):
    """A bundle of three classes with rules and a gate, over a scaled number, gaps and a category.

    Returns its `folder`, and `records(count)`.
    """
    maker = RandomTrees(random := np.random.default_rng(0), np.float64, 6, 40)
    shapes = itertools.cycle([maker.grown, maker.with_sets])
    model = maker.model([next(shapes)(24) for _ in range(trees)], 3, False)
    model.graph.node[0].attribute.append(helper.make_attribute("post_transform", "SOFTMAX"))
    features = [
        feature("amount", mean=1, std=2),
        feature("age", optional=True),
        feature("shop", "category", values=list("abcdefghijkl"), encoding="ordinal"),
        feature("tier", "category", values=list("xyz")),
    ]
    write(
        folder,
        onnx=model.SerializeToString(),
        features=features,
        model={"classes": ["allow", "block", "review"]},
        cache={"mode": "off"},
        gate=[{"when": "confidence < 0.5", "action": "review"}],
        rules="""
            rule large { when: amount > 3 then: force block }
            rule shops { when: shop == "a" then: forbid allow }""",
    )

    def records(count):
        ages = np.where(random.random(count) < 0.2, None, random.normal(size=count))
        amounts = np.resize([0, 4, 1, -1, 2], count) + random.normal(0, 0.3, count)
        shops, tiers = (random.choice(list(names), count) for names in ("abcdefghijkl", "xyz"))
        columns = (column.tolist() for column in (amounts, ages, shops, tiers))
        names = [entry["name"] for entry in features]
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]

    return SimpleNamespace(folder=folder, records=records)
