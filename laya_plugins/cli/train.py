"""`laya-plugins train`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from laya_plugins.build.train.config import Head
from laya_plugins.cli import tables
from laya_plugins.cli.options import (
    Decimal,
    Delimiter,
    Encoding,
    Force,
    Json,
    check_report,
    progress,
    reading,
)


def train(
    out: Annotated[Path, typer.Option(help="The bundle's new folder.")],
    file: Annotated[Path | None, typer.Argument(metavar="FILE", help="Labelled records.")] = None,
    label: Annotated[str | None, typer.Option(help="Their column of right answers.")] = None,
    preferences: Annotated[
        Path | None, typer.Option(help="Records with `better` and `worse`.")
    ] = None,
    from_bundle: Annotated[
        Path | None, typer.Option("--from", help="A bundle that this wrote.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="[default: the folder's]")] = None,
    version: Annotated[str | None, typer.Option(help="[default: v1, or the next]")] = None,
    drop: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="One to leave out. Repeat it.")
    ] = None,
    head: Annotated[Head | None, typer.Option(help="[default: by the label]")] = None,
    width: Annotated[int | None, typer.Option(help="[default: 64]")] = None,
    num_experts: Annotated[int | None, typer.Option(help="[default: 8]")] = None,
    router_top_k: Annotated[int | None, typer.Option(help="[default: 2]")] = None,
    num_iterations: Annotated[int | None, typer.Option(help="[default: 2]")] = None,
    class_weights: Annotated[str | None, typer.Option(help="balanced, or as in fraud=5")] = None,
    epochs: Annotated[int | None, typer.Option(help="At most.  [default: 60]")] = None,
    validation_share: Annotated[float | None, typer.Option(help="[default: 0.15]")] = None,
    review_share: Annotated[
        float | None, typer.Option(help="For the gate.  [default: 0.05]")
    ] = None,
    anchor: Annotated[float | None, typer.Option(help="In tuning.  [default: 0.1]")] = None,
    seed: Annotated[int | None, typer.Option(help="[default: 0]")] = None,
    report: Annotated[Path | None, typer.Option(help="Also write an HTML page here.")] = None,
    overwrite: Force = False,
    as_json: Json = False,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
) -> None:
    """Train a model on labels or preferences, and make a bundle of it."""
    from laya_plugins.build.train.train import train as run
    from laya_plugins.io.samples import read_sample

    for read in filter(None, (file, preferences)):
        check_report(report, read)
    options = reading(encoding, delimiter, decimal)
    data, pairs = (own and read_sample(own, options, sys.maxsize) for own in (file, preferences))
    summary = run(
        data,
        out=out,
        label=label,
        preferences=pairs,
        from_bundle=from_bundle,
        name=name,
        version=version,
        drop=drop or (),
        head=head,
        width=width,
        num_experts=num_experts,
        router_top_k=router_top_k,
        num_iterations=num_iterations,
        class_weights=class_weights,
        epochs=epochs,
        validation_share=validation_share,
        review_share=review_share,
        anchor=anchor,
        seed=seed,
        report=report,
        overwrite=overwrite,
    )
    figures = {key: own for key, own in summary.items() if as_json or not isinstance(own, list)}
    tables.show(figures, as_json)
    progress(f"The bundle is in {out}. Its manifest and rules are yours to edit.")
