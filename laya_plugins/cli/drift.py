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
    check_report_path,
    progress,
    read_options,
)
from laya_plugins.errors import UsageError

ACTIONS = "(actions)"


def drift(
    bundle: Bundle,
    file: File,
    threshold: Annotated[
        float,
        typer.Option(min=0, help="A population stability index (PSI) above this counts as drift."),
    ] = 0.2,
    report: Annotated[
        Path | None, typer.Option(help="Also write an HTML report to this file.")
    ] = None,
    update: Annotated[
        bool,
        typer.Option(
            "--update",
            help="Do not compare: replace the bundle's statistics with those of these records.",
        ),
    ] = False,
    limit: Annotated[
        int, typer.Option(min=1, help="The maximum number of records to read.")
    ] = 100_000,
    as_json: Json = False,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
) -> None:
    """Check records for drift from the bundle's statistics.

    The exit status is 1 if a feature or the mix of actions has drifted.
    """
    from laya_plugins.analysis.reports import drift as html_report
    from laya_plugins.analysis.reports.page import Page
    from laya_plugins.build import statistics
    from laya_plugins.io.chunks import decide_batches, records_of, rows_for
    from laya_plugins.offline import load
    from shared_core.toolkit.pipelines import MIN_DRIFT_RECORDS, Baseline, DriftWindow

    check_report_path(report, file)
    pipeline = load(bundle)
    manifest, no_record_message = (
        pipeline.manifest,
        f"{file} has no valid record; `laya-plugins decide` shows why",
    )
    page = Page(f"Drift of {manifest.name} {manifest.version}") if report else None
    all_rows = rows_for(pipeline, file, read_options(encoding, delimiter, decimal, date_order))
    rows = itertools.islice(all_rows, limit)
    if update:
        if not (
            count := statistics.write(
                pipeline.bundle.root, pipeline, records_of(rows), with_rules=True
            )
        ):
            raise UsageError(no_record_message)
        progress(f"the bundle's statistics are now those of {count:,} records")
        return
    if not pipeline.bundle.statistics:
        raise UsageError(
            f"{bundle} has no stats.json; create it by running this on typical records with "
            "--update"
        )

    baseline = Baseline(pipeline.bundle.statistics, manifest, pipeline.all_fields)
    window, skipped = DriftWindow(baseline, limit), 0
    for batch in decide_batches(pipeline, rows):
        skipped += len(batch) - window.add_rows(batch)
    if next(all_rows, None):
        progress(f"comparing the first {limit:,} records; raise --limit to use more")
    if not len(observations := window.observations()):
        raise UsageError(no_record_message)
    if min(len(observations), pipeline.bundle.statistics.rows) < MIN_DRIFT_RECORDS:
        progress(
            f"with under {MIN_DRIFT_RECORDS} records on either side, chance can look like drift"
        )
    drifts = list(baseline.features(observations).items())
    drifts += [(ACTIONS, actions)] if (actions := baseline.actions(observations)) else []
    drifts.sort(key=lambda pair: -pair[1].psi)
    summary = {
        "drifted": any(d.psi > threshold for _, d in drifts),
        "records": len(observations),
        "skipped": skipped,
        "threshold": threshold,
        "features": [{"name": n, "psi": d.psi, "drifted": d.psi > threshold} for n, d in drifts],
    }
    if page and report:
        html_report.write(page, summary, drifts, report)
    tables.show(summary, as_json, 40)
    raise typer.Exit(1 if summary["drifted"] else 0)
