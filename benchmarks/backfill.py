"""`backfill` of a Parquet file beside pandas' grouped rolling windows: time and peak memory."""

import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w

from benchmarks.measure import run
from laya_plugins.build.backfill.backfill import backfill_file
from laya_plugins.io.options import ReadOptions

AGGREGATES = ("count", "sum", "mean", "min", "max")


def make_history(path: Path, rows: int, cards: int) -> None:
    random = np.random.default_rng(0)
    frame = {
        "payment": np.arange(rows),
        "card": random.integers(cards, size=rows),
        "at": pd.to_datetime(1_700_000_000 + random.integers(30 * 86_400, size=rows), unit="s"),
        "amount": random.lognormal(3, 1, rows).round(2),
    }
    pd.DataFrame(frame).to_parquet(path)


def with_pandas(history: Path, out: Path) -> None:
    frame = pd.read_parquet(history)
    ordered = frame.sort_values(["card", "at"], kind="stable")
    rolling = ordered.set_index("at").groupby("card", sort=False)["amount"].rolling("7D")
    for aggregate in AGGREGATES:
        frame[aggregate] = pd.Series(getattr(rolling, aggregate)().to_numpy(), ordered.index)
    frame.to_parquet(out)


def with_backfill(history: Path, out: Path) -> None:
    shared = {"by": "card", "id": "payment", "time": "at", "window": "7d"}
    tables = [
        {"name": a, "type": a, **shared} | ({} if a == "count" else {"of": "amount"})
        for a in AGGREGATES
    ]
    (windows := out.with_suffix(".toml")).write_text(tomli_w.dumps({"features": tables}))
    backfill_file(history, windows, out, ReadOptions())


def measured(function, *arguments) -> tuple[float, float]:
    """Return the seconds that a call takes, and the process's peak memory in MB."""
    start = time.perf_counter()
    function(*arguments)
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return time.perf_counter() - start, int(peak[1]) / 1000


def main(data: Path, work: Path) -> None:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for rows, cards in [(10**7, 500_000), (10**7, 10_000), (2 * 10**7, 10**6)]:
            make_history(history := work / "history.parquet", rows, cards)
            outs = {with_backfill: work / "ours.parquet", with_pandas: work / "theirs.parquet"}
            print(
                f"\n{rows:,} unsorted rows of {cards:,} cards, {len(AGGREGATES)} windows of 7 days"
            )
            for function, out in outs.items():
                out.unlink(missing_ok=True)
                seconds, megabytes = pool.submit(measured, function, history, out).result()
                print(f"  {function.__name__:14}{seconds:7.1f} s{megabytes:8,.0f} MB", flush=True)
            for name in AGGREGATES:
                ours, theirs = (pd.read_parquet(out, columns=[name]) for out in outs.values())
                np.testing.assert_allclose(ours, theirs, 1e-6)


if __name__ == "__main__":
    run(main)
