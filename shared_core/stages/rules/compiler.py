"""Compiles a bundle's rules and gates: validates them, and orders them by their dependencies."""

import graphlib
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import partial

from shared_core.bundle.manifest import ModelSection
from shared_core.stages.parse.fields import LARGEST, Field
from shared_core.stages.parse.vocabulary import UNLISTED
from shared_core.stages.rules import functions, kernels
from shared_core.stages.rules.atoms import AtomCompiler
from shared_core.stages.rules.conditions import ConditionCompiler
from shared_core.stages.rules.graph import ALWAYS, NEVER, Condition, ConditionGraph, Operand, key_of
from shared_core.stages.rules.lists import Lists
from shared_core.stages.rules.live_slots import LiveSlots
from shared_core.stages.rules.problems import Problems
from shared_core.stages.rules.region import MISSING, Region
from shared_core.stages.rules.spans import Span, WindowSlots
from shared_core.stages.rules.tree import Constant, Rule, RuleError
from shared_core.stages.rules.values import Scope, Value, finite, type_of

SIGNALS = ("confidence", "margin", "logit_margin", "entropy")
"""The model signals that gates can read, in the arbiter's column order. Each `p.<class>` follows.
"""


TRUNCATED = "truncated"
"""The one flag that is known only once the model has run. It is a signal, after the scores."""


def by_precedence(rules: Sequence[Rule]) -> list[int]:
    """Return the rules' indices, ordered by priority (highest first) and then by file order."""
    return sorted(range(len(rules)), key=lambda index: -rules[index].priority)


