"""`Runtime` against hand-written glue: bank_marketing, 200 trees, 50 rules, cache off."""

from pathlib import Path

from benchmarks import streams, workload
from benchmarks.glue import Glue
from benchmarks.measure import batches, interleave, rate, report, run
from benchmarks.streams import with_cache
from laya_plugins import Runtime


def compare(folder: Path, records: list[dict], threads: int) -> None:
    glue, runtime = Glue(folder, threads), Runtime.load(folder, threads=threads)
    assert runtime.decide_many(records).actions == glue.decide_many(records)
    singles, many = records[:3000], batches(records[:10240], 256)
    rounds = {"glue": rate(glue.decide, singles), "decide": rate(runtime.decide, singles)}
    report(f"One dict, {threads} thread(s)", interleave(rounds, 21))
    rounds = {
        "glue": rate(glue.decide_many, many, 256),
        "decide_many, actions": rate(lambda b: runtime.decide_many(b).actions, many, 256),
        "decide_many, every Decision built": rate(
            lambda b: list(runtime.decide_many(b)), many, 256
        ),
    }
    report(f"256 dicts, {threads} thread(s)", interleave(rounds))


def compare_rungs(data: Path, work: Path, records: list[dict]) -> None:
    """Time a pipeline from `pack`, which has its one-hot encoder in the graph and no rules."""
    folder = streams.stream(data, work, "bank_marketing")[0]
    rounds = {
        rung: rate(with_cache(folder, {"rungs": [rung], "threads": 1}).decide, records[:3000])
        for rung in ("cpu", "compiled")
    }
    report("One dict, a packed pipeline, by rung", interleave(rounds))


def main(data: Path, work: Path) -> None:
    records = workload.build(workload.bank_marketing(data), work / "table")
    for threads in (1, 2):
        compare(work / "table", records, threads)
    compare_rungs(data, work, records)


if __name__ == "__main__":
    run(main)
