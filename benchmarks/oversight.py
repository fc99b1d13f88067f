"""The cost of metrics and the trace: bank_marketing as dicts, 200 trees, 50 rules, cache off."""

import shutil
import tempfile
import time
from pathlib import Path

from benchmarks import workload
from benchmarks.measure import batches, interleave, rate, report, run
from laya_plugins import Runtime, offline
from laya_plugins.build import statistics

ROUNDS = 301


def with_metrics(runtime: Runtime, is_on: bool, run_round):
    """Toggle metrics on one runtime, since two runtimes differ by more than metrics cost."""

    def wrapped_round() -> float:
        runtime._current().recorder._metrics_enabled = is_on
        return run_round()

    return wrapped_round


def until_written(runtime: Runtime, run_round):
    """Wrap a round so that its rate includes the time to finish writing the trace."""
    writer = runtime._registry._loader._trace

    def wrapped_round() -> float:
        start, call_rate = time.perf_counter(), run_round()
        call_seconds = time.perf_counter() - start
        while writer._queue:
            time.sleep(0.001)
        return call_rate * call_seconds / (time.perf_counter() - start)

    return wrapped_round


def main(data: Path, work: Path) -> None:
    records = workload.build(workload.bank_marketing(data), work / "table")
    folder = shutil.copytree(work / "table", work / "watched", dirs_exist_ok=True)
    statistics.write(folder, offline.load(folder), records[:5000], with_rules=True)
    untraced = Runtime.load(folder, threads=1)

    def one(runtime: Runtime, count: int = 50_000):
        return rate(runtime.decide, (records * 2)[:count])

    def batch(runtime: Runtime, count: int = 500):
        chunks = batches(records * 5, 256)[:count]
        return rate(lambda chunk: runtime.decide_many(chunk).actions, chunks, 256)

    for title, make_round, short_count in (("One dict", one, 500), ("256 dicts", batch, 20)):
        rounds = {"no metrics": False, "metrics": True}
        rounds = {
            name: with_metrics(untraced, on, make_round(untraced, short_count))
            for name, on in rounds.items()
        }
        report(f"{title}, metrics", interleave(rounds, ROUNDS, pause=0))
        with (
            tempfile.TemporaryDirectory() as trace,
            Runtime.load(folder, threads=1, trace_dir=trace, trace_key="k" * 16) as traced,
        ):
            rounds = {
                "no trace": make_round(untraced),
                "trace": until_written(traced, make_round(traced)),
            }
            report(f"{title}, traced with a key, flat out", interleave(rounds, 5))
            size = sum(file.stat().st_size for file in Path(trace).glob("trace-*"))
            count = sum(
                series["value"] for series in traced.stats()["metrics"]["laya_decisions_total"]
            )
            print(f"  {size / count:.0f} bytes a decision")
    report(
        "Reading the metrics, drift included",
        interleave({"stats": rate(Runtime.stats, [untraced] * 20)}),
    )


if __name__ == "__main__":
    run(main)
