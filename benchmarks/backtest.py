"""The memory and time that `evaluate` takes for a trace, as the trace grows."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measure import run
from laya_plugins import Runtime
from tests import bundles

RULES = """
rule small { when: amount < 2 then: force allow }
rule large { mode: shadow when: amount > 300 then: force review }
gate unsure { when: confidence < 0.6 then: action review }
"""
COSTS = '[allow]\nblock = "amount + 15"\n[block]\nallow = 30\n[review]\nallow = 2\nblock = 2\n'
_EVALUATE = """
import atexit, pathlib, sys
from laya_plugins.cli import main
status = lambda: pathlib.Path("/proc/self/status").read_text()
atexit.register(lambda: print(status().split("VmHWM:")[1].split()[0], file=sys.stderr))
main()
"""


def measure(bundle: Path, folder: Path, count: int) -> None:
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"order": np.arange(count), "amount": random.exponential(50, count)})
    with Runtime.load(bundle, trace_dir=folder / "trace") as runtime:
        for start in range(0, count, 4096):
            runtime.decide_many(frame[start : start + 4096])
    is_bad = frame.amount + random.normal(0, 30, count) > 120
    outcomes = frame[["order"]].assign(truth=np.where(is_bad, "block", "allow"))
    outcomes.sample(frac=0.8, random_state=0).to_csv(folder / "outcomes.csv", index=False)
    (folder / "costs.toml").write_text(COSTS)
    options = "--label truth --outcomes outcomes.csv --id order --costs costs.toml --json"
    command = [sys.executable, "-c", _EVALUATE, "evaluate", bundle, "trace", *options.split()]
    start = time.perf_counter()
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    seconds, peak = time.perf_counter() - start, int(result.stderr.split()[-1]) / 1024
    assert json.loads(result.stdout)["records"] == 0.8 * count
    print(f"  {count:>9,} decisions: {seconds:5.1f} s, peak memory {peak:.0f} MB", flush=True)


def main(data: Path, work: Path) -> None:
    features = [bundles.AMOUNT, bundles.feature("order", "id")]
    bundle = bundles.write(work / "payments", features=features, rules=RULES)
    print("\nevaluate, with costs and the outcomes of 80% of a trace")
    for count in (100_000, 1_000_000, 3_000_000):
        with tempfile.TemporaryDirectory(dir=work) as folder:
            measure(bundle, Path(folder), count)


if __name__ == "__main__":
    run(main)
