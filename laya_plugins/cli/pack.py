"""`laya-plugins pack`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from laya_plugins.cli.options import Decimal, Delimiter, Encoding, Force, Json, progress, reading
from shared_core.toolkit.bundles import Kind

NAMES_SHOWN = 20


def pack(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A file, an MLflow folder, a hub name, or module:factory."
        ),
    ],
    out: Annotated[Path, typer.Option(help="The bundle's new folder.")],
    data: Annotated[Path | None, typer.Option(help="A sample of records, or a .npy file.")] = None,
    question: Annotated[
        Path | None, typer.Option(help="For a checkpoint of laya: a JSON file.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="[default: the folder's]")] = None,
    version: Annotated[str | None, typer.Option(help="[default: v1, or the next]")] = None,
    from_bundle: Annotated[
        Path | None, typer.Option("--from", help="A bundle whose rules and the rest to keep.")
    ] = None,
    label: Annotated[str | None, typer.Option(help="The column with the right answers.")] = None,
    classes: Annotated[str | None, typer.Option(help="The outputs' names: a,b,c")] = None,
    kind: Annotated[Kind | None, typer.Option(help="If the model does not tell.")] = None,
    encoder: Annotated[str | None, typer.Option(help="A sentence encoder, for the text.")] = None,
    files: Annotated[
        Path | None, typer.Option(help="For a factory: a file or folder to copy in.")
    ] = None,
    overwrite: Force = False,
    as_json: Json = False,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
) -> None:
    """Make a bundle of a trained model, and prove that the two agree."""
    from laya_plugins.build.pack.options import PackOptions
    from laya_plugins.build.pack.pack import write_bundle

    progress(f"Packing {model} ...")
    names = [part.strip() for part in classes.split(",")] if classes else None
    options = reading(encoding, delimiter, decimal)
    request = PackOptions(model, data, out, label, names, kind, encoder, question, files, options)
    evidence = write_bundle(request, name, version, from_bundle, overwrite)
    figures = evidence._asdict() if evidence else {}
    print(json.dumps({"bundle": str(out), **figures}) if as_json else out)
    _describe(out)
    if evidence:
        progress(
            f"It agrees with the original on {evidence.records:,} records of the sample, and on "
            f"{evidence.probes:,} that were varied to test it."
        )
    if evidence and evidence.accuracy is not None:
        progress(f"Its accuracy on the sample is {evidence.accuracy:.1%}.")
    progress("Its manifest and rules are yours to edit.")


def _describe(bundle: Path) -> None:
    """What was worked out, which only the user can tell is right."""
    from shared_core.toolkit.bundles import Folder, read_manifest

    manifest = read_manifest(Folder(bundle))
    model, features = manifest.model, manifest.record_features
    renamed = [f"{was} -> {now}" for was, now in zip(model.trained_as, model.classes, strict=False)]
    lines = {
        f"{manifest.name} {manifest.version} gives": renamed or list(model.classes),
        "The model reads": [own.name for own in features if own.in_model],
        "Only rules read": [own.name for own in features if not own.in_model],
    }
    for title, names in lines.items():
        more = f" and {len(names) - NAMES_SHOWN} more" * (len(names) > NAMES_SHOWN)
        shown = ", ".join(own if own.isprintable() else repr(own) for own in names[:NAMES_SHOWN])
        progress(f"{title}: {shown or 'nothing'}{more}")
