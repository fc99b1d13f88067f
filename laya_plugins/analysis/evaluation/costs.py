"""`costs.toml`: what each action costs for each true class."""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from laya_plugins.analysis.evaluation.labels import class_index
from laya_plugins.analysis.evaluation.sources import Decided
from laya_plugins.errors import UsageError
from laya_plugins.io.toml import read_toml
from shared_core.api.errors import show, suggest
from shared_core.toolkit.batches import Matrix
from shared_core.toolkit.pipelines import Pipeline
from shared_core.toolkit.rules import Node, RuleError, formatter, parse_condition

_OPERATORS: dict[str, Any] = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide}
_OPERATORS |= {"min()": np.minimum, "max()": np.maximum, "abs()": np.abs}

Expression = Callable[[Matrix], Any]


class Costs:
    """Computes what each of `actions` would cost for a record.

    Raises:
        UsageError: The file is not a valid table of costs for this bundle.
    """

    def __init__(self, path: Path, pipeline: Pipeline, actions: Sequence[str]) -> None:
        self._width, self.names = len(actions) + 1, set[str]()
        self.unknown = 0
        """How many records had a cost that could not be computed."""
        numbers = (f for f in pipeline.all_fields if f.type in ("number", "bool") or f.is_window)
        self._slots = {field.name: field.slot for field in numbers}
        self._cells: dict[tuple[int, int], Expression] = {}
        for action, table in read_toml(path).items():
            if action not in actions:
                raise UsageError(f"{path}: {action!r} is not an action; {suggest(action, actions)}")
            if not isinstance(table, dict):
                raise UsageError(f"{path}: write [{action}], and below it a cost for each class")
            for label, value in table.items():
                place = f"{path}: [{action}] {label}"
                cell = actions.index(action), class_index(label, place, pipeline.manifest.model)
                if cell in self._cells:
                    raise UsageError(f"{place}: this class already has a cost; remove one")
                try:
                    self._cells[cell] = self._read(value)
                except RuleError as error:
                    raise UsageError(f"{place}: {error}") from None
        if not self._cells:
            raise UsageError(f"{path} has no costs; write a table for each action, such as [allow]")

    def _read(self, value: Any) -> Expression:
        if isinstance(value, str):
            return self._compile(parse_condition(value))
        if type(value) not in (int, float) or not math.isfinite(value):
            raise RuleError(
                f'{show(value)} is not a cost; give a number, or a text like "amount + 5"'
            )
        return lambda _: value

    def _compile(self, node: Node) -> Expression:
        if node.op == "constant" and not isinstance(node.value, str | bool):
            return lambda _: node.value
        if node.op == "name":
            if (slot := self._slots.get(node.value)) is None:
                hint = suggest(node.value, self._slots)
                raise RuleError(f"{node.value!r} is not a numeric feature of the bundle; {hint}")
            self.names.add(node.value)
            return lambda values: values[:, slot]
        operator = _OPERATORS.get(node.op)
        if not operator or min(len(node.args), 2) != operator.nin:
            raise RuleError(
                f"{formatter.condition(node)} is not a number; a cost can use numbers, features, "
                "+ - * /, min, max and abs"
            )
        operands = list(map(self._compile, node.args))
        if operator.nin == 1:
            return lambda values: operator(operands[0](values))
        return lambda values: functools.reduce(operator, [read(values) for read in operands])

    def of(self, part: Decided) -> Matrix:
        """Return `[records, actions + 1]` costs. The last column, for no action, is 0.

        A record costs nothing if it has no label, or if one of its costs cannot be computed.
        """
        costs = np.zeros((len(part.truth), self._width))
        with np.errstate(all="ignore"):
            for (action, label), expression in self._cells.items():
                rows = part.truth == label
                costs[rows, action] = expression(part.batch.values[rows])
        is_unknown = ~np.isfinite(costs).all(axis=1)
        costs[is_unknown] = 0
        self.unknown += int(is_unknown.sum())
        return costs
