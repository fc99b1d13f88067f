"""Rules that can never match or that conflict, and gates that can never act.

Conditions are compared as they were compiled. Things worked out from the same feature, such as `x`
and `x + y`, are taken to be independent: so "never" is sure, and "can both match" is not.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

from laya_plugins.analysis.check import Finding
from shared_core.api.errors import show
from shared_core.toolkit.pipelines import Pipeline
from shared_core.toolkit.rules import SIGNAL, SIGNALS, Condition, Region, Rule, Term, both

MOST_SHOWN = 20
MOST_PAIRS = 500_000

Effect = tuple[frozenset[str], str | None, float]
"""What a rule allows, what it forces, and with what priority."""


def findings(pipeline: Pipeline) -> Iterator[Finding]:
    policy = pipeline.policy
    dead = [
        Finding("error", "dead rules", f"{rule.place} can never match")
        for rule in policy.never_match
        if rule.name
    ]
    for name, found in (
        ("dead rules", dead),
        ("conflicts", _conflicts(pipeline)),
        ("gates", _gates(pipeline)),
    ):
        shown = list(itertools.islice(found, MOST_SHOWN))
        yield from shown or [Finding("ok", name, "no fault")]
    for name, values in policy.unlisted_values.items():  # meant, as often as misspelt
        named = ", ".join(map(show, list(dict.fromkeys(values))[:MOST_SHOWN]))
        yield Finding("ok", "values", f"rules name {named}, which {name} does not list")


def _effect(rule: Rule, actions: tuple[str, ...]) -> Effect:
    allowed = frozenset(filter(rule.permits, actions))
    return allowed, rule.force, rule.priority if rule.force else 0


def _clash(first: Effect, second: Effect, picks_one: bool) -> Finding | None:
    left = first[0] & second[0]
    if picks_one and not left:
        return Finding("error", "conflicts", "no action is left")
    if overruled := {first[1], second[1]} - left - {None}:
        return Finding("warning", "conflicts", f"the force of {overruled.pop()!r} is overruled")
    if first[1] and second[1] and first[1] != second[1] and first[2] == second[2]:
        return Finding("warning", "conflicts", "only file order says which force wins")
    return None


def _conflicts(pipeline: Pipeline) -> Iterator[Finding]:
    """Errors come first."""
    manifest, policy = pipeline.manifest, pipeline.policy
    groups: dict[Effect, list[tuple[Rule, Condition]]] = defaultdict(list)
    for rule, condition in zip(policy.rules, policy.conditions, strict=True):
        if condition.terms and (rule.forbid or rule.only or rule.force):
            groups[_effect(rule, manifest.all_actions)].append((rule, condition))
    clashes = []
    for effect, members in list(groups.items()):
        if clash := _clash(effect, effect, manifest.model.picks_one):
            del groups[effect]
            for rule, _ in members:
                yield clash._replace(
                    level="error", detail=f"where {rule.place} matches, {clash.detail}"
                )
    for first, second in itertools.combinations(groups, 2):
        if clash := _clash(first, second, manifest.model.picks_one):
            clashes.append((clash, first, second))
    pairs = (
        (clash, *pair)
        for clash, first, second in sorted(clashes, key=lambda own: own[0].level)
        for pair in itertools.product(groups[first], groups[second])
    )
    for clash, (rule, one), (other, two) in itertools.islice(pairs, MOST_PAIRS):
        if any(both(a, b) is not None for a in one.terms for b in two.terms):
            names = f"{rule.place} and {other.place}"
            yield clash._replace(detail=f"{names} can both match, and then {clash.detail}")
    if next(pairs, None):
        yield Finding("warning", "conflicts", f"only the first {MOST_PAIRS:,} pairs were compared")


def _gates(pipeline: Pipeline) -> Iterator[Finding]:
    policy, manifest = pipeline.policy, pipeline.manifest
    effects = [_effect(rule, manifest.all_actions)[0] for rule in policy.rules]
    always = frozenset(manifest.all_actions).intersection(*effects)
    bounds = {}
    if manifest.model.kind == "classes":
        count = len(manifest.model.classes)
        bounds[SIGNALS.index("entropy")] = Region.between(0, math.log(count))
        if always.issuperset(manifest.model.classes):  # or the best that is allowed may be any
            bounds[SIGNALS.index("confidence")] = Region.between(1 / count, 1)
    earlier: list[Term] = []
    for gate, condition in zip(policy.gates, policy.gate_conditions, strict=True):
        terms = [term for term in condition.terms if _is_possible(term, bounds)]
        if not terms:
            yield Finding("error", "gates", f"{gate.place} can never fire")
        elif not gate.flags and all(any(_implies(t, wider) for wider in earlier) for t in terms):
            yield Finding("error", "gates", f"{gate.place} never acts: an earlier one always does")
        if gate.force in always:
            earlier += terms


def _is_possible(term: Term, bounds: dict[int, Region]) -> bool:
    return all(
        region & bounds[operand.args[0]]
        for operand, region in term.items()
        if operand.op == SIGNAL and operand.args[0] in bounds
    )


def _implies(term: Term, wider: Term) -> bool:
    return all(
        operand in term and (own := term[operand] & operand.domain) & region == own
        for operand, region in wider.items()
    )
