"""`laya-plugins demo`."""

import json
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from laya_plugins.cli.options import Json, PlatformName, PlatformOption, progress

if TYPE_CHECKING:
    from shared_core.api.decision import Decision


def demo(
    on: PlatformOption = PlatformName.RAY,
    out: Annotated[
        Path | None, typer.Option(help="Keep the demo's bundle, in this new folder.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Build a bundle from real data, serve it, and call it over gRPC."""
    from laya_plugins.client.clients import Client
    from laya_plugins.demo.bundle import build
    from laya_plugins.deploy.serve.plan import Plan
    from laya_plugins.deploy.serve.server import launch

    if out and out.exists():
        raise typer.BadParameter(f"{out} exists already; name a new folder", param_hint="--out")
    with tempfile.TemporaryDirectory() as scratch:
        bundle = (out or Path(scratch)).resolve()
        progress("Training a model on the Website Phishing table ...")
        held_out = build(bundle)
        progress(f"Starting {on} (the first start also compiles the kernels) ...")
        decisions, seconds = [], []
        with (
            launch(on.platform(), Plan.on_loopback(bundle)) as server,
            Client(server.address, "phishing") as client,
        ):
            if server.warning:
                progress(f"WARNING: {server.warning}")
            for record, _ in held_out:
                start = time.perf_counter()
                decisions.append(client.decide(record))
                seconds.append(time.perf_counter() - start)

    summary = _summarise(decisions, [label for _, label in held_out], seconds)
    print(json.dumps(summary) if as_json else _describe(decisions, summary, on))


def _summarise(
    decisions: Sequence["Decision"], labels: list[str], seconds: list[float]
) -> dict[str, Any]:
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


def _describe(decisions: Sequence["Decision"], summary: dict[str, Any], on: PlatformName) -> str:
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
            f"{summary['records']} held-out records, one at a time, over gRPC to {on}",
            f"actions   {counts('actions')}",
            f"sources   {counts('sources')}",
            f"accuracy  {summary['accuracy']:.1%} of those not sent to review",
            f"latency   p50 {summary['p50_ms']:.1f} ms, p99 {summary['p99_ms']:.1f} ms",
        ]
    )
