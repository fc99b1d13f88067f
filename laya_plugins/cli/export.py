"""`laya-plugins export`."""

from pathlib import Path
from typing import Annotated

import typer

from laya_plugins.cli.options import Bundle

app = typer.Typer(
    help="Write deployment files for Ray Serve, BentoML or Triton.", no_args_is_help=True
)

Image = Annotated[str | None, typer.Option(help="The tag that you will give the Docker image.")]


@app.command()
def ray(
    bundle: Bundle,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The new folder to write.")],
    min_replicas: Annotated[int, typer.Option(min=1, help="The autoscaler's lower limit.")] = 2,
    max_replicas: Annotated[int, typer.Option(min=1, help="The autoscaler's upper limit.")] = 8,
    gpus: Annotated[
        float, typer.Option(min=0, max=1, help="The share of a GPU for each replica, such as 0.25.")
    ] = 0,
    image: Image = None,
    uri: Annotated[
        str | None,
        typer.Option(
            help="Where you will upload the zipped bundle, such as s3://models.  "
            "[default: it goes in the image]"
        ),
    ] = None,
) -> None:
    """Write a Serve config, a KubeRay RayService and a Dockerfile."""
    from laya_plugins.deploy.export.ray import Autoscaling, export

    if min_replicas > max_replicas:
        raise typer.BadParameter("--min-replicas is above --max-replicas")
    if uri and "://" not in uri:
        raise typer.BadParameter("it needs a scheme, as in s3:// or https://", param_hint="--uri")
    export(bundle, folder, Autoscaling(min_replicas, max_replicas, gpus), image, uri)
    print(folder)


@app.command()
def bento(
    bundle: Bundle,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The new folder to write.")],
    gpu: Annotated[
        bool, typer.Option("--gpu", help="Ask for a GPU, and install its libraries.")
    ] = False,
    image: Image = None,
) -> None:
    """Write a project for `bentoml build`, and Kubernetes manifests, in a new folder."""
    from laya_plugins.deploy.export.bento import export

    export(bundle, folder, gpu, image)
    print(folder)


@app.command()
def triton(
    bundle: Bundle,
    repository: Annotated[
        Path, typer.Argument(metavar="REPO", help="The Triton model repository's folder.")
    ],
    gpu: Annotated[
        bool,
        typer.Option(
            "--gpu",
            help="Install the GPU's libraries in the Dockerfile and, if the model is new to the "
            "repository, configure GPU instances.",
        ),
    ] = False,
    image: Image = None,
) -> None:
    """Add the bundle to a model repository as its next version, with Kubernetes manifests."""
    from laya_plugins.deploy.export.triton import export
    from shared_core.api.settings import Settings

    print(export(bundle, repository, Settings.resolve(), gpu, image))
