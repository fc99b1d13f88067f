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
    check_report,
    progress,
    reading,
)
from laya_plugins.errors import UsageError


def replay(
    bundle: Bundle,
    file: File,
    max_disagreement: Annotated[
        list[float] | None,
        typer.Option(min=0, max=1, help="Repeat it to compare.  [default: 0.001 0.005 0.02]"),
    ] = None,
    report: Annotated[Path | None, typer.Option(help="Also write an HTML page here.")] = None,
    batch: Annotated[int, typer.Option(min=1, help="Records at once, as you serve.")] = 32,
    limit: Annotated[int, typer.Option(min=1, help="The most records to read.")] = 100_000,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    as_json: Json = False,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
) -> None:
    """Show what the cache would save and change on a log of traffic."""
    from rich.console import Console
    from rich.progress import track

    from laya_plugins.analysis import replay
    from laya_plugins.analysis.reports import replay as view
    from laya_plugins.analysis.reports.page import Page
    from laya_plugins.io.chunks import records_of, rows_for
    from laya_plugins.offline import load

    check_report(report, file)
    pipeline = load(bundle)
    manifest = pipeline.manifest
    page = Page(f"The cache for {manifest.name} {manifest.version}") if report else None
    rows = rows_for(pipeline, file, reading(encoding, delimiter, decimal, date_order))
    records = records_of(itertools.islice(rows, limit))
    if next(rows, None):
        progress(f"replaying the first {limit:,} records; --limit takes more")
    runs = replay.settings(manifest.cache, max_disagreement or (), seed)
    starts = range(0, len(records), batch)
    console = Console(stderr=True)
    shown = track(starts, "", console=console, transient=True, disable=not console.is_terminal)
    repeated = replay.play(pipeline, runs, (records[at : at + batch] for at in shown))
    if invalid := len(records) - len(repeated):
        progress(f"skipped {invalid:,} invalid records; `laya-plugins decide` names their lines")
    if not len(repeated):
        raise UsageError(f"{file} has no valid record; give a log of what callers send")
    summary = replay.summary(runs, repeated, pipeline.manifest.cache)
    if page and report:
        view.write(page, summary, report)
    if as_json:
        tables.show(summary | {"skipped": invalid}, True)
        return
    shown_tables = {
        "records": summary["records"],
        "settings": view.percentages(summary["settings"]),
        "by_traffic": view.percentages(summary["by_traffic"]),
        "by_action: hit rate, share lost": view.actions_across(summary["by_action"]),
    }
    tables.show(shown_tables, False)
    print(f"\n{summary['recommendation']}")
