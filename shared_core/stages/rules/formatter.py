"""Formats rules as canonical text, for explanations and for digests that ignore layout."""

import json
import re

from shared_core.bundle.features import seconds_in
from shared_core.stages.rules.tree import WINDOW, Constant, Duration, Node, Rule

_PRECEDENCE = {"||": 1, "&&": 2, "!": 3, "+": 5, "-": 5, "*": 6, "/": 6}
_PRECEDENCE |= dict.fromkeys(("==", "!=", "<", "<=", ">", ">=", "in"), 4)
_MAX_PRECEDENCE = 7
_BARE_NAME = re.compile(r"(?!(?:true|false|in|not)\Z)[^\W\d][\w.]*\Z")


def constant(value: Constant) -> str:
    """Format a constant as a literal, without `.0` on a whole number."""
    if isinstance(value, Duration) and value.is_integer() and 0 < abs(value) < 1e9:
        unit = next(unit for unit in "dhms" if value % seconds_in(f"1{unit}") == 0)
        return f"{value / seconds_in(f'1{unit}'):.0f}{unit}"
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 1e15
    return json.dumps(int(value) if is_whole else value, ensure_ascii=False)


def name(text: str) -> str:
    """Format a name, in backticks if it is a keyword or has special characters."""
    if parts := re.fullmatch(f"(.+)({WINDOW})", text):
        return name(parts[1]) + parts[2]
    return text if _BARE_NAME.match(text) else f"`{text}`"


def condition(node: Node, min_precedence: int = 0) -> str:
    """Format a condition, in parentheses if its precedence is below `min_precedence`."""
    op, args = node.op, node.args
    precedence = _PRECEDENCE.get(op, _MAX_PRECEDENCE)
    if op in ("name", "@"):
        text = op.removeprefix("name") + name(node.value)
    elif op == "constant":
        text = constant(node.value)
    elif op == "list":
        text = f"[{', '.join(map(constant, node.value))}]"
    elif op.endswith("()"):
        text = f"{op[:-1]}{', '.join(map(condition, args))})"
    elif op == "!" and args[0].op == "in":
        text = " not in ".join(condition(arg, _PRECEDENCE["+"]) for arg in args[0].args)
    elif op == "!":
        text = f"!{condition(args[0], _MAX_PRECEDENCE)}"
    else:
        first = condition(args[0], precedence + (precedence < _PRECEDENCE["+"]))
        text = f" {op} ".join([first, *(condition(arg, precedence + 1) for arg in args[1:])])
    return f"({text})" if precedence < min_precedence else text


def label(text: str) -> str:
    """Format the name of a rule, an action or a flag."""
    return text if _BARE_NAME.match(text) else constant(text)


def effects(rule: Rule) -> str:
    """Format the `then` clause of a rule."""

    def labels(names: tuple[str, ...]) -> str:
        return label(names[0]) if len(names) == 1 else f"[{', '.join(map(label, names))}]"

    parts = [f"forbid {labels(rule.forbid)}"] if rule.forbid else []
    parts += [f"only {labels(names)}" for names in rule.only]
    # The manifest's gates have no name. Digests include this text, and have them with "force".
    verb = "action" if rule.is_gate and rule.name else "force"
    parts += [f"{verb} {label(rule.force)}"] if rule.force is not None else []
    parts += [f"at_least {label(rule.at_least)}"] if rule.at_least is not None else []
    parts += [f"set {name(key)} = {constant(value)}" for key, value in rule.sets]
    return ", ".join([*parts, *(f"add flag {label(flag)}" for flag in rule.flags)])


def summary(rule: Rule) -> str:
    """Format what a rule does, for a report."""
    return effects(rule) + " (shadow mode: not applied)" * rule.is_shadow


def clauses(rule: Rule, separator: str = "  ") -> str:
    """Format all the clauses of a rule, without its name."""
    parts = [f"description: {constant(rule.description)}"] if rule.description else []
    parts += ["mode: shadow"] if rule.is_shadow else []
    parts += [f"priority: {constant(rule.priority)}"] if rule.priority else []
    parts += [f"when: {condition(rule.when)}"]
    parts += [f"if_missing: {rule.if_missing}"] if rule.if_missing else []
    return separator.join([*parts, f"then: {effects(rule)}"])


def block(rule: Rule) -> str:
    """Format a rule or a named gate as it stands in a rules file."""
    body = clauses(rule, "\n  ")
    return f"{'gate' if rule.is_gate else 'rule'} {label(rule.name)} {{\n  {body}\n}}"
