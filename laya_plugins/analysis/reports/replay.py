"""The HTML report of `laya-plugins replay`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from laya_plugins.analysis.reports.page import Page

_DIGITS = {"hit_rate": 1, "time_saved": 0, "worst_action_loss": 1, "disagreement": 3}


def percentages(rows: Sequence[Mapping[str, Any]]) -> list[dict[str, str]]:
    """Format each row's values as text, with rates as percentages."""
    return [
        {k: f"{v:.{_DIGITS[k]}%}" if k in _DIGITS else str(v) for k, v in row.items()}
        for row in rows
    ]


def pivot_by_action(rows: Sequence[Mapping[str, Any]]) -> list[dict[str, str]]:
    """Pivot to one row for each action, with its hit rate and disagreement under each setting."""
    table: dict[str, dict[str, str]] = {}
    for row in rows:
        action_row = table.setdefault(
            row["action"], {k: str(row[k]) for k in ("action", "records")}
        )
        action_row[row["setting"]] = f"{row['hit_rate']:.0%}, {row['disagreement']:.1%}"
    return list(table.values())


def write(page: Page, summary: Mapping[str, Any], path: Path) -> None:
    """Fill in `page` from the replay's `summary`, and save it to `path`."""
    results = summary["settings"]
    names, colours = [row["setting"] for row in results], [f"C{n}" for n in range(len(results))]
    page.text(summary["recommendation"], lead=True)
    page.text(
        f"{summary['records']:,} records were replayed, starting with an empty cache and with "
        "bypass off. A student knew only what the bundle teaches it. "
        "A hit is a record that did not reach the model. Disagreement is the share of "
        "all records whose answer differs from the one with no cache. Time covers the whole "
        "runtime, on the machine that ran the replay."
    )
    page.table(percentages(results))
    with page.plots(3, 0.6 + 0.3 * len(names)) as plots:
        for plot, key in zip(plots, ("hit_rate", "disagreement", "time_saved"), strict=True):
            plot.barh(names, [100 * row[key] for row in results], color=colours)
            plot.set(xlabel=f"{key.replace('_', ' ')}, %")
            plot.tick_params(labelleft=key == "hit_rate", left=False)
            plot.invert_yaxis()
        plots[1].set_xlim(left=0)

    page.heading("Over the log")
    page.text("A step in the second plot is a burst of changed answers.")
    with page.plots(2) as (hit_plot, change_plot):
        for name, intervals in summary["over_time"].items():
            ends = [interval["records"] for interval in intervals]
            changed = np.diff(ends, prepend=0) * [
                interval["disagreement"] for interval in intervals
            ]
            hit_plot.plot(ends, [100 * interval["hit_rate"] for interval in intervals], label=name)
            change_plot.plot(ends, np.cumsum(changed))
        hit_plot.set(xlabel="records", ylabel="hit rate, %")
        change_plot.set(xlabel="records", ylabel="answers changed so far")
        for plot in (hit_plot, change_plot):
            plot.locator_params("x", nbins=5)
        hit_plot.figure.legend(loc="outside upper center", ncols=5)

    page.heading("Frequent and long-tail traffic")
    page.text("A record is frequent if the model's input occurs more than once in the log.")
    page.table(percentages(summary["by_traffic"]))
    page.heading("By action")
    page.text(
        "Records are grouped by the action that they get with no cache. Each cell shows their hit "
        "rate, and the share whose answer the cache changed."
    )
    page.table(pivot_by_action(summary["by_action"]))
    page.write(path)
