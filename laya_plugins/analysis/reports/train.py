"""The page of `laya-plugins train`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from laya_plugins.analysis.reports.page import Page


def write(page: Page, summary: Mapping[str, Any], path: Path) -> None:
    page.text(
        "Figures are of the validation rows, which also chose the epoch, the temperature and the "
        "gate. For unbiased figures, run laya-plugins evaluate on other records."
    )
    figures = {name: own for name, own in summary.items() if not isinstance(own, list)}
    texts = {
        name: f"{own:.4g}" if isinstance(own, float) else str(own) for name, own in figures.items()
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
            "On the diagonal, a confidence is the share that is right. A dot's area is its records."
        )
        with page.plots() as (plot,):
            most = max(own["records"] for own in bins)
            points = [[own[key] for own in bins] for key in ("confidence", "accuracy")]
            plot.plot([min(points[0]), 1], [min(points[0]), 1], color="grey", linestyle="--")
            plot.scatter(*points, [10 + 300 * own["records"] / most for own in bins])
            plot.set(xlabel="confidence", ylabel="accuracy")
    if rows := summary.get("by_coverage"):
        _, measure = rows[0]
        page.heading(f"{measure.replace('_', ' ').capitalize()} against coverage")
        page.text("Coverage is the share that the model answers, if a gate takes the least sure.")
        with page.plots() as (plot,):
            plot.plot([100 * own["coverage"] for own in rows], [own[measure] for own in rows])
            plot.set(xlabel="coverage, %", ylabel=measure.replace("_", " "))
    if usage := summary.get("expert_usage"):
        page.heading("Expert usage")
        with page.plots(1, 2.2) as (plot,):
            plot.bar([str(n + 1) for n in range(len(usage))], [100 * own for own in usage])
            plot.set(xlabel="expert", ylabel="% of the router's picks")
    page.write(path)
