"""Formats a decision as the answer to a `/v1/systemone` question.

The fields that a caller acts on (`choice`, `score` and `noul`) always respect the rules, even when
the model preferred a forbidden option.
"""

import json
import math
from typing import Any

import msgspec

from shared_core.api.decision import Decision
from shared_core.pipeline.executor import parse
from shared_core.pipeline.pipeline import Pipeline
from shared_core.pipeline.request import Request


class Answer(msgspec.Struct, frozen=True):
    """One question's answer for one state."""

    fields: dict[str, Any]
    tokens: int
    is_truncated: bool


def answers_of(request: Request) -> list[Answer]:
    """Return an answer for each row of a decided request, whose bundles all have questions."""
    answers = {}
    for part in request.parts:
        pipeline = part.pipeline
        assert pipeline.count_tokens
        tokens = pipeline.count_tokens(parse(pipeline, [part]))
        for row, decision, count in zip(part.row_numbers, part.decisions, tokens, strict=True):
            fields = _format_answer(pipeline, decision)
            answers[row] = Answer(fields, count, "truncated" in decision.flags)
    return [answers[row] for row in range(request.rows)]


def _format_answer(pipeline: Pipeline, decision: Decision) -> dict[str, Any]:
    """Return the JSON object for one question, which `pipeline`'s bundle was packed with."""
    question = pipeline.bundle.question
    assert question
    options, action, model_scores = question.options, str(decision.action), decision.probabilities
    matched = [rule for rule in pipeline.policy.rules if rule.name in decision.rules]
    allowed = [option for option in options if all(rule.permits(option) for rule in matched)]
    forced_by_rule = decision.source == "rule" and action in options
    probabilities = model_scores or {
        o: float(o == action) if forced_by_rule else 1 / len(options) for o in options
    }
    chosen = (
        action if action in options else max(allowed, key=probabilities.__getitem__, default=action)
    )

    is_model_answer = (
        bool(model_scores)
        and len(allowed) == len(options)
        and probabilities[chosen] == max(probabilities.values())
    )
    confidence = probabilities.get(chosen, 0.0) if model_scores or forced_by_rule else 0.0
    fields: dict[str, Any] = {"type": question.type, "answer_confidence": confidence}
    if is_model_answer and question.type != "noul":
        entropy = -sum(p * math.log(p) for p in probabilities.values() if p > 0)
        confidence = min(max(1 - entropy / math.log(len(options)), 0.0), 1.0)
    fields |= {"confidence": confidence, "probabilities": probabilities}

    # Report the probability-weighted mean level if the model's answer stands or no option was
    # picked. Otherwise report the chosen option's level, because the mean could break a rule.
    is_undecided = len(allowed) in (0, len(options)) and action not in options and not model_scores
    mean_level = sum(
        level * probability for level, probability in enumerate(probabilities.values())
    )
    level = (
        mean_level
        if is_model_answer or is_undecided or chosen not in options
        else options.index(chosen)
    )
    if question.type == "choice":
        fields["choice"] = chosen
    else:
        fields[question.type] = float(level)
    if question.type == "score":
        texts = (
            criterion if isinstance(criterion, str) else json.dumps(criterion, ensure_ascii=False)
            for criterion in question.criteria or ()
        )
        fields["legend"] = dict(zip(options, texts, strict=True))
    return fields | {"action": action, "decision": decision}
