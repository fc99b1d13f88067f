"""Peak memory of `laya-plugins decide` on a million rows, against a tenth as many."""

import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import psutil

from benchmarks import workload
from benchmarks.measure import run


def peak_megabytes(bundle: Path, file: Path) -> float:
    command = [Path(sys.executable).with_name("laya-plugins"), "decide", bundle, file]
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.05)
    assert process.returncode == 0
    return peak / 1e6


def main(data: Path, work: Path) -> None:
    bundle, file = work / "cached", work / "records.csv"
    frame = pd.DataFrame(workload.build(workload.bank_marketing(data), bundle, cache="exact"))
    print("\n`laya-plugins decide` on a CSV file")
    for rows in (100_000, 1_000_000):
        frame.sample(rows, replace=True, random_state=0).to_csv(file, index=False)
        start = time.perf_counter()
        peak = peak_megabytes(bundle, file)
        print(f"  {rows:9,} rows: {peak:.0f} MB, {time.perf_counter() - start:.0f} s", flush=True)
    file.unlink()


if __name__ == "__main__":
    run(main)
