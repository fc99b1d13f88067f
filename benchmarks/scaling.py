"""Loading a bundle; and time and memory with ten times the rows, rules or trees."""

import gc
import tracemalloc
from pathlib import Path

import onnxruntime

from benchmarks import streams, wide, workload
from benchmarks.measure import rate, report, run, take_turns
from laya_plugins import Runtime


def peak_bytes(folder: Path, rows) -> int:
    """Of Python and NumPy, in loading and deciding. ONNX Runtime's own are not seen."""
    gc.collect()
    tracemalloc.start()
    Runtime.load(folder, threads=1).decide_many(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def tenfold(what: str, small: tuple, large: tuple) -> None:
    """Each is a folder, and rows to decide with it."""
    cases = {"ten times": large, "once": small}  # so that a ratio of rates is one of times
    loads = {name: rate(Runtime.load, [folder]) for name, (folder, _) in cases.items()}
    decisions = {
        name: rate(Runtime.load(folder, threads=1).decide_many, [rows] * 3)
        for name, (folder, rows) in cases.items()
    }
    report(f"Ten times the {what}: deciding", take_turns(decisions, 5))
    if small[0] != large[0]:
        report(f"Ten times the {what}: loading", take_turns(loads, 3))
    print(f"  memory {peak_bytes(*large) / peak_bytes(*small):.1f}x", flush=True)


def main(data: Path, work: Path) -> None:
    workload.build(workload.bank_marketing(data), work / "table")
    rounds = {
        "InferenceSession": rate(onnxruntime.InferenceSession, [work / "table/model.onnx"]),
        "Runtime.load": rate(Runtime.load, [work / "table"]),
    }
    report("Loading 200 trees and 50 rules", take_turns(rounds))

    x, y = wide.table()
    model = streams.trees().fit(x[:2000], y[:2000])
    many = wide.export(model)
    few = wide.export(model.set_params(n_estimators=20).fit(x[:2000], y[:2000]))
    rows, base = x[:1024], wide.write(work / "base", few, x, 200)
    tenfold("rows", (base, rows), (base, x[:10_240]))
    tenfold("rules", (base, rows), (wide.write(work / "more", few, x, 2000), rows))
    tenfold("trees", (base, rows), (wide.write(work / "more", many, x, 200), rows))


if __name__ == "__main__":
    run(main)
