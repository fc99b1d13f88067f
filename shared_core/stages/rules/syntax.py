"""The parser of the rule language, whose grammar is in `grammar.lark`."""

import functools
import itertools
import json
import re
from typing import Any

from lark import Lark, Token, Transformer, UnexpectedInput, UnexpectedToken, v_args

from shared_core.api.errors import BundleError, show
from shared_core.stages.rules.tree import Constant, Node, Rule, RuleError

_HINTS = {
    "and": "write && for 'and'",
    "or": "write || for 'or'",
    "=": "write == to compare",
    "&": "write && for 'and'",
    "|": "write || for 'or'",
    "[": "write a window as in logins[90s], [15m], [24h] or [7d], and a list after `in`",
    '"': "close the string on the same line",
}


def parse_rules(text: str, file: str, max_rules: int) -> list[Rule]:
    """Parse the text of a rules file. `file` is its name, for error messages.

    Raises:
        BundleError: The text has a syntax error, or more than `max_rules` rules.
    """
    try:
        # Some braces may be inside strings, so count the tokens. Stop at the first one past the
        # limit, however long the file is.
        if text.count("{") > max_rules:
            tokens = _parser().parse_interactive(text, "rules").iter_parse()
            if excess_brace := next(
                itertools.islice((t for t in tokens if t == "{"), max_rules, None), None
            ):
                raise BundleError(
                    f"{file}:{excess_brace.line}: more than {max_rules:,} rules; "
                    "move values to a list file, or raise max_rules"
                )
        tree: Any = _parser().parse(text, start="rules")
    except UnexpectedInput as error:
        raise BundleError(
            f"{file}:{error.line}:{error.column}: {_describe_error(error, text)}"
        ) from None
    return [_build_rule(name, clauses, file) for name, *clauses in tree.children]


def parse_condition(text: str) -> Node:
    """Parse a single condition. Raises `RuleError` if it has a syntax error."""
    try:
        return _parser().parse(text, start="condition")  # type: ignore[return-value]
    except UnexpectedInput as error:
        raise RuleError(f"column {error.column}: {_describe_error(error, text)}") from None


def _build_rule(name: Token, clauses: list[tuple[str, Any]], file: str) -> Rule:
    _check_label(name, f"{file}:{name.line}")
    place = f"{file}:{name.line}: rule {name}"
    parts = dict(clauses)
    if len(parts) < len(clauses) or not {"when", "then"} <= parts.keys():
        raise BundleError(f"{place}: write `when:` and `then:`, and no clause twice")
    if parts.get("if_missing", "skip") not in ("match", "skip"):
        raise BundleError(f"{place}: write `if_missing: match` or `if_missing: skip`")

    def effects(kind: str) -> tuple[Any, ...]:
        return tuple(effect for effect_kind, effect in parts["then"] if effect_kind == kind)

    if len(effects("force")) > 1 or len(dict(effects("set"))) < len(effects("set")):
        raise BundleError(
            f"{place}: it has two `force` effects, or sets one name twice; remove one"
        )
    for flag in effects("flag"):
        _check_label(flag, place)
    return Rule(
        name=str(name),
        place=place,
        when=parts["when"],
        if_missing=parts.get("if_missing"),
        priority=parts.get("priority", 0),
        forbid=tuple(action for actions in effects("forbid") for action in actions),
        only=effects("only"),
        force=next(iter(effects("force")), None),
        sets=effects("set"),
        flags=effects("flag"),
    )


def _check_label(label: str, place: str) -> None:
    """Refuse a rule's name or a flag that a decision could not carry as UTF-8."""
    if re.search("[\ud800-\udfff]", label):
        raise BundleError(
            f"{place}: {show(str(label))} has half of a surrogate pair; "
            "write the character itself, or both of its \\u escapes"
        )


def _describe_error(error: UnexpectedInput, text: str) -> str:
    if isinstance(error, UnexpectedToken):
        found, expected = str(error.token), error.accepts or error.expected
    else:
        found, expected = text[error.pos_in_stream or 0], getattr(error, "allowed", set())
    words = sorted(_describe_terminal(name) for name in expected if name != "$END")
    remedy = _HINTS.get(found.lower(), f"expected {', '.join(words) or 'nothing more'}")
    return f"unexpected {show(found) if found else 'end'}; {remedy}"


