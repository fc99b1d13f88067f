"""`laya-plugins export`."""

from pathlib import Path
from typing import Annotated

import typer

from laya_plugins.cli.options import Bundle

app = typer.Typer(help="Write a bundle as a platform deploys it.", no_args_is_help=True)


@app.command()
def ray(
    bundle: Bundle,
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    min_replicas: Annotated[int, typer.Option(min=1)] = 2,
    max_replicas: Annotated[int, typer.Option(min=1)] = 8,
    gpus: Annotated[float, typer.Option(min=0, max=1, help="For each replica, as in 0.25.")] = 0,
    image: Annotated[str | None, typer.Option(help="What you will tag the image.")] = None,
    uri: Annotated[
        str | None, typer.Option(help="Where you will put the zipped bundle, as in s3://models.")
    ] = None,
) -> None:
    """Write a Serve config, a KubeRay RayService and a Dockerfile, in a new folder."""
    from laya_plugins.deploy.export.ray import Autoscaling, export

    if min_replicas > max_replicas:
        raise typer.BadParameter("--min-replicas is above --max-replicas")
    if uri and "://" not in uri:
        raise typer.BadParameter("it needs a scheme, as in s3:// or https://", param_hint="--uri")
    export(bundle, folder, Autoscaling(min_replicas, max_replicas, gpus), image, uri)
    print(folder)


@app.command()
def bento(bundle: Bundle, folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write a project for `bentoml build`, in a new folder."""
    from laya_plugins.deploy.export.bento import export

    export(bundle, folder)
    print(folder)


@app.command()
def triton(
    bundle: Bundle,
    repository: Annotated[Path, typer.Argument(metavar="REPO")],
    gpu: Annotated[bool, typer.Option("--gpu", help="For a new model: a GPU instance.")] = False,
) -> None:
    """Add the bundle to a model repository, as its model's next version."""
    from laya_plugins.deploy.export.triton import export
    from shared_core.api.settings import Settings

    print(export(bundle, repository, Settings.resolve(), gpu))
