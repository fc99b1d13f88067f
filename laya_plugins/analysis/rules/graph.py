"""Drawing the rules' compiled AND-OR graph in Graphviz DOT. A shared test is drawn once."""

import shutil
import subprocess
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from laya_plugins.analysis.rules.labels import NodeLabels
from laya_plugins.errors import UsageError
from shared_core.toolkit.batches import INVALID, LEARNED, MODEL, Batch
from shared_core.toolkit.pipelines import Pipeline
from shared_core.toolkit.rules import (
    Condition,
    Operand,
    Region,
    RuleProgram,
    Term,
    Value,
    formatter,
    kernels,
)

_HEAD = """digraph rules {
  rankdir=LR
  node [fontname="sans-serif" fontsize=11 style=filled fillcolor=white color="#8794a3"]
  edge [fontname="sans-serif" fontsize=9 color="#8794a3" arrowsize=0.6]
"""
_HIGHLIGHT = 'color="#1f63b0"'
_TEST, _JOIN = 'shape=box style="filled,rounded"', "shape=circle margin=0.02 fontsize=9"
_RULE, _GATE = "shape=box penwidth=2", "shape=hexagon penwidth=2"


class _Node(NamedTuple):
    label: str
    style: str
    condition: Condition
    sources: tuple[int, ...]


class DotGraph:
    """The graph of a bundle's rules and gates, with optional counts of the records that matched."""

    def __init__(self, pipeline: Pipeline) -> None:
        policy, compiler = pipeline.policy, pipeline.policy.new_compiler()
        rules, gates = policy.written_rules, policy.written_gates
        conditions = compiler.rules(rules)
        names = list(compiler.names.values())
        conditions += compiler.gates(gates, pipeline.manifest.model)
        names += [
            Value("bool", f"live entry: {formatter.condition(test)}", operand)
            for test, operand in compiler.live_tests.items()
        ]
        self._labels = NodeLabels(
            [*compiler.calls.values(), *names, *compiler.names.values()], policy.lists
        )
        titles = [rule.name for rule in rules] + policy.gate_names
        self._titles = {
            condition: (f"{title}\n{formatter.summary(rule)}", _GATE if rule.is_gate else _RULE)
            for title, rule, condition in zip(titles, [*rules, *gates], conditions, strict=True)
        }
        self._nodes: list[_Node] = []
        self._node_ids: dict[Hashable, int] = {}
        for condition in sorted(conditions[: len(rules)], key=lambda condition: condition.stage):
            self._add_condition(condition)
        self._first_gate_node = len(self._nodes)
        for condition in conditions[len(rules) :]:
            self._add_condition(condition)
        self._counts = np.zeros(len(self._nodes), np.int64)
        self.records = 0

    def count(self, batches: Iterable[Batch]) -> None:
        """Count the decided records that satisfy each node. Gates count only scored records."""
        program = RuleProgram([Condition(node.condition.terms) for node in self._nodes])
        for batch in batches:
            state = batch.outcome["state"]
            holds = program.holds(batch)[:, : len(self._nodes)]
            holds[(state < MODEL) | (state > LEARNED), self._first_gate_node :] = False
            self._counts += holds[state != INVALID].sum(axis=0)
            self.records += int((state != INVALID).sum())

    def dot(self) -> str:
        """Return the DOT source, with the nodes that matched a counted record highlighted."""
        lines = [_HEAD]
        for number, node in enumerate(self._nodes):
            label, count = node.label, self._counts[number]
            if self.records > 1 and node.style in (_RULE, _GATE):
                label += f"\n{count:,} of {self.records:,} records"
            highlight = f' {_HIGHLIGHT} fillcolor="#dcebfb"' if count else ""
            lines.append(f"  n{number} [label={_quoted(label)} {node.style}{highlight}]\n")
            lines += [
                f"  n{source} -> n{number} [{self._edge(source)}]\n" for source in node.sources
            ]
        return "".join([*lines, "}\n"])

    def _edge(self, source: int) -> str:
        if not self._counts[source]:
            return "style=dashed" if self.records else ""
        share = self._counts[source] / self.records
        weight = f'label="{share:.1%}" penwidth={1 + 4 * share:.2f}'
        return f"{_HIGHLIGHT} {weight if self.records > 1 else 'penwidth=2.5'}"

    def _add(self, key: Hashable, node: _Node) -> int:
        if key not in self._node_ids:
            self._node_ids[key] = len(self._nodes)
            self._nodes.append(node)
        return self._node_ids[key]

    def _add_condition(self, condition: Condition) -> int:
        if condition in self._node_ids:
            return self._node_ids[condition]
        sources = tuple(map(self._add_term, condition.terms))
        if len(sources) != 1:
            node = _Node("OR" if sources else "never", _JOIN, condition, sources)
            sources = (self._add(frozenset(sources), node),)
        if condition not in self._titles:
            return sources[0]
        return self._add(condition, _Node(*self._titles[condition], condition, sources))

    def _add_term(self, term: Term) -> int:
        sources = tuple(self._add_test(*test) for test in term.items())
        if len(sources) == 1:
            return sources[0]
        node = _Node("AND" if sources else "always", _JOIN, Condition([term]), sources)
        return self._add(("AND", frozenset(sources)), node)

    def _add_test(self, operand: Operand, region: Region) -> int:
        if (operand, region) in self._node_ids:
            return self._node_ids[operand, region]
        sources = tuple(dict.fromkeys(map(self._add_condition, _setters(operand))))
        if operand.op == kernels.PICK and not self._labels.is_named(operand):
            return sources[0]  # a subcondition that is evaluated in an earlier stage
        label = self._labels.test(operand, region)
        return self._add(
            (operand, region), _Node(label, _TEST, Condition([{operand: region}]), sources)
        )


def _setters(operand: Operand) -> list[Condition]:
    """Return the conditions that determine an operand's value, such as those of `set` rules."""
    if operand.op == kernels.PICK:
        return [condition for condition, _ in operand.args if all(condition.terms)]
    return [setter for arg in operand.args if isinstance(arg, Operand) for setter in _setters(arg)]


def _quoted(label: str) -> str:
    """Shorten and quote a label. Graphviz interprets both backslashes and HTML entities in it."""
    lines = (line if len(line) <= 120 else f"{line[:117]}..." for line in label.split("\n"))
    text = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in "\n".join(lines))
    for special, escape in (("\\", "\\\\"), ('"', '\\"'), ("&", "&amp;"), ("\n", "\\n")):
        text = text.replace(special, escape)
    return f'"{text}"'


def as_svg(dot: str) -> bytes:
    """Render DOT source as SVG. Raises `UsageError` if Graphviz is missing or fails."""
    if not shutil.which("dot"):
        raise UsageError("SVG needs Graphviz's `dot` on PATH; install it, or write a .dot file")
    process = subprocess.run(["dot", "-Tsvg"], input=dot.encode(), capture_output=True)
    if process.returncode:
        raise UsageError(f"Graphviz failed: {process.stderr.decode(errors='replace')[-500:]}")
    return process.stdout
