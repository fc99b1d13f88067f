"""The value of each part of each condition, worked out by the kernels that decide."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shared_core.api.explanation import Check, Verdict
from shared_core.stages.batch import Batch
from shared_core.stages.rules import formatter
from shared_core.stages.rules.compiler import Compiler
from shared_core.stages.rules.program import RuleProgram, unpack
from shared_core.stages.rules.tree import Node, Rule

_HEADS = {"&&": "all of", "||": "any of", "!": "not"}


def _has_parts(node: Node) -> bool:
    return _has_parts(node.args[0]) if node.op == "!" else node.op in _HEADS


def leaves(node: Node) -> Iterator[Node]:
    if not _has_parts(node):
        yield node
        return
    for arg in node.args:
        yield from leaves(arg)


class Checks:
    """For some rules or gates. `compiler` has just compiled them."""

    def __init__(self, compiler: Compiler, rules: Sequence[Rule], names: Sequence[str]) -> None:
        self._rules, self._names = rules, names
        nodes = [leaf for rule in rules for leaf in leaves(rule.when)]
        self._program = RuleProgram(
            [compiler.where(n, is_) for n in nodes for is_ in (True, False)]
        )
        self._count = len(nodes)

    def verdicts(self, batch: Batch, matched: Any, values: Mapping[str, Any]) -> list[Verdict]:
        """Of a batch of one, whose bits for these rules are `matched`."""
        pairs = self._program.holds(batch)[0, : 2 * self._count].reshape(-1, 2).tolist()
        results = iter([is_true if is_true or is_false else None for is_true, is_false in pairs])
        rows = zip(self._names, self._rules, unpack(matched)[0].tolist(), strict=False)
        return [
            Verdict(name, bit, _check(r.when, results, values), r.if_missing, formatter.effects(r))
            for name, r, bit in rows
        ]


def _check(node: Node, results: Iterator[bool | None], values: Mapping[str, Any]) -> Check:
    if not _has_parts(node):
        read = {name: values.get(name) for name in node.names()}
        return Check(formatter.condition(node), next(results), read)
    parts = tuple(_check(arg, results, values) for arg in node.args)
    found, settles = [part.result for part in parts], node.op == "||"
    if node.op == "!":
        result = None if found[0] is None else not found[0]
    else:
        result = settles if settles in found else None if None in found else not settles
    return Check(_HEADS[node.op], result, parts=parts)
