"""Matching rules of three conditions on bank_marketing's records, against zen-engine."""

import json
from pathlib import Path

import numpy as np
import zen

from benchmarks import workload
from benchmarks.measure import batches, interleave, rate, report, run
from shared_core.api.settings import Settings
from shared_core.pipeline.builder import build_pipeline
from shared_core.pipeline.pipeline import Pipeline
from shared_core.pipeline.resources import SharedResources
from shared_core.stages.batch import Batch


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


def main(data: Path, work: Path) -> None:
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
