"""Turns a sentence into a rule, or refuses it with the reason."""

import json
import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from laya_plugins.sentences.grammar.base import GRAMMAR
from laya_plugins.sentences.grammar.sentences import Statement
from laya_plugins.sentences.grammar.terms import open_windows
from laya_plugins.sentences.grammar.times import take_zone
from laya_plugins.sentences.meanings import AMBIGUOUS, NO_ZONE, constant, joined
from laya_plugins.sentences.numerals import numbers_at
from laya_plugins.sentences.parser import Parser, Refusal
from laya_plugins.sentences.source import Source
from laya_plugins.sentences.vocabulary import Vocabulary
from shared_core.toolkit.rules import Node, Rule, formatter

MAX_CHARACTERS = 20_000
_NAME = re.compile(
    r'\s*(?:[\[【]("(?:\\["\\/bfnrt]|\\u[0-9a-f]{4}|[^"\\\t])+"|[^"\]】]+)[\]】]|(?:[Rr]ule\s+|规则\s*)([\w.-]+)\s*[:：])\s*'
)
_BULLET = re.compile(r"\s*(?:[-*•·]\s|[(（]?\d{1,3}(?:[)）、]|[.．](?!\d)))\s*")


def read_sentence(sentence: str, vocabulary: Vocabulary) -> tuple[Rule, str]:
    """Return a sentence's rule, and the feature that it says may be missing, if it names one.

    The rule has a name only if the sentence starts with one. It has not been compiled.

    Raises:
        Refusal: A part is not understood, or there are two readings.
    """
    if len(sentence) > MAX_CHARACTERS:
        raise Refusal(f"it is over {MAX_CHARACTERS:,} characters long; move values to a list file")
    sentence = sentence[bullet.end() :] if (bullet := _BULLET.match(sentence)) else sentence
    name = _NAME.match(sentence)
    source = Source(sentence := sentence[name.end() if name else 0 :].strip())
    zone, parser = take_zone(source), Parser(GRAMMAR, vocabulary, source)
    try:
        statements = parser.meanings("sentence")
    except RecursionError:
        raise Refusal("it has too many brackets; split it") from None
    if not statements:
        raise Refusal(_why_not(parser))
    readings = {
        formatter.clauses(reading[0]): reading
        for reading in (_rule(statement, zone, vocabulary) for statement in statements)
    }
    if len(readings) > 1:
        raise Refusal("it has two readings: {} | or | {}".format(*sorted(readings)))
    [(rule, missing_name)] = readings.values()
    label = name[1] or name[2] if name else ""
    label = json.loads(label, strict=False) if label.startswith('"') else label
    return replace(rule, name=label, description=sentence), missing_name


def _rule(statement: Statement, zone: str | None, vocabulary: Vocabulary) -> tuple[Rule, str]:
    ops = {node.op for node in statement.when.walk()}
    for node in (node for node in statement.when.walk() if node.op == AMBIGUOUS):
        raise Refusal(f"it has two readings: {node.value}")
    for name in open_windows(statement.when, vocabulary):
        raise Refusal(f'{name} needs a period, such as "in the last hour" or 近1小时')
    if zone not in (None, "UTC") and not ops & {"hour()", "weekday()"}:
        raise Refusal("a time zone applies only to hours and weekdays, and dates are in UTC")
    parts: dict[str, list[Any]] = defaultdict(list)
    for kind, value in statement.effects:
        parts[kind].append(value)
    once = {kind: parts[kind][0] for kind in ("force", "at_least", "priority") if parts[kind]}
    if len(parts["priority"]) > 1 or len(parts["if_missing"]) > 1:
        raise Refusal("it says the same thing twice")
    if_missing, missing_name = next(iter(parts["if_missing"]), (None, ""))
    rule = Rule(
        name="",
        place="",
        when=canonical(_in_zone(statement.when, zone)),
        if_missing=if_missing,
        forbid=tuple(action for actions in parts["forbid"] for action in actions),
        only=tuple(parts["only"]),
        sets=tuple(parts["sets"]),
        flags=tuple(parts["flags"]),
        is_shadow=bool(parts["is_shadow"]),
        is_gate=bool(
            parts["is_gate"] or vocabulary.gate_names.intersection(statement.when.names())
        ),
        **once,
    )
    return rule, missing_name


def _in_zone(node: Node, zone: str | None) -> Node:
    if node.op in ("hour()", "weekday()") and node.args[1:] == (NO_ZONE,):
        if not zone:
            raise Refusal('name the time zone, as in "Europe/Berlin", "UTC" or 北京时间')
        return replace(node, args=(node.args[0], constant(zone)))
    return replace(node, args=tuple(_in_zone(arg, zone) for arg in node.args))


def canonical(node: Node) -> Node:
    """Return the one spelling of conditions that differ only in brackets or in synonyms."""
    op, args = node.op.replace("contains_any", "contains"), tuple(map(canonical, node.args))
    if op in ("&&", "||"):
        return joined(op, args)
    if op in ("hour()", "weekday()"):
        args = (*args, constant("UTC"))[:2]
    if op.endswith("()") and len(args) > 1 and args[1].op == "list" and len(args[1].value) == 1:
        args = (args[0], constant(args[1].value[0]), *args[2:])
    return Node(op, args, node.value)


def _why_not(parser: Parser) -> str:
    """Give the reason that applies furthest into the sentence."""
    source, vocabulary, furthest = parser.source, parser.vocabulary, parser.furthest
    end, *_, message = max(parser.refusals, default=(-1, False, 0, ""))
    if end >= furthest:
        return str(message)
    # The parser takes an unknown word for a value, and may get a little further.
    for word in re.finditer("[a-z]{3,}", source.lower[:furthest]):
        is_known = word[0] in GRAMMAR.words or word[0] in vocabulary.words
        if word.end() > furthest - 12 and not (is_known or any(numbers_at(word[0], 0))):
            furthest = word.start()
            break
    if not (rest := source.shown(furthest).strip(" .")):
        actions = ", ".join(vocabulary.names["action"])
        return f"it needs a condition on a feature, and one of the actions {actions}"
    hint = f"the features are {', '.join(list(vocabulary.terms)[:8])}, ..."
    if nearest := vocabulary.nearest(source.lower, furthest):
        hint = f"the nearest names are {', '.join(map(repr, nearest))}"
    actions, lists = (", ".join(vocabulary.names[kind][:8]) for kind in ("action", "list"))
    others = f"the manifest's actions are {actions}, and the files in lists/ are {lists or 'none'}"
    return f"not understood from {rest[:40]!r}; {hint}; {others}"
