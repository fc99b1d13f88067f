"""Draws the README's chart from the results of this run."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from benchmarks.measure import RESULTS

FILE = Path(__file__).parents[1] / "docs/speed.svg"
BARS = {  # maps each bar's label to the title of its report
    "XGBoost, 1,000 trees, batches of 256": "XGBoost, 1,000 trees: batches of 256, 1 thread(s)",
    "LightGBM, 1,000 trees, batches of 256": "LightGBM, 1,000 trees: batches of 256, 1 thread(s)",
    "XGBoost, 1,000 trees, one record": "XGBoost, 1,000 trees: one record, 1 thread(s)",
    "Random forest, batches of 256": "A forest of 100 full trees: batches of 256, 1 thread(s)",
    "Small MLP, batches of 256": "An MLP of 256 and 128 units: batches of 256, 1 thread(s)",
}


def draw() -> None:
    rates = [RESULTS[title] for title in BARS.values()]
    ratios = [np.divide(r.get("decide") or r["decide_many"], r["ONNX Runtime"]) for r in rates]
    low, median, high = np.quantile(ratios, (0, 0.5, 1), axis=1)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "0"}):
        plot = (figure := Figure((8, 2.8), layout="constrained")).subplots()
        plot.barh(list(BARS), median, 0.6, xerr=(median - low, high - median), color="#2a6fbb")
        for row, (ratio, end) in enumerate(zip(median, high, strict=True)):
            plot.annotate(
                f"{ratio:.1f}×", (max(end, 1), row), (5, 0), textcoords="offset points", va="center"
            )
        plot.axvline(1, color="#444", linestyle=":")
        plot.set_xlabel("Throughput over bare ONNX Runtime's (1 thread; median and range)")
        figure.suptitle("With validation, 50 rules and a gate switched on")
        plot.margins(x=0.1)
        plot.invert_yaxis()
        plot.spines[["top", "right"]].set_visible(False)
        figure.savefig(FILE, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