class Compiler:
    """Compiles rules, and then gates, to conditions over one shared graph."""

    def __init__(
        self,
        fields: Sequence[Field],
        lists: Lists,
        max_depth: int,
        spans: Sequence[Span],
        live: LiveSlots | None = None,
    ) -> None:
        self._graph = ConditionGraph()
        self._scope = Scope(self._graph, fields, spans, partial(functions.call, lists))
        self._atoms = AtomCompiler(self._scope, lists)
        self._live = live
        self.live_tests = {n: self._bool_at(s) for n, s in live.tests.items()} if live else {}
        """For each test of a live list, whether a live entry matches."""
        self._conditions = ConditionCompiler(self._graph, self._atoms, self.live_tests)
        self._fields, self._spans, self._features = fields, spans, dict(self._scope.names)
        self.flags_read: list[str] = []
        self._flagged_by: dict[str, list[Condition]] = defaultdict(list)
        self.unlisted_values, self.calls = self._atoms.unlisted, self._scope.calls
        self._max_depth = max_depth
        self.names, self.where = self._scope.names, self._conditions.where
        self.unknown_if = self._conditions.unknown_if

    def rules(self, rules: Sequence[Rule]) -> list[Condition]:
        """Return each rule's condition. A `set` name is defined after all the rules that set it.

        Raises:
            BundleError: With every rule's mistake. Gates can still be checked afterwards.
        """
        problems = Problems()
        self._atoms.expect(rule.when for rule in rules)
        setters: dict[str, list[tuple[int, Constant]]] = defaultdict(list)
        for index in by_precedence(rules):
            for name, constant in rules[index].sets:
                if name in self._scope.names:
                    place = rules[index].place
                    problems.messages.append(f"{place}: {name} is a feature; set a new name")
                else:
                    setters[name].append((index, constant))

        never = Condition(NEVER)
        compiled, live = [never] * len(rules), [never] * len(rules)
        for step in _dependency_order(rules, setters, problems):
            if isinstance(step, str):
                with problems.collected(rules[setters[step][-1][0]].place):
                    self._define_set_name(step, [(live[i], value) for i, value in setters[step]])
            elif all(name in self.names for name in rules[step].when.names() if name in setters):
                with problems.collected(rules[step].place):
                    compiled[step] = self._compile(rules[step])
                    live[step] = never if rules[step].is_shadow else compiled[step]
        for rule, condition in zip(rules, live, strict=True):
            for flag in rule.flags:
                self._flagged_by[flag].append(condition)
        problems.raise_any()
        return compiled

    def unknown(self, rules: Sequence[Rule]) -> dict[Condition, list[int]]:
        """Return the conditions under which compiled rules are unknown, with their indices."""
        groups: dict[Hashable, tuple[Condition, list[int]]] = {}
        for index, rule in enumerate(rules):
            if rule.if_missing and (formula := self._conditions.unknown(rule.when)):
                groups.setdefault(key_of(formula), (Condition(formula), []))[1].append(index)
        return dict(groups.values())

    def built_in_flags(self) -> dict[str, Condition]:
        """Return the conditions of the flags for unlisted values, live lists and windows."""

        def test(name: str, region: Region) -> Condition:
            return Condition(self._graph.test(self._features[name].operand, region))

        def is_between(slot: int, low: float, high: float) -> Condition:
            domain = Region.between(-LARGEST, LARGEST)
            operand = self._graph.operand(kernels.FEATURE, (slot,), domain)
            return Condition(self._graph.test(operand, Region.between(low, high)))

        unlisted = Region.codes([UNLISTED])
        flags = {f"unlisted:{f.name}": test(f.name, unlisted) for f in self._fields if f.listed}
        if live := self._live:
            is_unread = self._graph.test(self._bool_at(live.unread), Region.codes([1]))
            flags |= {f"incomplete:@{name}": Condition(is_unread) for name in live.lists}
        if not self._spans:
            return flags
        slots = WindowSlots.after(self._spans)
        for span in self._spans:
            flags[f"missing:{span.name}"] = test(span.name, MISSING)
            within = -LARGEST, math.nextafter(span.seconds, 0)
            flags[f"incomplete:{span.name}"] = is_between(slots.since_loss, *within)
        return flags | {"reused_id": is_between(slots.reused_id, 1, 1)}

    def gates(self, gates: Sequence[Rule], model: ModelSection) -> list[Condition]:
        """Add the model's signals and the flags to the scope, and return each gate's condition."""
        self._atoms.expect(gate.when for gate in gates)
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
        self._define_flags({n for gate in gates for n in gate.when.names()}, len(model.classes))
        conditions, problems = [], Problems()
        for gate in gates:
            with problems.collected(gate.place):
                if ambiguous := clashes.intersection(gate.when.names()):
                    raise RuleError(
                        f"{min(ambiguous)} is the name of a model signal, and also of a feature "
                        "or a `set` name; rename the feature or the `set` name"
                    )
                conditions.append(self._compile(gate))
        problems.raise_any()
        return conditions

    def _bool_at(self, slot: int) -> Operand:
        return self._graph.operand(kernels.FEATURE, (slot,), Region.codes([0, 1]))

    def _define_flags(self, wanted: set[str], class_count: int) -> None:
        """Define the wanted flags as bools, unless something else has their name."""
        wanted -= self.names.keys()
        built_in = {flag: [condition] for flag, condition in self.built_in_flags().items()}
        for flag, conditions in (self._flagged_by | built_in).items():
            if flag in wanted:
                choices = [*((when, 1.0) for when in conditions), (Condition(ALWAYS), 0.0)]
                self.names[flag] = Value("bool", flag, self._graph.pick(choices))
        column, domain = len(SIGNALS) + class_count, Region.codes([0, 1])
        truncated = self._graph.operand(kernels.SIGNAL, (column,), domain)
        if TRUNCATED in wanted or TRUNCATED not in self.names:
            self.names[TRUNCATED] = Value("bool", TRUNCATED, truncated)
        self.flags_read += sorted(wanted & self.names.keys())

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

    def _compile(self, rule: Rule) -> Condition:
        if rule.when.depth > self._max_depth:
            raise RuleError(
                f"the condition nests {rule.when.depth} deep, past the limit of "
                f"{self._max_depth} (max_condition_depth); split it with `set`"
            )
        return self._conditions.compile(rule)


def _dependency_order(
    rules: Sequence[Rule], setters: Mapping[str, list[tuple[int, Constant]]], problems: Problems
) -> list[int | str]:
    """Sort rules (as indices) and `set` names so that each comes after its dependencies.

    Whatever depends on a cycle is left out.
    """
    sorter: graphlib.TopologicalSorter[int | str] = graphlib.TopologicalSorter()
    for index, rule in enumerate(rules):
        sorter.add(index, *(name for name in rule.when.names() if name in setters))
    for name, choices in setters.items():
        sorter.add(name, *(index for index, _ in choices))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = [rules[step] for step in error.args[1][1:] if isinstance(step, int)]
        path = " -> ".join(rule.name for rule in [*cycle, cycle[0]])
        problems.messages.append(
            f"{cycle[0].place}: it depends on its own `set` ({path}); break the cycle"
        )
    order: list[int | str] = []
    while ready := sorter.get_ready():
        order += ready
        sorter.done(*ready)
    return order
