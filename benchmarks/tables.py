"""The same records as dicts and as pandas, Polars and Arrow tables, 4,096 a call, on one thread."""

from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa

from benchmarks import trees, workload
from benchmarks.measure import interleave, rate, report, run
from laya_plugins import Runtime


def compare(title: str, runtime: Runtime, frame: pd.DataFrame, **other_forms) -> None:
    forms = {"dicts": frame.to_dict("records"), "pandas": frame, "Polars": pl.from_pandas(frame)}
    forms |= {"Arrow": pa.Table.from_pandas(frame), **other_forms}
    decide, expected = trees.actions_of(runtime), runtime.decide_many(forms["dicts"]).actions
    assert all(decide(data) == expected for data in forms.values())
    rounds = {name: rate(decide, [data] * 5, len(frame)) for name, data in forms.items()}
    report(title, interleave(rounds, 21, pause=0))


def main(data: Path, work: Path) -> None:
    records = workload.build(workload.bank_marketing(data), work / "table")
    runtime = Runtime.load(work / "table", threads=1)
    compare("9 numbers and 10 categories", runtime, pd.DataFrame(records[:4096]))
    _, traffic, folder = trees.trained(data, work, "bank_marketing", "XGBoost")
    frame = pd.DataFrame(traffic).add_prefix("x")
    compare("62 numbers", trees.load(folder, traffic), frame, array=traffic)


if __name__ == "__main__":
    run(main)
