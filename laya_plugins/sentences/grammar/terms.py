"""What a sentence can test: features, windows over a period, functions and arithmetic."""

import re
from dataclasses import replace
from decimal import Decimal
from typing import Any

from laya_plugins.sentences.grammar.base import SPARE_WORD, form, same, words_for
from laya_plugins.sentences.meanings import (
    NUMERIC,
    SECONDS,
    STRINGS,
    Literal,
    call,
    constant,
    name_of,
)
from laya_plugins.sentences.parser import Mismatch, Refusal
from laya_plugins.sentences.vocabulary import Term, Vocabulary
from shared_core.toolkit.rules import LOOKALIKES, Duration, Node
from shared_core.toolkit.windows import seconds_in

same(
    "period",
    "(in | within | over | during | inside | across) [the | a | any] [<last>] <x:length>"
    " [window | period]",
    "[for] the <last> <x:length> | <last> <x:length> | (per | a | an) <x:length>"
    " | (in | within) (a | any) single <x:length>",
    "[在] [<last> | 任意 | 连续] <x:length> (内 | 之内 | 以内 | 里 | 中) | 在 <last> <x:length>",
)
same("period", "'(' <x:period> ')' | ('(' | '[') <x:length> (')' | ']')")


@form("length", "<x:duration>")
def _window_length(x: Literal) -> str | None:
    """Return a window's length as rules write it, in the sentence's own unit if that is whole."""
    seconds = x.value * SECONDS[x.unit]
    units = [
        unit for unit in "dhms" if SECONDS[unit] <= SECONDS[x.unit] and not seconds % SECONDS[unit]
    ]
    return f"{seconds // SECONDS[units[0]]:.0f}{units[0]}" if units and 0 < seconds < 1e9 else None


@form(
    "period",
    "[in | within | over | during | for] [the] <last> <unit:time_unit> | per <unit:time_unit>",
    "(in | within) (any | a single | any single) <unit:time_unit>",
)
def _one_unit(unit: str) -> str | None:
    return _window_length(Literal(Decimal(1), unit))


def open_windows(node: Node, vocabulary: Vocabulary) -> list[str]:
    """Return the windowed features that still lack a period."""
    return [n for n in node.names() if n in vocabulary.windows and not vocabulary.windows[n].window]


def over_period(node: Node, period: str, vocabulary: Vocabulary) -> Node:
    """Give a period to the windows that lack one."""
    names, windows = open_windows(node, vocabulary), vocabulary.windows
    lengths = [windows[name].window for name in node.names() if name in windows]
    if not names and seconds_in(period) not in map(seconds_in, filter(None, lengths)):
        subject = next(node.names(), "that")
        fitting = [
            n for n, w in windows.items() if seconds_in(w.window or period) == seconds_in(period)
        ]
        remedy = (
            f"name a window that is, such as {fitting[0]}"
            if fitting
            else "add such a window to the manifest"
        )
        raise Refusal(f"{subject} is not counted over {period}; {remedy}")

    def rebuilt(part: Node) -> Node:
        if part.op == "name" and part.value in names:
            return replace(part, value=f"{part.value}[{period}]")
        return replace(part, args=tuple(map(rebuilt, part.args)))

    return rebuilt(node)


same("named", "<x:term_name>")
same(
    "named",
    "<x:term_name> (field | value | 字段 | 值)",
    "value of [<the>] <x:term_name>",
    cost=SPARE_WORD,
)


@form(
    "named",
    "(number | count | total | total number) [of] <x:term_name>",
    "<x:term_name> [的] (count | total | score | level | 次数 | 数量 | 数 | 笔数 | 个数 | 总数"
    " | 分数)",
    cost=SPARE_WORD,
)
def _counted(x: Term) -> Term | None:
    return x if x.kind in ("number", "count") else None


@form(
    "named", "(累计 | 总) <x:term_name> | <x:term_name> (累计 | 金额 | 总额 | 额)", cost=SPARE_WORD
)
def _summed(x: Term, said: str, vocabulary: Vocabulary) -> Term | None:
    is_money = said.endswith("额") and not vocabulary.named(
        said[2:] if said[0] == "累" else said[1:]
    )
    return (
        x if x.node.value in vocabulary.windows and not (is_money and x.kind == "count") else None
    )


@form("named", "probability (of | for) <x:action_name> | <x:action_name> [的] (probability | 概率)")
def _probability(x: str, vocabulary: Vocabulary) -> Term | None:
    return vocabulary.terms.get(f"p.{x}")


@form("named", "(model | model's | 模型 [的]) <x:term_name>")
def _signal(x: Term, vocabulary: Vocabulary) -> Term | None:
    return x if x.node.value in vocabulary.gate_names else None


same("atom", "<owner>* <x:simple>")
same("simple", "<x:named>")


@form(
    "simple", "<x:named> [的] <period:period> | (<period:period> [的] | <period:length>) <x:named>"
)
def _windowed(x: Term, period: str, vocabulary: Vocabulary) -> Term:
    return x._replace(node=over_period(x.node, period, vocabulary))


same("string", "<x:named>")
same("simple", "<x:lowered>")
same("string", "<x:lowered>")


@form("lowered", "<x:named> (in lower case | 的小写形式) [<option:lookalikes>]")
def _lowered(x: Term, option: bool = False) -> Term | None:
    node = call("lower", x.node, *[constant(LOOKALIKES)] * option)
    return Term(node, "text") if x.kind in STRINGS else None


