"""Lowers a condition in three-valued logic (true, false, unknown) to a two-valued formula.

A rule with `if_missing: skip` matches when its condition is true, and one with `if_missing: match`
matches when it is not false. Once every `!` has been pushed down to the atoms, this is the same as
treating each unknown atom as false in the first case and as true in the second.
"""

from collections.abc import Mapping
from itertools import starmap

from shared_core.stages.rules.atoms import AtomCompiler
from shared_core.stages.rules.graph import NEVER, Condition, ConditionGraph, Formula, Operand
from shared_core.stages.rules.kernels import PROBE
from shared_core.stages.rules.probes import TableValue
from shared_core.stages.rules.region import MISSING, NUMBERS, Region
from shared_core.stages.rules.tree import Node, Rule, RuleError
from shared_core.stages.rules.values import DIVISION


class ConditionCompiler:
    """Compiles the `when` of rules and gates into one graph."""

    def __init__(
        self, graph: ConditionGraph, atoms: AtomCompiler, live_tests: Mapping[Node, Operand]
    ) -> None:
        self._live_tests = live_tests
        self._graph = graph
        self._atoms = atoms

    def compile(self, rule: Rule) -> Condition:
        """Compile a rule's `when`. Raises `RuleError` if it needs an `if_missing` and has none."""
        formula, unknown_if = self._lower(rule.when, True, rule.if_missing == "match")
        if unknown_if and rule.if_missing is None:
            reasons = map(_describe_absence, sorted(unknown_if))
            raise RuleError(
                f"its result is unknown when {' or '.join(reasons)}; "
                'say what happens then, with if_missing set to "match" or "skip"'
            )
        return Condition(formula)

    def where(self, node: Node, is_true: bool) -> Condition:
        """Return the condition that `node` is known to be true, or known to be false."""
        return Condition(self._lower(node, is_true, False)[0])

    def unknown_if(self, node: Node) -> set[str]:
        """Return what can make `node` unknown, as `Value.unknown_if` does."""
        return self._lower(node, True, False)[1]

    def unknown(self, node: Node) -> Formula:
        """Return the formula for "`node` is unknown", which is that it may be true or false."""
        may_be_true, unknown_if = self._lower(node, True, True)
        if not unknown_if:
            return NEVER
        graph = self._graph
        terms = graph.all_of([may_be_true, self._lower(node, False, True)[0]])
        return graph.any_of(graph.all_of(starmap(self._on_source, t.items())) for t in terms)

    def _on_source(self, operand: Operand, region: Region) -> Formula:
        """Turn "this probe is missing" into "its field is missing", which many rules can share."""
        is_on_source = operand.op == PROBE and len(operand.args) == 2 and region == MISSING
        has_own_gaps = is_on_source and isinstance(operand.args[0], TableValue)
        if is_on_source and not has_own_gaps and operand.args[1].domain.missing:
            operand = operand.args[1]
        return ({operand: region},)

    def _lower(self, node: Node, expected: bool, match_unknown: bool) -> tuple[Formula, set[str]]:
        """Return a formula for "`node` equals `expected`", and the names that can make it unknown.

        If `match_unknown` is set, the formula also holds when `node` is unknown.
        """
        if node.op == "!":
            return self._lower(node.args[0], not expected, match_unknown)
        if node.op == "!=":
            return self._lower(Node("==", node.args), not expected, match_unknown)
        if node.op in ("&&", "||"):
            parts = [self._lower(arg, expected, match_unknown) for arg in node.args]
            join = self._graph.all_of if (node.op == "&&") == expected else self._graph.any_of
            unknown_if = set().union(*(reasons for _, reasons in parts)) - _guarded_names(node)
            return join(formula for formula, _ in parts), unknown_if

        atom = self._atoms.make(node)
        region = atom.region if expected else atom.region.opposite()
        region = region.with_missing(
            match_unknown if atom.unknown_if else atom.region.missing == expected
        )
        tests = [self._graph.test(atom.operand, region)]
        tests += [
            self._graph.test(name, NUMBERS if expected else MISSING)
            for name in atom.required_set_names
        ]
        formula = (self._graph.all_of if expected else self._graph.any_of)(tests)
        if self._live_tests and node in self._live_tests:  # the file matches, or a live entry does
            is_live = self._graph.test(self._live_tests[node], Region.codes([expected]))
            formula = (self._graph.any_of if expected else self._graph.all_of)([formula, is_live])
        return formula, set(atom.unknown_if)


def _describe_absence(name: str) -> str:
    if name == DIVISION:
        return "a divisor is zero"
    return f"{name} lacks the key" if name.startswith("@") else f"{name} is missing"


def _guarded_names(node: Node) -> set[str]:
    """Return the names whose absence decides `node`: `!missing(x) && ...`, `missing(x) || ...`."""
    guards = node.args if node.op == "||" else [a.args[0] for a in node.args if a.op == "!"]
    return {guard.args[0].value for guard in guards if guard.op == "missing()"}
