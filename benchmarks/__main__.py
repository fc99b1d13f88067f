"""Measures every figure in docs/performance.md and draws the README's chart, in an hour or two."""

import importlib
from pathlib import Path

from benchmarks import chart
from benchmarks.measure import run

MODULES = ["in_process", "text", "rules", "scaling", "memory", "platforms"]
MODULES += ["reuse", "classifier", "lookups", "oversight", "capacity", "questions"]
MODULES += ["training", "faults", "soak"]


def main(data: Path, work: Path) -> None:
    importlib.import_module("benchmarks.wide").main(data, work)
    chart.draw()
    for module in MODULES:
        importlib.import_module(f"benchmarks.{module}").main(data, work)


if __name__ == "__main__":
    run(main)