def _describe_terminal(name: str) -> str:
    pattern = _parser().get_terminal(name).pattern
    return f"`{pattern.value}`" if pattern.type == "str" else f"a {name.lower()}"


def _text(token: Token) -> str:
    """Return a name without its backticks, or a string without its quotes and escapes."""
    if token.type != "STRING":
        return token.strip("`")

    def unescape(match: re.Match[str]) -> str:
        escape = match[0]
        if escape[1] in "ntr" or len(escape) > 2:
            return json.loads(f'"{escape}"')  # type: ignore[no-any-return]
        return escape[1] if escape[1] in "\\\"'" else escape

    return re.sub(r"(\\u[0-9a-fA-F]{4})+|\\.", unescape, token[1:-1])


def _node(op: str, *args: Node) -> Node:
    return Node(op, args, depth=1 + max(arg.depth for arg in args))


def _number(text: str) -> float:
    """Parse a number. Integers stay exact, because a 19-digit id does not fit in a float."""
    number = float(text)
    return (
        int(text)
        if abs(number) < 1e40 and len(text) < 60 and not set(text) & set(".eE")
        else number
    )


@v_args(inline=True)
class _SyntaxTreeBuilder(Transformer[Token, Any]):
    """Builds nodes during parsing, so that deep nesting needs no recursion."""

    def rule(self, name: Token, *clauses: Any) -> tuple[Any, ...]:
        return (name, *clauses)

    def when(self, condition: Node) -> tuple[str, Node]:
        return "when", condition

    def then(self, *effects: Any) -> tuple[str, Any]:
        return "then", effects

    def priority(self, number: Node) -> tuple[str, float]:
        return "priority", number.value

    def if_missing(self, word: Token) -> tuple[str, str]:
        return "if_missing", str(word)

    def forbid(self, actions: tuple[str, ...]) -> tuple[str, Any]:
        return "forbid", actions

    def only(self, actions: tuple[str, ...]) -> tuple[str, Any]:
        return "only", actions

    def force(self, action: Token) -> tuple[str, str]:
        return "force", str(action)

    def assign(self, name: Token, constant: Node) -> tuple[str, tuple[str, Constant]]:
        return "set", (_text(name), constant.value)

    def flag(self, name: Token) -> tuple[str, str]:
        return "flag", str(name)

    def labels(self, *labels: Token) -> tuple[str, ...]:
        return tuple(map(str, labels))

    def label(self, token: Token) -> Token:
        return token.update(value=_text(token))

    def disjunction(self, *parts: Node) -> Node:
        return _node("||", *parts)

    def conjunction(self, *parts: Node) -> Node:
        return _node("&&", *parts)

    def logical_not(self, part: Node) -> Node:
        return _node("!", part)

    def binary(self, left: Node, op: Token, right: Node) -> Node:
        return _node(str(op), left, right)

    def text_test(self, word: Token) -> Token:
        return word.update(value=f"{word}()")

    def member(self, item: Node, items: Node) -> Node:
        return _node("in", item, items)

    def not_member(self, item: Node, items: Node) -> Node:
        return _node("!", _node("in", item, items))

    def minus(self, _: Token, operand: Node) -> Node:
        if type(operand.value) in (int, float):
            return Node("constant", value=-operand.value)
        return _node("-", self.number("0"), operand)

    def call(self, function: Token, *args: Node) -> Node:
        return _node(f"{function}()", *args)

    def group(self, inner: Node) -> Node:
        return Node(inner.op, inner.args, inner.value, inner.depth + 1)

    def number(self, *parts: str) -> Node:
        return Node("constant", value=_number("".join(parts)))

    unsigned = number

    def string(self, token: Token) -> Node:
        return Node("constant", value=_text(token))

    def truth(self, token: Token) -> Node:
        return Node("constant", value=token == "true")

    def name(self, token: Token) -> Node:
        return Node("name", value=_text(token))

    def windowed(self, token: Token, window: Token) -> Node:
        return Node("name", value=_text(token) + window)

    def list_file(self, token: Token) -> Node:
        return Node("@", value=_text(token))

    def inline_list(self, *items: Node) -> Node:
        return Node("list", value=tuple(item.value for item in items))


@functools.cache
def _parser() -> Lark:
    return Lark.open(
        "grammar.lark",
        rel_to=__file__,
        parser="lalr",
        start=["rules", "condition"],
        transformer=_SyntaxTreeBuilder(),
    )
