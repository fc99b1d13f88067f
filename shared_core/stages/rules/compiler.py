"""Compiles a bundle's rules and gates: validates them, and orders them by their dependencies."""

import graphlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

from shared_core.api.errors import BundleError
from shared_core.bundle.manifest import ModelSection
from shared_core.stages.parse.fields import LARGEST, Field
from shared_core.stages.parse.vocabulary import UNLISTED
from shared_core.stages.rules import kernels
from shared_core.stages.rules.atoms import AtomCompiler
from shared_core.stages.rules.conditions import ConditionCompiler
from shared_core.stages.rules.graph import Condition, ConditionGraph, key_of
from shared_core.stages.rules.lists import Lists
from shared_core.stages.rules.region import MISSING, Region
from shared_core.stages.rules.spans import Span
from shared_core.stages.rules.tree import Constant, Rule, RuleError
from shared_core.stages.rules.values import Scope, Value, finite, type_of

SIGNALS = ("confidence", "margin", "logit_margin", "entropy")
"""The model signals that gates can read, in the arbiter's column order. Each `p.<class>` follows.
"""


@contextmanager
def errors_located_at(place: str) -> Iterator[None]:
    """Convert a `RuleError` to a `BundleError` that names the rule or gate at `place`."""
    try:
        yield
    except RuleError as error:
        raise BundleError(f"{place}: {error}") from None


def by_precedence(rules: Sequence[Rule]) -> list[int]:
    """Return the rules' indices, ordered by priority (highest first) and then by file order."""
    return sorted(range(len(rules)), key=lambda index: -rules[index].priority)


class Compiler:
    """Compiles rules, and then gates, to conditions over one shared graph."""

    def __init__(
        self, fields: Sequence[Field], lists: Lists, max_depth: int, spans: Sequence[Span]
    ) -> None:
        self._graph = ConditionGraph()
        self._scope = Scope(self._graph, fields, spans)
        atoms = AtomCompiler(self._scope, lists)
        self._conditions, self.unlisted_values = (
            ConditionCompiler(self._graph, atoms),
            atoms.unlisted,
        )
        self._max_depth = max_depth
        self.names, self.where = self._scope.names, self._conditions.where

    def rules(self, rules: Sequence[Rule]) -> list[Condition]:
        """Return each rule's condition. A `set` name is defined after all the rules that set it."""
        self._check_depth(rules)
        setters: dict[str, list[tuple[int, Constant]]] = defaultdict(list)
        for index in by_precedence(rules):
            for name, constant in rules[index].sets:
                if name in self._scope.names:
                    raise BundleError(f"{rules[index].place}: {name} is a feature; set a new name")
                setters[name].append((index, constant))

        compiled: dict[int, Condition] = {}
        for step in _dependency_order(rules, setters):
            with errors_located_at(
                rules[setters[step][-1][0] if isinstance(step, str) else step].place
            ):
                if isinstance(step, str):
                    self._define_set_name(
                        step, [(compiled[i], constant) for i, constant in setters[step]]
                    )
                else:
                    compiled[step] = self._conditions.compile(rules[step])
        return [compiled[index] for index in range(len(rules))]

    def unknown(self, rules: Sequence[Rule]) -> dict[Condition, list[int]]:
        """Return the conditions under which compiled rules are unknown, with their indices."""
        groups: dict[Hashable, tuple[Condition, list[int]]] = {}
        for index, rule in enumerate(rules):
            if rule.if_missing and (formula := self._conditions.unknown(rule.when)):
                groups.setdefault(key_of(formula), (Condition(formula), []))[1].append(index)
        return dict(groups.values())

    def unlisted(self, field: Field) -> Condition:
        """Return the condition that a category has an unlisted value."""
        operand = self._scope.names[field.name].operand
        return Condition(self._graph.test(operand, Region.codes([UNLISTED])))

    def missing(self, span: Span) -> Condition:
        """Return the condition that a window's total is missing."""
        return Condition(self._graph.test(self._scope.names[span.name].operand, MISSING))

    def is_between(self, slot: int, low: float, high: float) -> Condition:
        """Return the condition that a slot, which no name stands for, is within some bounds."""
        operand = self._graph.operand(kernels.FEATURE, (slot,), Region.between(-LARGEST, LARGEST))
        return Condition(self._graph.test(operand, Region.between(low, high)))

    def gates(self, gates: Sequence[Rule], model: ModelSection) -> list[Condition]:
        """Add the model's signals to the scope, and return each gate's condition."""
        self._check_depth(gates)
        if model.kind == "scores":
            signals = {f"score.{name}": Region.between(-LARGEST, LARGEST) for name in model.classes}
        else:
            upper_bounds = {"logit_margin": LARGEST, "entropy": LARGEST}
            names = [*SIGNALS, *(f"p.{name}" for name in model.classes)]
            signals = {name: Region.between(0, upper_bounds.get(name, 1)) for name in names}
        first_column = len(SIGNALS) + len(model.classes) - len(signals)
        clashes = self._scope.names.keys() & signals
        for index, (name, domain) in enumerate(signals.items(), first_column):
            operand = self._graph.operand(kernels.SIGNAL, (index,), domain)
            self._scope.names[name] = Value("number", name, operand)
        if model.kind == "scores" and len(signals) == 1:
            self._scope.names.setdefault("score", self._scope.names[name])
        conditions = []
        for gate in gates:
            with errors_located_at(gate.place):
                if ambiguous := clashes.intersection(gate.when.names()):
                    raise RuleError(
                        f"{min(ambiguous)} is the name of a model signal, and also of a feature "
                        "or a `set` name; rename the feature or the `set` name"
                    )
                conditions.append(self._conditions.compile(gate))
        return conditions

    def _define_set_name(self, name: str, choices: list[tuple[Condition, Constant]]) -> None:
        kinds = sorted({type_of(constant) for _, constant in choices})
        if len(kinds) > 1:
            raise RuleError(f"{name} is set to a {kinds[0]} and to a {kinds[1]}; keep to one type")
        strings = dict.fromkeys(c for _, c in choices if isinstance(c, str))
        codes = {string: code for code, string in enumerate(strings)}
        operand = self._graph.pick(
            [(when, codes[c] if isinstance(c, str) else finite(c)) for when, c in choices]
        )
        self._scope.names[name] = Value(
            kinds[0], name, operand, codes=codes or None, can_be_unset=True
        )

    def _check_depth(self, rules: Sequence[Rule]) -> None:
        for rule in rules:
            if rule.when.depth > self._max_depth:
                raise BundleError(
                    f"{rule.place}: the condition nests {rule.when.depth} deep, past the limit of "
                    f"{self._max_depth} (max_condition_depth); split it with `set`"
                )


def _dependency_order(
    rules: Sequence[Rule], setters: dict[str, list[tuple[int, Constant]]]
) -> list[int | str]:
    """Sort rules (as indices) and `set` names so that each comes after its dependencies."""
    sorter: graphlib.TopologicalSorter[int | str] = graphlib.TopologicalSorter()
    for index, rule in enumerate(rules):
        sorter.add(index, *(name for name in rule.when.names() if name in setters))
    for name, choices in setters.items():
        sorter.add(name, *(index for index, _ in choices))
    try:
        return list(sorter.static_order())
    except graphlib.CycleError as error:
        cycle = [rules[step] for step in error.args[1][1:] if isinstance(step, int)]
        path = " -> ".join(rule.name for rule in [*cycle, cycle[0]])
        raise BundleError(
            f"{cycle[0].place}: it depends on its own `set` ({path}); break the cycle"
        ) from None
