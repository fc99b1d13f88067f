"""`laya-plugins replay`."""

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


def replay(
    bundle: Bundle,
    file: File,
    max_disagreement: Annotated[
        list[float] | None,
        typer.Option(
            min=0,
            max=1,
            help="A disagreement budget to try: the share of answers that the cache may change. "
            "Repeat it to compare several.  [default: 0.001 0.005 0.02, and the bundle's]",
        ),
    ] = None,
    report: Annotated[
        Path | None, typer.Option(help="Also write an HTML report to this file.")
    ] = None,
    batch: Annotated[
        int, typer.Option(min=1, help="The batch size. Use the one that is typical of your server.")
    ] = 32,
    limit: Annotated[
        int, typer.Option(min=1, help="The maximum number of records to read.")
    ] = 100_000,
    seed: Annotated[int, typer.Option(min=0, help="The cache's random seed.")] = 0,
    as_json: Json = False,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
) -> None:
    """Replay a traffic log to compare cache settings.

    For each setting, this shows the hit rate, the time saved and the share of answers that change.
    """
    from rich.console import Console
    from rich.progress import track

    from laya_plugins.analysis import replay
    from laya_plugins.analysis.reports import replay as html_report
    from laya_plugins.analysis.reports.page import Page
    from laya_plugins.io.chunks import records_of, rows_for
    from laya_plugins.offline import load

    check_report_path(report, file)
    pipeline = load(bundle)
    manifest = pipeline.manifest
    page = Page(f"The cache for {manifest.name} {manifest.version}") if report else None
    rows = rows_for(pipeline, file, read_options(encoding, delimiter, decimal, date_order))
    records = records_of(itertools.islice(rows, limit))
    if next(rows, None):
        progress(f"replaying the first {limit:,} records; raise --limit to use more")
    reads_text = any(field.in_model and field.type == "text" for field in pipeline.fields)
    runs = replay.plan_runs(manifest.cache, max_disagreement or (), seed, reads_text)
    starts = range(0, len(records), batch)
    console = Console(stderr=True)
    tracked_starts = track(
        starts, "", console=console, transient=True, disable=not console.is_terminal
    )
    repeated = replay.play(
        pipeline, runs, (records[start : start + batch] for start in tracked_starts)
    )
    if invalid := len(records) - len(repeated):
        progress(
            f"skipped {invalid:,} invalid records; `laya-plugins decide` lists their line numbers"
        )
    if not len(repeated):
        raise UsageError(f"{file} has no valid record; give a log of what callers send")
    summary = replay.summary(runs, repeated, pipeline.manifest.cache)
    if page and report:
        html_report.write(page, summary, report)
    if as_json:
        tables.show(summary | {"skipped": invalid}, True)
        return
    shown_tables = {
        "records": summary["records"],
        "settings": html_report.percentages(summary["settings"]),
        "by_traffic": html_report.percentages(summary["by_traffic"]),
        "by_action: hit rate, share lost": html_report.pivot_by_action(summary["by_action"]),
    }
    tables.show(shown_tables, False)
    print(f"\n{summary['recommendation']}")
