"""The page of `laya-plugins replay`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from laya_plugins.analysis.reports.page import Page

_DIGITS = {"hit_rate": 1, "time_saved": 0, "worst_action_loss": 1, "disagreement": 3}


def percentages(rows: Sequence[Mapping[str, Any]]) -> list[dict[str, str]]:
    return [
        {k: f"{v:.{_DIGITS[k]}%}" if k in _DIGITS else str(v) for k, v in row.items()}
        for row in rows
    ]


def actions_across(rows: Sequence[Mapping[str, Any]]) -> list[dict[str, str]]:
    """A row for each action, with "hit rate, share lost" under each setting."""
    table: dict[str, dict[str, str]] = {}
    for row in rows:
        own = table.setdefault(row["action"], {k: str(row[k]) for k in ("action", "records")})
        own[row["setting"]] = f"{row['hit_rate']:.0%}, {row['disagreement']:.1%}"
    return list(table.values())


def write(page: Page, summary: Mapping[str, Any], path: Path) -> None:
    results = summary["settings"]
    names, colours = [row["setting"] for row in results], [f"C{n}" for n in range(len(results))]
    page.text(summary["recommendation"], lead=True)
    page.text(
        f"{summary['records']:,} records, from an empty cache with bypass off. A hit did not reach "
        "the model. Disagreement is the share of all records whose answer differs from the one "
        "with no cache. Time is the whole runtime's, on the machine that ran the replay."
    )
    page.table(percentages(results))
    with page.plots(3, 2.4) as plots:
        for plot, key in zip(plots, ("hit_rate", "disagreement", "time_saved"), strict=True):
            plot.barh(names, [100 * row[key] for row in results], color=colours)
            plot.set(xlabel=f"{key.replace('_', ' ')}, %")
            plot.tick_params(labelleft=key == "hit_rate", left=False)
            plot.invert_yaxis()
        plots[1].set_xlim(left=0)

    page.heading("Over the log")
    page.text("A step in the second plot is a burst of changed answers.")
    with page.plots(2) as (hits, wrong):
        for name, stretches in summary["over_time"].items():
            ends = [stretch["records"] for stretch in stretches]
            changed = np.diff(ends, prepend=0) * [stretch["disagreement"] for stretch in stretches]
            hits.plot(ends, [100 * stretch["hit_rate"] for stretch in stretches], label=name)
            wrong.plot(ends, np.cumsum(changed))
        hits.set(xlabel="records", ylabel="hit rate, %")
        wrong.set(xlabel="records", ylabel="answers changed so far")
        for plot in (hits, wrong):
            plot.locator_params("x", nbins=5)
        hits.figure.legend(loc="outside upper center", ncols=6)

    page.heading("Frequent and long-tail traffic")
    page.text("A record is frequent if the model's input occurs more than once in the log.")
    page.table(percentages(summary["by_traffic"]))
    page.heading("By action")
    page.text("Of the records that get an action with no cache: the hit rate, and the share lost.")
    page.table(actions_across(summary["by_action"]))
    page.write(path)
