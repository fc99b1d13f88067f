"""`laya-plugins train`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from laya_plugins.build.train.config import Head
from laya_plugins.cli import tables
from laya_plugins.cli.bundles import describe
from laya_plugins.cli.options import (
    Decimal,
    Delimiter,
    Encoding,
    Json,
    OutOfScope,
    Overwrite,
    Prefix,
    Teach,
    Windows,
    check_report_path,
    progress,
    read_options,
)


def train(
    out: Annotated[Path, typer.Option(help="The folder to write the bundle to.")],
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="A file of labelled records.")
    ] = None,
    label: Annotated[
        str | None, typer.Option(help="The column of FILE with the correct answers.")
    ] = None,
    encoder: Annotated[
        str | None,
        typer.Option(
            help="A sentence encoder, such as Xenova/all-MiniLM-L6-v2, to train a router of texts."
        ),
    ] = None,
    text: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="The column that the encoder reads. subject+body joins two.  "
            "[default: all free text]",
        ),
    ] = None,
    prefix: Prefix = None,
    out_of_scope: OutOfScope = None,
    teach: Teach = None,
    preferences: Annotated[
        Path | None,
        typer.Option(
            help="A file of records with the columns `better` and `worse`, which each name a class."
        ),
    ] = None,
    from_bundle: Annotated[
        Path | None,
        typer.Option("--from", help="Continue from this bundle, which `train` must have written."),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(help="The bundle's name.  [default: that of --from, or else of --out]"),
    ] = None,
    version: Annotated[
        str | None,
        typer.Option(help="The bundle's version.  [default: v1, or the one after --from's]"),
    ] = None,
    drop: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="A column to leave out. Repeat it for more."),
    ] = None,
    head: Annotated[
        Head | None,
        typer.Option(
            help="What the model outputs: classes, a score, or (continuous) a mean and a "
            "variance.  [default: inferred from the label]"
        ),
    ] = None,
    width: Annotated[
        int | None, typer.Option(help="The network's hidden size.  [default: 64]")
    ] = None,
    num_experts: Annotated[
        int | None, typer.Option(help="The number of experts in the network.  [default: 8]")
    ] = None,
    router_top_k: Annotated[
        int | None, typer.Option(help="How many experts each record uses.  [default: 2]")
    ] = None,
    num_iterations: Annotated[
        int | None, typer.Option(help="How many times the experts refine the scores.  [default: 2]")
    ] = None,
    class_weights: Annotated[
        str | None, typer.Option(help="The word balanced, or weights such as fraud=5,other=2.")
    ] = None,
    epochs: Annotated[
        int | None, typer.Option(help="The maximum number of epochs.  [default: 60]")
    ] = None,
    validation_share: Annotated[
        float | None,
        typer.Option(help="The share of rows to hold out for validation.  [default: 0.15]"),
    ] = None,
    review_share: Annotated[
        float | None,
        typer.Option(
            help="Add a gate that sends this share of records to review; 0 adds none.  "
            "[default: 0.05]"
        ),
    ] = None,
    target_error: Annotated[
        float | None,
        typer.Option(help="Instead, add a gate that keeps errors on the rest within this rate."),
    ] = None,
    anchor: Annotated[
        float | None,
        typer.Option(
            help="How strongly training on preferences is held close to the starting model.  "
            "[default: 0.1]"
        ),
    ] = None,
    seed: Annotated[int | None, typer.Option(help="The random seed.  [default: 0]")] = None,
    report: Annotated[
        Path | None, typer.Option(help="Also write an HTML report to this file.")
    ] = None,
    windows: Windows = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
) -> None:
    """Train a model on labels or preferences, and write its bundle."""
    from laya_plugins.build.train.train import train as run
    from laya_plugins.io.samples import read_sample

    for input_file in filter(None, (file, preferences, out_of_scope, teach)):
        check_report_path(report, input_file)
    options = read_options(encoding, delimiter, decimal)
    data, pairs, unknown, unlabelled = (
        path and read_sample(path, options, sys.maxsize)
        for path in (file, preferences, out_of_scope, teach)
    )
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
        windows=windows,
        encoder=encoder,
        text=text,
        prefix=prefix,
        out_of_scope=unknown,
        target_error=target_error,
        teach=unlabelled,
    )
    figures = {
        key: value for key, value in summary.items() if as_json or not isinstance(value, list)
    }
    tables.show(figures, as_json)
    describe(out)
    progress(f"The bundle is in {out}. You can now edit its manifest and rules.")
