"""`laya-plugins quantize`."""

import itertools
from pathlib import Path
from typing import Annotated, Literal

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
    Overwrite,
    progress,
    read_options,
)
from laya_plugins.errors import UsageError

MAX_RECORDS = 5000


def quantize(
    bundle: Bundle,
    file: File,
    to: Annotated[
        Literal["fp16", "int8"],
        typer.Option(help="The precision: int8 for CPUs, or fp16 for GPUs."),
    ],
    out: Annotated[Path, typer.Option(help="The folder to write the quantised bundle to.")],
    max_disagreement: Annotated[
        float,
        typer.Option(
            min=0, max=1, help="Write nothing if more than this share of decisions changes."
        ),
    ] = 0.005,
    overwrite: Overwrite = False,
    as_json: Json = False,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
) -> None:
    """Make an FP16 or INT8 copy of a bundle, if few decisions change."""
    from laya_plugins.build import quantize
    from laya_plugins.io.chunks import rows_for
    from laya_plugins.offline import load

    pipeline, options = load(bundle), read_options(encoding, delimiter, decimal, date_order)
    rows = list(itertools.islice(rows_for(pipeline, file, options), MAX_RECORDS))
    problems = pipeline.parser.records([row.record for row in rows]).problems
    if problems or not rows:
        messages = [
            f"line {rows[index].line}: {rows[index].problem or problems[index].text}"
            for index in sorted(problems)
        ]
        raise UsageError(f"{file}: {[*messages, 'it has no records'][0]}")
    progress(f"Making the {to} variant, and comparing it on the records ...")
    report = quantize.quantize(
        bundle, [row.record for row in rows], out, to, max_disagreement, overwrite
    )
    tables.show(report, as_json)
    if report["speed_ratio"] < 1:
        progress("WARNING: the quantised bundle is slower than the original on this machine")
