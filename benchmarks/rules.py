"""Matching rules of three conditions against zen-engine, and text rules as their number grows."""

import json
from pathlib import Path

import numpy as np
import zen

from benchmarks import workload
from benchmarks.measure import batches, interleave, rate, report, run
from laya_plugins import Runtime
from shared_core.api.settings import Settings
from shared_core.pipeline.builder import build_pipeline
from shared_core.pipeline.pipeline import Pipeline
from shared_core.pipeline.resources import SharedResources
from shared_core.stages.batch import Batch
from tests import bundles


def pipeline_with(folder: Path, rules: list) -> Pipeline:
    (folder / "rules.laya").write_text(workload.rules_text(rules))
    return build_pipeline(folder, SharedResources.offline(Settings()))


def zen_expression(rules: list):
    """Use zen-engine's fastest form: one compiled expression that returns a list of booleans."""
    tests = (
        " and ".join(f"{n} {op} {json.dumps(v)}" for n, op, v in conditions)
        for conditions, _ in rules
    )
    return zen.compile_expression(f"[{', '.join(tests)}]").evaluate


def parse_and_match(pipeline: Pipeline, records: list[dict], size: int):
    """Time parsing and validation too, because zen-engine also starts from dicts."""
    reused_batch = Batch(1, pipeline.parser.shape)
    if size == 1:
        return rate(
            lambda record: pipeline.policy.apply(pipeline.parser.one(record, reused_batch)), records
        )
    many = batches(records, size)
    return rate(lambda chunk: pipeline.policy.apply(pipeline.parser.many(chunk)), many, size)


def text_rules(work: Path) -> None:
    """Decide texts of eight words, one in ten of which has a word that a rule looks for."""
    random, runtimes = np.random.default_rng(0), {}
    features = [bundles.AMOUNT, bundles.rule_only("u", "text")]
    for count in (1000, 10_000):
        rules = "".join(
            f'rule r{n} {{ when: contains(u, "word{n}.") then: force block }}\n'
            for n in range(count)
        )
        folder = work / f"text-rules-{count}"
        bundles.write(folder, features=features, rules=rules, cache={"mode": "off"})
        runtimes[f"{count:,} rules"] = Runtime.load(folder, threads=1)
    texts = [
        f"please send the goods to this address {'word' if n % 10 == 0 else 'door'}{number}."
        for n, number in enumerate(random.integers(1000, size=5120))
    ]
    records = [{"amount": 1, "u": text} for text in texts]
    for size in (1, 256):
        rounds = {
            name: rate(
                lambda part, r=runtime: r.decide_many(part).actions, batches(records, size), size
            )
            for name, runtime in runtimes.items()
        }
        report(f"Text rules, {size} a call", interleave(rounds))


def main(data: Path, work: Path) -> None:
    text_rules(work)
    frame, folder = workload.bank_marketing(data), work / "ruled"
    records = workload.build(frame, folder)[:5120]
    rules = workload.make_rules(frame.drop(columns="label"), 200, np.random.default_rng(0))
    pipelines = {count: pipeline_with(folder, rules[:count]) for count in (50, 200)}
    evaluate, largest = zen_expression(rules), pipelines[200]
    largest.policy.apply(batch := largest.parser.many(records[:200]))
    matched = np.unpackbits(batch.matched.view(np.uint8), axis=1, bitorder="little")[:, :200]
    assert matched.tolist() == [evaluate(record) for record in records[:200]]

    for size in (1, 256):
        rounds = {
            "zen-engine": rate(evaluate, records[:1000]),
            "ours": parse_and_match(largest, records, size),
        }
        report(f"200 rules, {size} a call", interleave(rounds))
        rounds = {
            f"{count} rules": parse_and_match(pipeline, records, size)
            for count, pipeline in pipelines.items()
        }
        report(f"Parsing and matching, {size} a call", interleave(rounds))
        rounds = {
            f"{count} rules": rate(
                pipeline.policy.apply,
                [pipeline.parser.many(part) for part in batches(records, size)],
                size,
            )
            for count, pipeline in pipelines.items()
        }
        report(f"Matching alone, {size} a call", interleave(rounds))


if __name__ == "__main__":
    run(main)
