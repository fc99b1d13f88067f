"""Rules as text again, in one spelling: for explanations, and for digests that ignore layout."""

import json
import re

from shared_core.stages.rules.tree import WINDOW, Constant, Node, Rule

_BINDING = {"||": 1, "&&": 2, "!": 3, "+": 5, "-": 5, "*": 6, "/": 6}
_BINDING |= dict.fromkeys(("==", "!=", "<", "<=", ">", ">=", "in"), 4)
_TIGHTEST = 7
_PLAIN = re.compile(r"(?!(?:true|false|in|not)\Z)[^\W\d][\w.]*\Z")


def constant(value: Constant) -> str:
    whole = isinstance(value, float) and value.is_integer() and abs(value) < 1e15
    return json.dumps(int(value) if whole else value, ensure_ascii=False)


def name(text: str) -> str:
    if parts := re.fullmatch(f"(.+)({WINDOW})", text):
        return name(parts[1]) + parts[2]
    return text if _PLAIN.match(text) else f"`{text}`"


def condition(node: Node, least: int = 0) -> str:
    """In parentheses, if it binds less tightly than `least`."""
    op, args = node.op, node.args
    binding = _BINDING.get(op, _TIGHTEST)
    if op in ("name", "@"):
        text = op.removeprefix("name") + name(node.value)
    elif op == "constant":
        text = constant(node.value)
    elif op == "list":
        text = f"[{', '.join(map(constant, node.value))}]"
    elif op.endswith("()"):
        text = f"{op[:-1]}{', '.join(map(condition, args))})"
    elif op == "!" and args[0].op == "in":
        text = " not in ".join(condition(arg, _BINDING["+"]) for arg in args[0].args)
    elif op == "!":
        text = f"!{condition(args[0], _TIGHTEST)}"
    else:
        first = condition(args[0], binding + (binding < _BINDING["+"]))
        text = f" {op} ".join([first, *(condition(arg, binding + 1) for arg in args[1:])])
    return f"({text})" if binding < least else text


def effects(rule: Rule) -> str:
    def label(text: str) -> str:
        return text if _PLAIN.match(text) else constant(text)

    def labels(names: tuple[str, ...]) -> str:
        return label(names[0]) if len(names) == 1 else f"[{', '.join(map(label, names))}]"

    parts = [f"forbid {labels(rule.forbid)}"] if rule.forbid else []
    parts += [f"only {labels(names)}" for names in rule.only]
    parts += [f"force {label(rule.force)}"] if rule.force is not None else []
    parts += [f"set {name(key)} = {constant(value)}" for key, value in rule.sets]
    return ", ".join([*parts, *(f"add flag {label(flag)}" for flag in rule.flags)])


def clauses(rule: Rule) -> str:
    """All of a rule but its name."""
    parts = [f"priority: {constant(rule.priority)}"] if rule.priority else []
    parts += [f"when: {condition(rule.when)}"]
    parts += [f"if_missing: {rule.if_missing}"] if rule.if_missing else []
    return "  ".join([*parts, f"then: {effects(rule)}"])