@form("simple", "(length | number of characters) (of | in) <owner>* <x:string>")
@form("simple", "<x:string> [的 | 's] (length | character count | 长度 | 字数 | 字符数)")
def _length(x: Term) -> Term | None:
    return Term(call("length", x.node), "length") if x.kind in STRINGS else None


@form("simple", "value for <x:atom> in [the] [table] <table:table_name> [table]")
@form(
    "simple",
    "<table:table_name> [table] (for | of | by) <x:atom> | <x:named> 's <table:table_name>",
)
@form("simple", "<x:string> (在 <table:table_name> [表] 中的值 | [对应] 的 <table:table_name>)")
def _lookup(x: Term, table: str) -> Term:
    return Term(call("lookup", Node("@", value=table), x.node), "any")


@form("simple", "<name:extreme> of '(' <xs+sum> <list_and> <xs+sum> (<list_and> <xs+sum>)* ')'")
@form(
    "simple", "'(' <xs+sum> <list_and> <xs+sum> (<list_and> <xs+sum>)* ')' [中] 的 <name:extreme>"
)
@form("simple", "<name:extreme> of <xs+factor> and <xs+factor>")
def _extreme(name: str, xs: tuple[Any, ...]) -> Term | None:
    return _function(name, *xs)


@form("simple", "absolute value of <x:factor> | ('(' <x:sum> ')' | <x:named>) 的绝对值")
def _absolute(x: Any) -> Term | None:
    return _function("abs", x)


def _function(name: str, *operands: Term | Literal) -> Term | None:
    terms = list(map(_operand, operands))
    kind = "duration" if any(term.kind == "duration" for term in terms) else "number"
    return Term(call(name, *(term.node for term in terms)), kind)


def _operand(operand: Term | Literal) -> Term:
    if isinstance(operand, Term):
        if operand.kind not in (*NUMERIC, "time"):
            raise Mismatch(f"{name_of(operand)} is not a number")
        return operand
    if operand.unit in SECONDS:
        return Term(constant(Duration(operand.value * SECONDS[operand.unit])), "duration")
    if operand.unit not in ("", "percent"):
        raise Refusal("in a calculation, write a number without its unit")
    return Term(constant(operand.value / (100 if operand.unit else 1)), "number")


def calculated(op: str, left: Term | Literal, right: Term | Literal) -> Term:
    """Return the term for `left op right`."""
    first, second = _operand(left), _operand(right)
    kinds = {first.kind, second.kind}
    if op in "+-" and isinstance(right, Literal) and right.unit == "percent":
        raise Refusal('a percentage of what? Write it as in "120% of the limit"')
    units = {"s" if t.kind in ("time", "duration") else t.unit for t in (first, second)}
    if op in "+-" and len(units - {"", "scale"}) > 1:
        raise Refusal(f"{name_of(first)} and {name_of(second)} have different units")
    kind = next((kind for kind in ("time", "duration") if kind in kinds), "number")
    if first.kind == second.kind and (op, kind) in (("-", "time"), ("/", "duration")):
        kind = "duration" if op == "-" else "number"
    keeps_unit = (
        op in "+-" or (op == "*" and isinstance(left, Literal)) or isinstance(right, Literal)
    )
    unit = (first.unit or second.unit) if keeps_unit else ""
    return Term(Node(op, (first.node, second.node)), kind, unit)


same("factor", "<x:atom> | <x:quantity> | '(' <x:sum> ')'")
words_for("multiple", "twice | double", meaning=Literal(Decimal(2)))
words_for("multiple", "triple", meaning=Literal(Decimal(3)))
words_for("multiple", "half | 一半", meaning=Literal(Decimal("0.5")))
same("multiple", "<x:percentage>")
form("chinese_multiple", "<x:number> 倍")(lambda x: Literal(x))
form("multiple", "<x:number> (% | percent)")(lambda x: Literal(x, "percent"))
form("multiple", "<x:number> (x | 倍 | times of)")(lambda x: Literal(x))


@form("factor", "<times:multiple> [of | 的] <x:atom> | <x:atom> 的 <times:multiple>")
@form("factor", "<x:atom> <times:chinese_multiple>")
def _multiple(times: Literal, x: Term) -> Term:
    return calculated("*", times, x)


@form(
    "factor",
    "<owner>* ratio of <x:atom> to <y:atom> | <x:atom> (与 | 和) <y:atom> (之比 | 的比值 | 的比例)",
)
def _ratio(x: Term, y: Term) -> Term:
    return calculated("/", x, y)


@form("product", "<xs+factor> (<signs+product_sign> <xs+factor>)*")
@form("sum", "<xs+product> (<signs+sum_sign> <xs+product>)*")
def _calculation(xs: tuple[Any, ...], said: str, signs: tuple[str, ...] = ()) -> Any:
    if signs == ("-",) and " - " in said and all(isinstance(x, Literal) for x in xs):
        return None  # a range
    result = xs[0]
    for sign, operand in zip(signs, xs[1:], strict=True):
        result = calculated(sign, result, operand)
    return result


@form("subject", "<x:sum>")
def _subject(x: Term | Literal) -> Term | None:
    return x if isinstance(x, Term) else None


def base_name(name: str) -> str:
    """Return a name without its period."""
    return re.sub(r"\[[0-9]+[smhd]\]$", "", name)
