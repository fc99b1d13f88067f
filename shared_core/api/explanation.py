"""A decision with its reasons. The client imports this, so it stays free of the runtime."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec

from shared_core.api.decision import Decision


class Check(msgspec.Struct, frozen=True, omit_defaults=True):
    """A condition, or a part of one."""

    text: str
    result: bool | None
    """`None` if it is unknown."""
    values: dict[str, Any] = {}
    """Of the names that it reads, if it has no parts."""
    parts: tuple["Check", ...] = ()


class Verdict(msgspec.Struct, frozen=True):
    """What became of a rule or a gate."""

    name: str
    matched: bool
    when: Check
    if_missing: str | None
    then: str


class Counterfactual(msgspec.Struct, frozen=True):
    feature: str
    value: Any
    action: str | None
    labels: tuple[str, ...] | None


class Explanation(Decision, frozen=True):
    """A `Decision`, and how it came about. `print` it to read it."""

    inputs: dict[str, Any] = msgspec.field(default_factory=dict)
    rule_checks: tuple[Verdict, ...] = ()
    mask: dict[str, tuple[str, ...]] = msgspec.field(default_factory=dict)
    """For each action, the rules that forbid it."""
    masked_scores: dict[str, float] | None = None
    gate_checks: tuple[Verdict, ...] = ()
    reason: str = ""
    counterfactuals: tuple[Counterfactual, ...] = ()
    unsearched: tuple[str, ...] = ()
    """The features that there was no time to try changing."""

    def to_dict(self) -> dict[str, Any]:
        return msgspec.to_builtins(self)  # type: ignore[no-any-return]

    def __str__(self) -> str:
        # What cannot be printed is escaped, or a caller's text could pass for a line of ours.
        return "\n".join(
            "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
            for line in _lines(self)
        )


def _show(value: Any) -> str:
    text = "missing" if value is None else json.dumps(value, ensure_ascii=False)
    text = text.removesuffix(".0")
    return text if len(text) <= 70 else f"{text[:67]}..."


def _answer(own: Explanation | Counterfactual) -> str:
    return " + ".join(dict.fromkeys(filter(None, [own.action, *(own.labels or ())]))) or "no action"


def _lines(own: Explanation) -> Iterator[str]:
    yield own.error or f"{_answer(own)}: {own.reason}"
    yield f"version {own.version}, digest {own.digest[:12]}" + (
        f", flags {', '.join(own.flags)}" if own.flags else ""
    )
    scores = own.probabilities or own.scores or {}
    masked = {name: f" -> {score:.4g}" for name, score in (own.masked_scores or {}).items()}
    sections = {
        "Values": [f"{name} = {_show(value)}" for name, value in own.inputs.items()],
        "Rules": [line for verdict in own.rule_checks for line in _verdict(verdict)],
        "Mask": [
            f"{action}: {'forbidden by ' + ', '.join(rules) if rules else 'allowed'}"
            for action, rules in own.mask.items()
        ],
        f"Scores on {own.rung}{', before and after the mask' if masked else ''}": [
            f"{name}: {score:.4g}{masked.get(name, '')}"
            for name, score in sorted(scores.items(), key=lambda pair: -pair[1])
        ],
        "Gates": [line for verdict in own.gate_checks for line in _verdict(verdict)],
        "The smallest changes that give another answer": [
            f"{c.feature}: {_show(own.inputs[c.feature])} -> {_show(c.value)} gives {_answer(c)}"
            for c in own.counterfactuals
        ]
        or ["none was found"] * bool(own.inputs and not own.error),
        "Not tried, for lack of time": own.unsearched,
    }
    for title, lines in sections.items():
        if lines:
            yield from ("", title, *(f"  {line}" for line in lines))


def _verdict(verdict: Verdict) -> Iterator[str]:
    state = f"matched, so {verdict.then}" if verdict.matched else "did not match"
    settled = f" (if_missing: {verdict.if_missing})" if verdict.when.result is None else ""
    yield f"{verdict.name}: {state}{settled}"
    yield from _check(verdict.when, "  ")


def _check(check: Check, indent: str) -> Iterator[str]:
    result = {True: "true", False: "false", None: "unknown"}[check.result]
    values = ", ".join(f"{name} = {_show(value)}" for name, value in check.values.items())
    yield f"{indent}{result:8}{check.text}{f'    ({values})' if values else ''}"
    for part in check.parts:
        yield from _check(part, indent + "  ")
