"""A bundle's load time, and how time and memory grow with ten times the rows, rules or trees."""

import gc
import tracemalloc
from pathlib import Path

import onnxruntime
import psutil
from sklearn.ensemble import RandomForestClassifier

from benchmarks import streams, wide, workload
from benchmarks.measure import interleave, rate, report, run
from laya_plugins import Runtime


def peak_bytes(folder: Path, rows) -> int:
    """Peak Python and NumPy memory while loading and deciding. It excludes ONNX Runtime's."""
    gc.collect()
    tracemalloc.start()
    Runtime.load(folder, threads=1).decide_many(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def resident_bytes(folder: Path, rows, copies: int = 8) -> float:
    """How much the process grows for each copy of a bundle that it loads and uses."""
    runtimes, sizes = [], []
    for _ in range(copies + 1):  # the first load also imports modules
        runtimes.append(Runtime.load(folder, threads=1))
        runtimes[-1].decide_many(rows)
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss)
    return (sizes[-1] - sizes[0]) / copies


def report_footprint(title: str, folder: Path, rows) -> None:
    file_bytes, resident = (folder / "model.onnx").stat().st_size, resident_bytes(folder, rows)
    report(f"Loading {title}", interleave({"Runtime.load": rate(Runtime.load, [folder])}, 5))
    print(f"  {resident / 1e6:.1f} MB for a file of {file_bytes / 1e6:.1f} MB", flush=True)


def tenfold(dimension: str, small: tuple, large: tuple) -> None:
    """Compare two cases, each of which is a bundle's folder and the rows to decide with it."""
    # With the large case as the baseline, the reported ratio is how many times longer it takes.
    cases = {"ten times": large, "once": small}
    loads = {name: rate(Runtime.load, [folder]) for name, (folder, _) in cases.items()}
    decisions = {
        name: rate(Runtime.load(folder, threads=1).decide_many, [rows] * 3)
        for name, (folder, rows) in cases.items()
    }
    report(f"Ten times the {dimension}: deciding", interleave(decisions, 5))
    if small[0] != large[0]:
        report(f"Ten times the {dimension}: loading", interleave(loads, 3))
    print(f"  memory {peak_bytes(*large) / peak_bytes(*small):.1f}x", flush=True)


def main(data: Path, work: Path) -> None:
    workload.build(workload.bank_marketing(data), work / "table")
    rounds = {
        "InferenceSession": rate(onnxruntime.InferenceSession, [work / "table/model.onnx"]),
        "Runtime.load": rate(Runtime.load, [work / "table"]),
    }
    report("Loading 200 trees and 50 rules", interleave(rounds))

    x, y = wide.table()
    model = streams.trees().fit(x[:2000], y[:2000])
    many = wide.export(model)
    few = wide.export(model.set_params(n_estimators=20).fit(x[:2000], y[:2000]))
    report_footprint("1,000 trees", wide.write(work / "more", many, x), x[:1024])
    forest = wide.export(RandomForestClassifier(100, random_state=0).fit(x[:6000], y[:6000]))
    report_footprint("100 full trees", wide.write(work / "more", forest, x), x[:1024])
    rows, base = x[:1024], wide.write(work / "base", few, x, 200)
    tenfold("rows", (base, rows), (base, x[:10_240]))
    tenfold("rules", (base, rows), (wide.write(work / "more", few, x, 2000), rows))
    tenfold("trees", (base, rows), (wide.write(work / "more", many, x, 200), rows))


if __name__ == "__main__":
    run(main)
