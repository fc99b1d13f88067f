"""Compiling a bundle's rules and gates: their checks, and the order to decide them in."""

import graphlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from shared_core.api.errors import BundleError
from shared_core.bundle.manifest import ModelSection
from shared_core.stages.parse.fields import LARGEST, Field
from shared_core.stages.parse.vocabulary import UNLISTED
from shared_core.stages.rules import kernels
from shared_core.stages.rules.atoms import Atoms
from shared_core.stages.rules.conditions import Conditions
from shared_core.stages.rules.graph import Condition, ConditionGraph
from shared_core.stages.rules.lists import Lists
from shared_core.stages.rules.region import MISSING, Region
from shared_core.stages.rules.spans import Span
from shared_core.stages.rules.tree import Constant, Rule, RuleError
from shared_core.stages.rules.values import Scope, Value, finite, type_of

SIGNALS = ("confidence", "margin", "logit_margin", "entropy")
"""What gates read of the model's answer, in the arbiter's order. Each `p.<class>` follows."""


@contextmanager
def blame(place: str) -> Iterator[None]:
    """Report a mistake with the rule or gate that it is in."""
    try:
        yield
    except RuleError as error:
        raise BundleError(f"{place}: {error}") from None


def by_precedence(rules: Sequence[Rule]) -> list[int]:
    """The rules' indices: by priority, highest first, then in file order."""
    return sorted(range(len(rules)), key=lambda index: -rules[index].priority)


class Compiler:
    """Turns rules, and then gates, into conditions over one graph."""

    def __init__(
        self, fields: Sequence[Field], lists: Lists, max_depth: int, spans: Sequence[Span]
    ) -> None:
        self._graph = ConditionGraph()
        self._scope = Scope(self._graph, fields, spans)
        atoms = Atoms(self._scope, lists)
        self._conditions, self.unlisted_values = Conditions(self._graph, atoms), atoms.unlisted
        self._max_depth = max_depth
        self.names, self.where = self._scope.names, self._conditions.where

    def rules(self, rules: Sequence[Rule]) -> list[Condition]:
        """Each rule's condition. A name is defined once all the rules that set it are compiled."""
        self._check_depth(rules)
        setters: dict[str, list[tuple[int, Constant]]] = defaultdict(list)
        for index in by_precedence(rules):
            for name, constant in rules[index].sets:
                if name in self._scope.names:
                    raise BundleError(f"{rules[index].place}: {name} is a feature; set a new name")
                setters[name].append((index, constant))

        compiled: dict[int, Condition] = {}
        for step in _order(rules, setters):
            with blame(rules[setters[step][-1][0] if isinstance(step, str) else step].place):
                if isinstance(step, str):
                    self._define(step, [(compiled[i], constant) for i, constant in setters[step]])
                else:
                    compiled[step] = self._conditions.compile(rules[step])
        return [compiled[index] for index in range(len(rules))]

    def unlisted(self, field: Field) -> Condition:
        operand = self._scope.names[field.name].operand
        return Condition(self._graph.test(operand, Region.codes([UNLISTED])))

    def missing(self, span: Span) -> Condition:
        return Condition(self._graph.test(self._scope.names[span.name].operand, MISSING))

    def gates(self, gates: Sequence[Rule], model: ModelSection) -> list[Condition]:
        self._check_depth(gates)
        if model.kind == "scores":
            signals = {f"score.{name}": Region.between(-LARGEST, LARGEST) for name in model.classes}
        else:
            tops = {"logit_margin": LARGEST, "entropy": LARGEST}
            names = [*SIGNALS, *(f"p.{name}" for name in model.classes)]
            signals = {name: Region.between(0, tops.get(name, 1)) for name in names}
        first = len(SIGNALS) + len(model.classes) - len(signals)
        clashes = self._scope.names.keys() & signals
        for index, (name, domain) in enumerate(signals.items(), first):
            operand = self._graph.operand(kernels.SIGNAL, (index,), domain)
            self._scope.names[name] = Value("number", name, operand)
        if model.kind == "scores" and len(signals) == 1:
            self._scope.names.setdefault("score", self._scope.names[name])
        conditions = []
        for gate in gates:
            with blame(gate.place):
                if both := clashes.intersection(gate.when.names()):
                    raise RuleError(f"{min(both)} is both your name and the model's; rename yours")
                conditions.append(self._conditions.compile(gate))
        return conditions

    def _define(self, name: str, choices: list[tuple[Condition, Constant]]) -> None:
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


def _order(
    rules: Sequence[Rule], setters: dict[str, list[tuple[int, Constant]]]
) -> list[int | str]:
    """Rules (by index) and set names, each after those that it depends on."""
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
