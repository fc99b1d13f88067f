"""`laya-plugins export`."""

from pathlib import Path
from typing import Annotated

import typer

from laya_plugins.cli.options import Bundle

app = typer.Typer(help="Write a bundle as a platform deploys it.", no_args_is_help=True)


@app.command()
def bento(bundle: Bundle, folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write a project for `bentoml build`, in a new folder."""
    from laya_plugins.export.bento import export

    export(bundle, folder)
    print(folder)


@app.command()
def triton(
    bundle: Bundle,
    repository: Annotated[Path, typer.Argument(metavar="REPO")],
    gpu: Annotated[bool, typer.Option("--gpu", help="For a new model: a GPU instance.")] = False,
) -> None:
    """Add the bundle to a model repository, as its model's next version."""
    from laya_plugins.export.triton import export
    from shared_core.settings import Settings

    print(export(bundle, repository, Settings.resolve(), gpu))
