"""`laya-plugins pack`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from laya_plugins.cli.bundles import describe
from laya_plugins.cli.options import (
    Decimal,
    Delimiter,
    Encoding,
    Json,
    Overwrite,
    Prefix,
    Teach,
    TextColumns,
    Windows,
    progress,
    read_options,
)
from shared_core.toolkit.bundles import Kind


def pack(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A model file, an MLflow folder, a Hugging Face name, or module:factory for a "
            "Python model.",
        ),
    ],
    out: Annotated[Path, typer.Option(help="The folder to write the bundle to.")],
    data: Annotated[
        Path | None,
        typer.Option(
            help="Sample inputs, to infer the features from and test the bundle on: a file of "
            "records, or a .npy array."
        ),
    ] = None,
    question: Annotated[
        Path | None,
        typer.Option(
            help="For a laya checkpoint: a JSON file with the question that it is to answer."
        ),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(help="The bundle's name.  [default: that of --from, or else of --out]"),
    ] = None,
    version: Annotated[
        str | None,
        typer.Option(help="The bundle's version.  [default: v1, or the one after --from's]"),
    ] = None,
    from_bundle: Annotated[
        Path | None,
        typer.Option(
            "--from",
            help="An existing bundle whose manifest and rules to keep, with the new model.",
        ),
    ] = None,
    label: Annotated[
        str | None, typer.Option(help="The column of --data with the correct answers.")
    ] = None,
    classes: Annotated[
        str | None,
        typer.Option(help="Names for the model's outputs, in order, such as allow,block."),
    ] = None,
    kind: Annotated[
        Kind | None, typer.Option(help="What the model's outputs are, if that cannot be detected.")
    ] = None,
    encoder: Annotated[
        str | None,
        typer.Option(
            help="A sentence encoder that turns the data's text into the embedding that the model "
            "takes."
        ),
    ] = None,
    text: TextColumns = None,
    prefix: Prefix = None,
    files: Annotated[
        Path | None,
        typer.Option(help="For a Python model: a file or folder to copy into the bundle."),
    ] = None,
    windows: Windows = None,
    teach: Teach = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
) -> None:
    """Make a bundle from a trained model, and check that they agree."""
    from laya_plugins.build.pack.options import PackOptions
    from laya_plugins.build.pack.pack import write_bundle

    progress(f"Packing {model} ...")
    names = [part.strip() for part in classes.split(",")] if classes else None
    options = read_options(encoding, delimiter, decimal)
    request = PackOptions(
        model, data, out, label, names, kind, encoder, question, files, options, windows, teach
    )._replace(text=text, prefix=prefix)
    evidence = write_bundle(request, name, version, from_bundle, overwrite)
    figures = evidence._asdict() if evidence else {}
    print(json.dumps({"bundle": str(out), **figures}) if as_json else out)
    describe(out)
    if evidence:
        progress(
            f"It agrees with the original on {evidence.records:,} records of the sample, and on "
            f"{evidence.probes:,} variants of them, made to test edge cases."
        )
    if evidence and evidence.accuracy is not None:
        progress(f"Its accuracy on the sample is {evidence.accuracy:.1%}.")
    progress("You can now edit its manifest and rules.")
