"""Matching rules of three conditions on bank_marketing's records, beside zen-engine."""

import json
from pathlib import Path

import numpy as np
import zen

from benchmarks import workload
from benchmarks.measure import batches, rate, report, run, take_turns
from shared_core.api.settings import Settings
from shared_core.pipeline.builder import build_pipeline
from shared_core.pipeline.pipeline import Pipeline
from shared_core.pipeline.resources import SharedResources
from shared_core.stages.batch import Batch


def pipeline_with(folder: Path, rules: list) -> Pipeline:
    (folder / "rules.laya").write_text(workload.rules_text(rules))
    return build_pipeline(folder, SharedResources.offline(Settings()))


def zen_expression(rules: list):
    """Its fastest form: all the rules as one compiled expression, which gives a list of truths."""
    tests = (" and ".join(f"{n} {op} {json.dumps(v)}" for n, op, v in own) for own, _ in rules)
    return zen.compile_expression(f"[{', '.join(tests)}]").evaluate


def ours(pipeline: Pipeline, records: list[dict], size: int):
    """From dicts, as zen-engine starts: parsing and validation count."""
    spare = Batch(1, pipeline.parser.shape)
    if size == 1:
        return rate(lambda own: pipeline.policy.apply(pipeline.parser.one(own, spare)), records)
    many = batches(records, size)
    return rate(lambda own: pipeline.policy.apply(pipeline.parser.many(own)), many, size)


def main(data: Path, work: Path) -> None:
    frame, folder = workload.bank_marketing(data), work / "ruled"
    records = workload.build(frame, folder)[:5120]
    rules = workload.make_rules(frame.drop(columns="label"), 200, np.random.default_rng(0))
    pipelines = {count: pipeline_with(folder, rules[:count]) for count in (50, 200)}
    evaluate, most = zen_expression(rules), pipelines[200]
    most.policy.apply(batch := most.parser.many(records[:200]))
    matched = np.unpackbits(batch.matched.view(np.uint8), axis=1, bitorder="little")[:, :200]
    assert matched.tolist() == [evaluate(record) for record in records[:200]]

    for size in (1, 256):
        rounds = {"zen-engine": rate(evaluate, records[:1000]), "ours": ours(most, records, size)}
        report(f"200 rules, {size} a call", take_turns(rounds))
        rounds = {f"{count} rules": ours(own, records, size) for count, own in pipelines.items()}
        report(f"Parsing and matching, {size} a call", take_turns(rounds))
        rounds = {
            f"{count} rules": rate(
                own.policy.apply,
                [own.parser.many(part) for part in batches(records, size)],
                size,
            )
            for count, own in pipelines.items()
        }
        report(f"Matching alone, {size} a call", take_turns(rounds))


if __name__ == "__main__":
    run(main)
