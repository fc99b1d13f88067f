"""From a condition in three-valued logic to a formula in two.

A rule with `if_missing: skip` matches where its condition is true, and one with `if_missing: match`
where it is not false. Once every `!` has been pushed down to the atoms, that is the same as taking
each unknown atom as false in the first case and as true in the second.
"""

from shared_core.stages.rules.atoms import Atoms
from shared_core.stages.rules.graph import Condition, ConditionGraph, Formula
from shared_core.stages.rules.region import MISSING, NUMBERS
from shared_core.stages.rules.tree import Node, Rule, RuleError
from shared_core.stages.rules.values import DIVISION


class Conditions:
    """Compiles the `when` of rules and gates into one graph."""

    def __init__(self, graph: ConditionGraph, atoms: Atoms) -> None:
        self._graph = graph
        self._atoms = atoms

    def compile(self, rule: Rule) -> Condition:
        formula, unknown_if = self._lower(rule.when, True, rule.if_missing == "match")
        if unknown_if and rule.if_missing is None:
            reasons = (
                "a divisor is zero" if name == DIVISION else f"{name} is missing"
                for name in sorted(unknown_if)
            )
            raise RuleError(
                f"its result is unknown when {' or '.join(reasons)}; "
                'say what happens then, with if_missing set to "match" or "skip"'
            )
        return Condition(formula)

    def where(self, node: Node, is_true: bool) -> Condition:
        """Where part of a condition is known to be true, or known to be false."""
        return Condition(self._lower(node, is_true, False)[0])

    def _lower(self, node: Node, wanted: bool, unknown: bool) -> tuple[Formula, set[str]]:
        """Where `node` is `wanted`, or is unknown if `unknown`; and what can make it unknown."""
        if node.op == "!":
            return self._lower(node.args[0], not wanted, unknown)
        if node.op == "!=":
            return self._lower(Node("==", node.args), not wanted, unknown)
        if node.op in ("&&", "||"):
            parts = [self._lower(arg, wanted, unknown) for arg in node.args]
            join = self._graph.all_of if (node.op == "&&") == wanted else self._graph.any_of
            unknown_if = set().union(*(reasons for _, reasons in parts)) - _guarded(node)
            return join(formula for formula, _ in parts), unknown_if

        atom = self._atoms.make(node)
        region = atom.region if wanted else atom.region.opposite()
        region = region.with_missing(unknown if atom.unknown_if else atom.region.missing == wanted)
        tests = [self._graph.test(atom.operand, region)]
        tests += [self._graph.test(name, NUMBERS if wanted else MISSING) for name in atom.needs_set]
        return (self._graph.all_of if wanted else self._graph.any_of)(tests), set(atom.unknown_if)


def _guarded(node: Node) -> set[str]:
    """The names whose absence settles `node`: `!missing(x) && ...` and `missing(x) || ...`."""
    guards = node.args if node.op == "||" else [a.args[0] for a in node.args if a.op == "!"]
    return {guard.args[0].value for guard in guards if guard.op == "missing()"}
