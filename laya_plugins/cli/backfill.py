"""`laya-plugins backfill`."""

from pathlib import Path
from typing import Annotated

import typer

from laya_plugins.cli.options import DateOrder, Decimal, Delimiter, Encoding, progress, read_options
from laya_plugins.errors import UsageError


def backfill(
    file: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="Past records in any order: CSV, JSON or Parquet."),
    ],
    windows: Annotated[
        Path,
        typer.Argument(metavar="WINDOWS", help="A TOML file of windowed features, or a bundle."),
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            help="Write the records with their windows: .csv, .jsonl or, from one, .parquet."
        ),
    ] = None,
    fill: Annotated[
        bool,
        typer.Option(
            "--fill", help="Store the recent records in the bundle's Redis or snapshot folder."
        ),
    ] = False,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
) -> None:
    """Compute the windows of past records, or fill a server's store."""
    from laya_plugins.build.backfill.backfill import backfill_file
    from laya_plugins.build.backfill.fill import fill_store

    if not (out or fill):
        raise UsageError("add --out FILE to write the windows, or --fill to store them")
    options = read_options(encoding, delimiter, decimal, date_order)
    if out:
        progress(f"Wrote {backfill_file(file, windows, out, options):,} records to {out}.")
    if fill:
        progress(f"Stored {fill_store(file, windows, options):,} recent records.")
