"""What the demo measures, and how it prints that."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shared_core.api.decision import Decision
from shared_core.toolkit.pipelines import Runtime, execute_one

Record = dict[str, Any]


def timed(decide: Callable[[Any], Any], inputs: Sequence[Any]) -> tuple[list[Any], list[float]]:
    """Call a function on each input, and return the results and the seconds that each took."""
    results, seconds = [], []
    for item in inputs:
        start = time.perf_counter()
        results.append(decide(item))
        seconds.append(time.perf_counter() - start)
    return results, seconds


def of_served(decisions: Sequence[Decision], labels: list[str], seconds: list[float]) -> Record:
    pairs = zip(decisions, labels, strict=True)
    is_correct = [
        decision.action == label for decision, label in pairs if decision.action != "review"
    ]
    ordered = sorted(seconds)
    return {
        "records": len(decisions),
        "actions": dict(Counter(decision.action for decision in decisions).most_common()),
        "sources": dict(Counter(decision.source for decision in decisions).most_common()),
        "accuracy": sum(is_correct) / len(is_correct),
        "p50_ms": 1000 * ordered[len(ordered) // 2],
        "p99_ms": 1000 * ordered[len(ordered) * 99 // 100],
    }


def beside_the_model(
    bundle: Path, model: Any, records: Sequence[Record], served: Sequence[Decision]
) -> Record:
    """Compare the served scores and the bundle's speed with scikit-learn, and explain a record."""
    rows = np.array([list(record.values()) for record in records], np.float32)
    expected, model_seconds = timed(model.predict_proba, list(rows[:, None]))
    differences = [
        abs(decision.probabilities["block"] - scores[0, 1])
        for decision, scores in zip(served, expected, strict=True)
        if decision.probabilities
    ]
    with Runtime.load(bundle) as runtime:
        pipeline = runtime._current().without_cache()
        _, bundle_seconds = timed(lambda record: execute_one(pipeline, record), records)
        row = next(n for n, d in enumerate(served) if d.action == "block" and d.source != "rule")
        reasons = runtime.decide(records[row], reasons=2).reasons
    return {
        "largest_score_difference": float(max(differences)),
        "in_process_us": 1e6 * statistics.median(bundle_seconds),
        "scikit_learn_us": 1e6 * statistics.median(model_seconds),
        "reasons_of_a_block": [name for name, _ in reasons],
    }


def as_text(decisions: Sequence[Decision], summary: Record, platform: str) -> str:
    def counts(name: str) -> str:
        return ", ".join(f"{key} {count}" for key, count in summary[name].items())

    examples = {(d.action, d.source, d.rules if d.gated else ()): d for d in decisions}
    lines = [f"{'action':8}{'source':8}{'confidence':12}rules and flags"]
    for decision in sorted(examples.values(), key=lambda d: (d.action, len(d.rules)))[:8]:
        confidence = "-" if decision.confidence is None else f"{decision.confidence:.3f}"
        reasons = ", ".join([*decision.rules, *(f"+{flag}" for flag in decision.flags)])
        lines.append(f"{decision.action:8}{decision.source:8}{confidence:12}{reasons}".rstrip())
    return "\n".join(
        [
            *lines,
            "",
            f"{summary['records']} held-out records, one at a time, over gRPC to {platform}",
            f"actions   {counts('actions')}",
            f"sources   {counts('sources')}",
            f"accuracy  {summary['accuracy']:.1%} of those not sent to review",
            f"latency   p50 {summary['p50_ms']:.1f} ms, p99 {summary['p99_ms']:.1f} ms",
            f"scores    within {summary['largest_score_difference']:.0e} of scikit-learn's",
            f"speed     {summary['in_process_us']:.0f} us a record in process, with the rules and "
            f"no cache; scikit-learn takes {summary['scikit_learn_us']:.0f} us",
            f"reasons   for one block: {', '.join(summary['reasons_of_a_block'])}",
        ]
    )
