"""The HTML report of `laya-plugins train`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from laya_plugins.analysis.reports.page import Page


def write(page: Page, summary: Mapping[str, Any], path: Path) -> None:
    """Fill in `page` from the training `summary`, and save it to `path`."""
    page.text(
        "These figures come from the validation rows, which were also used to choose the epoch, "
        "the temperature and the gate. For unbiased figures, run laya-plugins evaluate on other "
        "records."
    )
    figures = {name: value for name, value in summary.items() if not isinstance(value, list)}
    texts = {
        name: f"{value:.4g}" if isinstance(value, float) else str(value)
        for name, value in figures.items()
    }
    page.table([{"figure": name.replace("_", " "), "value": text} for name, text in texts.items()])
    if curves := summary.get("curves"):
        page.heading("Learning curves")
        page.text("The dashed line is the epoch that was kept.")
        with page.plots(len(curves)) as plots:
            for plot, curve in zip(plots, curves, strict=True):
                epochs = range(1, len(curve["training"]) + 1)
                plot.plot(epochs, curve["training"], label="training")
                plot.plot(epochs, curve["validation"][1:], label="validation")
                plot.axvline(curve["best"], color="grey", linestyle="--")
                plot.set(xlabel="epoch", ylabel=f"loss on {curve['name']}")
                plot.legend()
    if bins := summary.get("calibration"):
        page.heading("Reliability")
        page.text(
            "On the diagonal, confidence equals accuracy. A dot's area shows its number of records."
        )
        with page.plots() as (plot,):
            max_records = max(point["records"] for point in bins)
            points = [[point[key] for point in bins] for key in ("confidence", "accuracy")]
            plot.plot([min(points[0]), 1], [min(points[0]), 1], color="grey", linestyle="--")
            plot.scatter(*points, [10 + 300 * point["records"] / max_records for point in bins])
            plot.set(xlabel="confidence", ylabel="accuracy")
    if rows := summary.get("by_coverage"):
        _, measure = rows[0]
        page.heading(f"{measure.replace('_', ' ').capitalize()} against coverage")
        page.text(
            "Coverage is the share of records that the model answers when a gate diverts those "
            "that it is least sure of."
        )
        with page.plots() as (plot,):
            plot.plot(
                [100 * point["coverage"] for point in rows], [point[measure] for point in rows]
            )
            plot.set(xlabel="coverage, %", ylabel=measure.replace("_", " "))
    if usage := summary.get("expert_usage"):
        page.heading("Expert usage")
        with page.plots(1, 2.2) as (plot,):
            plot.bar([str(n + 1) for n in range(len(usage))], [100 * share for share in usage])
            plot.set(xlabel="expert", ylabel="% of the router's picks")
    page.write(path)
