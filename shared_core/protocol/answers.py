"""A decision as the answer to a typed question. No field that a caller acts on breaks a rule."""

import json
import math
from typing import Any

from shared_core.api.decision import Decision
from shared_core.pipeline.pipeline import Pipeline


def answer(pipeline: Pipeline, decision: Decision) -> dict[str, Any]:
    question = pipeline.bundle.question
    assert question
    options, action, own = question.options, str(decision.action), decision.probabilities
    matched = [rule for rule in pipeline.policy.rules if rule.name in decision.rules]
    allowed = [option for option in options if all(rule.permits(option) for rule in matched)]
    is_sure = decision.source == "rule" and action in options
    shares = own or {o: float(o == action) if is_sure else 1 / len(options) for o in options}
    chosen = action if action in options else max(allowed, key=shares.__getitem__, default=action)

    is_the_models = (
        bool(own) and len(allowed) == len(options) and shares[chosen] == max(shares.values())
    )
    confidence = shares.get(chosen, 0.0) if own or is_sure else 0.0
    found: dict[str, Any] = {"type": question.type, "answer_confidence": confidence}
    if is_the_models and question.type != "noul":
        entropy = -sum(p * math.log(p) for p in shares.values() if p > 0)
        confidence = min(max(1 - entropy / math.log(len(options)), 0.0), 1.0)
    found |= {"confidence": confidence, "probabilities": shares}

    # Unless it is the model's answer or nobody's, a level is the one chosen, and not a mean.
    is_open = len(allowed) in (0, len(options)) and action not in options and not own
    mean = sum(level * share for level, share in enumerate(shares.values()))
    level = mean if is_the_models or is_open or chosen not in options else options.index(chosen)
    if question.type == "choice":
        found["choice"] = chosen
    else:
        found[question.type] = float(level)
    if question.type == "score":
        texts = (
            c if isinstance(c, str) else json.dumps(c, ensure_ascii=False)
            for c in question.criteria or ()
        )
        found["legend"] = dict(zip(options, texts, strict=True))
    return found | {"action": action, "decision": decision}
