"""Deciding one record aside, and telling each step."""

import weakref
from functools import partial
from typing import Any

import msgspec
import numpy as np

from shared_core.api.decision import Decision, Decisions
from shared_core.api.explanation import Explanation, Verdict
from shared_core.explain.checks import Checks
from shared_core.explain.counterfactuals import CounterfactualSearch
from shared_core.pipeline.executor import parse, run_stages
from shared_core.pipeline.pipeline import Pipeline
from shared_core.pipeline.request import Request
from shared_core.stages.arbiter.report import next_batch_id
from shared_core.stages.batch import INVALID, Batch
from shared_core.stages.parse import plain
from shared_core.stages.rules.compiler import SIGNALS, by_precedence
from shared_core.stages.rules.policy import Policy
from shared_core.stages.rules.tree import Rule
from shared_core.system import forks

_checks: "weakref.WeakKeyDictionary[Policy, tuple[Checks, Checks]]" = weakref.WeakKeyDictionary()
_compiling = forks.work_lock()


def explain_request(request: Request) -> None:
    """Give each part of a request an `Explanation` for each of its records."""
    for part in request.parts:
        pipeline, numbers = part.pipeline, part.numbers
        batches = [parse(pipeline, [part.take([row], pipeline)]) for row in range(len(numbers))]
        explanations = list(map(partial(explain, pipeline), batches, numbers))
        scores = np.array([batch.scores[0] for batch in batches], np.float32)
        part.decisions = Decisions(explanations, scores.reshape(-1, pipeline.width))


def explain(serving: Pipeline, batch: Batch, number: int = 0) -> Explanation:
    """`batch` is one record, parsed. `number` is its row, as its caller counts."""
    pipeline = serving.dry_run()
    run_stages(pipeline, batch)
    decision = pipeline.reporter.decision(batch, 0, next_batch_id(), number)
    fields = msgspec.structs.astuple(decision)
    if batch.outcome["state"][0] == INVALID:
        return Explanation(*fields)

    policy, [inputs] = pipeline.policy, plain.records(batch, pipeline.fields)
    matched = [rule for rule in policy.rules if rule.name in decision.rules]
    ranked = [matched[index] for index in by_precedence(matched)]
    inputs |= pipeline.reporter.counts(batch, 0)
    values = inputs | {name: value for rule in reversed(ranked) for name, value in rule.sets}
    of_rules, of_gates = _checks_of(pipeline)
    gates = []
    if scores := decision.probabilities or decision.scores:
        gates = of_gates.verdicts(batch, batch.gates, values | _signals(batch, decision, scores))
    mask = {
        action: tuple(rule.name for rule in matched if not rule.permits(action))
        for action in pipeline.manifest.all_actions
    }
    search = CounterfactualSearch(pipeline, inputs, (decision.action, decision.labels))
    counterfactuals, unsearched = search.run()
    return Explanation(  # type: ignore[misc]
        *fields,
        inputs=inputs,
        rule_checks=_noted(of_rules.verdicts(batch, batch.matched, values), policy.rules, decision),
        mask=mask,
        masked_scores=decision.probabilities
        and {name: 0.0 if mask[name] else p for name, p in decision.probabilities.items()},
        gate_checks=_noted(gates, policy.gates, decision),
        reason=_reason(pipeline, decision, ranked, gates),
        counterfactuals=tuple(counterfactuals),
        unsearched=tuple(unsearched),
    )


def _checks_of(pipeline: Pipeline) -> tuple[Checks, Checks]:
    policy = pipeline.policy
    with _compiling:
        if policy not in _checks:
            compiler, rules = policy.new_compiler(), [rule for rule in policy.rules if rule.name]
            compiler.rules(rules)
            of_rules = Checks(compiler, rules, [rule.name for rule in rules])
            compiler.gates(policy.gates, pipeline.manifest.model)
            names = [f"gate[{index}]" for index in range(len(policy.gates))]
            _checks[policy] = of_rules, Checks(compiler, policy.gates, names)
        return _checks[policy]


def _noted(verdicts: list[Verdict], rules: list[Rule], decision: Decision) -> tuple[Verdict, ...]:
    """An action that was asked for may not have been given."""
    return tuple(
        msgspec.structs.replace(own, then=f"{own.then} (overruled)")
        if own.matched and rule.force not in (None, decision.action)
        else own
        for own, rule in zip(verdicts, rules, strict=False)
    )


def _signals(batch: Batch, decision: Decision, scores: dict[str, float]) -> dict[str, Any]:
    """What gates read of the model's answer, as finely as it was given."""
    if decision.scores:
        found = {f"score.{name}": value for name, value in scores.items()}
        found |= zip(["score"] * (len(scores) == 1), scores.values(), strict=False)
    else:
        found = {f"p.{name}": value for name, value in scores.items()}
        found |= zip(SIGNALS, batch.signals[0].tolist(), strict=False)
    return {name: float(f"{value:.7g}") for name, value in found.items()}


def _reason(pipeline: Pipeline, own: Decision, ranked: list[Rule], gates: list[Verdict]) -> str:
    if own.error:
        return ""
    if own.source == "rule":
        forcing = next((rule for rule in ranked if rule.force == own.action), None)
        return f"rule {forcing.name} forces it" if forcing else "the rules allow nothing else"
    if own.source == "fallback":
        why = (
            "the model did not answer"
            if own.rung == "rules"
            else "no answer of the model's is allowed"
        )
        return f"{why}, and this is the first of fallback_actions that the rules allow"
    if own.gated:
        pairs = zip(gates, pipeline.policy.gates, strict=True)
        return next(f"{v.name} gives it" for v, g in pairs if v.matched and g.force == own.action)
    model = pipeline.manifest.model
    if model.threshold is not None:
        return (
            f"of the classes that the rules allow, the model picks it ({model.classes[1]} wins "
            f"from a probability of {model.threshold:.4g})"
        )
    return {
        "classes": "of the classes that the rules allow, the model finds it the likeliest",
        "labels": "the allowed labels that reach their thresholds",
        "scores": "by the model's score",
    }[model.kind]
