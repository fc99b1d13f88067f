"""`laya-plugins drift`."""

import itertools
from pathlib import Path
from typing import Annotated

import typer

from laya_plugins.cli import tables
from laya_plugins.cli.options import (
    Bundle,
    DateOrder,
    Decimal,
    Delimiter,
    Encoding,
    File,
    Json,
    check_report,
    progress,
    reading,
)
from laya_plugins.errors import UsageError

ACTIONS = "(actions)"


def drift(
    bundle: Bundle,
    file: File,
    threshold: Annotated[float, typer.Option(min=0, help="The PSI that counts as drift.")] = 0.2,
    report: Annotated[Path | None, typer.Option(help="Also write an HTML page here.")] = None,
    update: Annotated[
        bool, typer.Option("--update", help="Make these records the bundle's statistics instead.")
    ] = False,
    limit: Annotated[int, typer.Option(min=1, help="The most records to read.")] = 100_000,
    as_json: Json = False,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
) -> None:
    """Compare records with the bundle's statistics. The exit status is 1 if they drifted."""
    from laya_plugins.analysis.reports import drift as view
    from laya_plugins.analysis.reports.page import Page
    from laya_plugins.build import statistics
    from laya_plugins.io.chunks import decided, records_of, rows_for
    from laya_plugins.offline import load
    from shared_core.toolkit.pipelines import FEWEST_RECORDS, Baseline, DriftWindow

    check_report(report, file)
    pipeline = load(bundle)
    manifest, no_record = pipeline.manifest, f"{file} has no valid record; `decide` says why"
    page = Page(f"Drift of {manifest.name} {manifest.version}") if report else None
    every = rows_for(pipeline, file, reading(encoding, delimiter, decimal, date_order))
    rows = itertools.islice(every, limit)
    if update:
        if not (
            count := statistics.write(
                pipeline.bundle.root, pipeline, records_of(rows), with_rules=True
            )
        ):
            raise UsageError(no_record)
        progress(f"the bundle's statistics are now those of {count:,} records")
        return
    if not pipeline.bundle.statistics:
        raise UsageError(f"{bundle} has no stats.json; write one from usual records, with --update")

    baseline = Baseline(pipeline.bundle.statistics, manifest, pipeline.fields)
    window, skipped = DriftWindow(baseline, limit), 0
    for batch in decided(pipeline, rows):
        skipped += len(batch) - window.keep(batch)
    if next(every, None):
        progress(f"comparing the first {limit:,} records; --limit takes more")
    if not len(seen := window.observations()):
        raise UsageError(no_record)
    if min(len(seen), pipeline.bundle.statistics.rows) < FEWEST_RECORDS:
        progress(f"with under {FEWEST_RECORDS} records on either side, chance can look like drift")
    drifts = list(baseline.features(seen).items())
    drifts += [(ACTIONS, actions)] if (actions := baseline.actions(seen)) else []
    drifts.sort(key=lambda pair: -pair[1].psi)
    summary = {
        "drifted": any(own.psi > threshold for _, own in drifts),
        "records": len(seen),
        "skipped": skipped,
        "threshold": threshold,
        "features": [{"name": n, "psi": d.psi, "drifted": d.psi > threshold} for n, d in drifts],
    }
    if page and report:
        view.write(page, summary, drifts, report)
    tables.show(summary, as_json, 40)
    raise typer.Exit(1 if summary["drifted"] else 0)
