"""The HTML report of `laya-plugins drift`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from laya_plugins.analysis.reports.page import Page
from shared_core.toolkit.pipelines import Drift

MAX_PLOTS = 24


def write(
    page: Page, summary: Mapping[str, Any], drifts: Sequence[tuple[str, Drift]], path: Path
) -> None:
    """Fill in `page` and save it to `path`. `drifts` must be sorted with the largest PSI first."""
    threshold = summary["threshold"]
    drifted = [name for name, drift in drifts if drift.psi > threshold]
    page.text(f"Drifted: {', '.join(drifted)}." if drifted else "Nothing has drifted.", lead=True)
    page.text(
        f"{summary['records']:,} records, against the bundle's statistics. The measure is the "
        f"population stability index (PSI), and above {threshold:g} counts as drift."
    )
    shown = drifts[:MAX_PLOTS]
    with page.plots(1, 0.8 + 0.22 * len(shown)) as (plot,):
        colours = ["C3" if drift.psi > threshold else "C0" for _, drift in shown]
        plot.barh(range(len(shown)), [drift.psi for _, drift in shown], color=colours)
        plot.set_yticks(range(len(shown)), [name[:40] for name, _ in shown])
        plot.axvline(threshold, color="grey", linestyle="--")
        plot.set(xlabel="PSI", ylim=(len(shown) - 0.4, -0.6))

    page.heading("Distributions")
    page.text("Grey is the bundle's statistics, and blue is this file.")
    binned = [(name, drift) for name, drift in shown if drift.bins]
    for start in range(0, len(binned), 2):
        pair = binned[start : start + 2]
        with page.plots(2, 1.2 + 0.2 * max(len(drift.bins) for _, drift in pair)) as plots:
            for plot, (name, drift) in zip(plots, pair, strict=False):
                positions = np.arange(len(drift.bins))
                plot.barh(positions - 0.2, np.multiply(drift.expected, 100), 0.4, color="#aab4c0")
                plot.barh(positions + 0.2, np.multiply(drift.seen, 100), 0.4, color="C0")
                plot.set_yticks(positions, [text[:24] for text in drift.bins])
                plot.set(title=f"{name[:40]}: {drift.psi:.2f}", xlabel="% of records")
                plot.invert_yaxis()
            plots[-1].set_visible(len(pair) == 2)
    page.write(path)
