"""Draws the README's chart."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

FILE = Path(__file__).parents[1] / "docs/speed.svg"
TICKS = (0.25, 0.5, 1, 2, 4, 8, 16)


def draw(sizes: Sequence[int], speedups: dict[str, dict[str, list[float]]]) -> None:
    """Draw a panel for each kind of model, with a line for each table's speedups by batch size."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "0"}):
        figure = Figure((9, 3.4), layout="constrained")
        panels = figure.subplots(1, len(speedups), sharey=True)
        for panel, (model, tables) in zip(panels, speedups.items(), strict=True):
            for table, ratios in tables.items():
                panel.loglog(sizes, ratios, marker="o", markersize=3, label=table)
            panel.axhline(1, color="#444", linestyle=":")
            panel.set_title("Random forest" if model == "forest" else model, fontsize=11)
            panel.set_xticks(sizes, map(str, sizes), fontsize=8)
            panel.set_yticks(TICKS, [f"{tick:g}×" for tick in TICKS])
            panel.set_xlabel("Records a call", fontsize=9)
            panel.minorticks_off()
            panel.spines[["top", "right"]].set_visible(False)
        labelled_lines = panels[0].get_legend_handles_labels()
        figure.legend(*labelled_lines, loc="outside lower center", ncols=4, frameon=False)
        figure.suptitle(
            "Throughput over the fastest other engine at each batch size, on one thread"
        )
        figure.savefig(FILE, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
