"""What metrics and the trace cost: bank_marketing as dicts, 200 trees, 50 rules, cache off."""

import shutil
import tempfile
import time
from pathlib import Path

from benchmarks import workload
from benchmarks.measure import batches, rate, report, run, take_turns
from laya_plugins import Runtime, offline
from laya_plugins.build import statistics

ROUNDS = 301


def counting(runtime: Runtime, is_on: bool, round_):
    """One runtime plays both parts, since two differ by more than this costs."""

    def whole() -> float:
        runtime._current().recorder._counts = is_on
        return round_()

    return whole


def until_written(runtime: Runtime, round_):
    """A round's rate, with the time that the trace then takes to catch up."""
    writer = runtime._registry._loader._trace

    def whole() -> float:
        start, alone = time.perf_counter(), round_()
        called = time.perf_counter() - start
        while writer._queue:
            time.sleep(0.001)
        return alone * called / (time.perf_counter() - start)

    return whole


def main(data: Path, work: Path) -> None:
    records = workload.build(workload.bank_marketing(data), work / "table")
    folder = shutil.copytree(work / "table", work / "watched", dirs_exist_ok=True)
    statistics.write(folder, offline.load(folder), records[:5000], with_rules=True)
    counted = Runtime.load(folder, threads=1)

    def one(runtime: Runtime, count: int = 10_000):
        return rate(runtime.decide, records[:count])

    def batch(runtime: Runtime, count: int = 100):
        return rate(
            lambda own: runtime.decide_many(own).actions, batches(records, 256)[:count], 256
        )

    for title, each, few in (("One dict", one, 500), ("256 dicts", batch, 20)):
        rounds = {"no metrics": False, "metrics": True}
        rounds = {name: counting(counted, on, each(counted, few)) for name, on in rounds.items()}
        report(f"{title}, metrics", take_turns(rounds, ROUNDS, pause=0))
        with (
            tempfile.TemporaryDirectory() as trace,
            Runtime.load(folder, threads=1, trace_dir=trace, trace_key="k" * 16) as traced,
        ):
            rounds = {"no trace": each(counted), "trace": until_written(traced, each(traced))}
            report(f"{title}, traced with a key, flat out", take_turns(rounds, 5))
            size = sum(file.stat().st_size for file in Path(trace).glob("trace-*"))
            count = sum(own["value"] for own in traced.stats()["metrics"]["laya_decisions_total"])
            print(f"  {size / count:.0f} bytes a decision")
    report(
        "Reading the metrics, drift included",
        take_turns({"stats": rate(Runtime.stats, [counted] * 20)}),
    )


if __name__ == "__main__":
    run(main)
