"""Measures the figures in docs/performance.md and draws the README's chart, in about two hours.

`gpu` and `packing` take other arguments, and are run by themselves.
"""

import importlib
from pathlib import Path

from benchmarks.measure import run

MODULES = [
    "trees",
    "wide",
    "in_process",
    "tables",
    "text",
    "encoders",
    "rules",
    "policies",
    "reasons",
    "backtest",
    "scaling",
    "memory",
    "platforms",
]
MODULES += ["reuse", "classifier", "lookups", "oversight", "capacity", "questions"]
MODULES += ["learned", "router", "tail"]
MODULES += ["training", "faults", "windows", "window_cost", "backfill"]
MODULES += ["kafka", "fleet", "request_memory", "soak", "chaos"]


def main(data: Path, work: Path) -> None:
    for module in MODULES:
        importlib.import_module(f"benchmarks.{module}").main(data, work)


if __name__ == "__main__":
    run(main)
