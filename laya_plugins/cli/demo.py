"""`laya-plugins demo`."""

import json
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from laya_plugins.cli.options import Json, PlatformName, PlatformOption, progress


def demo(
    on: PlatformOption = PlatformName.RAY,
    out: Annotated[
        Path | None, typer.Option(help="Keep the demo's bundle, in this new folder.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Train a model on real data, pack it, serve it, and call it over gRPC."""
    from laya_plugins.client.clients import Client
    from laya_plugins.demo.bundle import train_model, write_bundle
    from laya_plugins.demo.kernels import compiling
    from laya_plugins.deploy.serve.plan import Plan
    from laya_plugins.deploy.serve.server import launch

    if out and out.exists():
        raise typer.BadParameter(f"{out} exists already; name a new folder", param_hint="--out")
    with tempfile.TemporaryDirectory() as scratch:
        bundle = (out or Path(scratch)).resolve()
        with compiling():
            progress("Training a model on the Website Phishing table ...")
            trained = train_model()
            progress("Compiling native code for this processor, if that has not been done ...")
        from laya_plugins.demo import summary  # only now, or it would compile the kernels too

        progress("Packing it, and checking that the bundle answers as the model does ...")
        write_bundle(trained, bundle)
        progress(f"Starting {on} ...")
        records, labels = map(list, zip(*trained.held_out, strict=True))
        with (
            launch(on.platform(), Plan.on_loopback(bundle)) as server,
            Client(server.address, "phishing") as client,
        ):
            if server.warning:
                progress(f"WARNING: {server.warning}")
            decisions, seconds = summary.timed(client.decide, records)
        figures = summary.of_served(decisions, labels, seconds)
        figures |= summary.beside_the_model(bundle, trained.model, records, decisions)
    print(json.dumps(figures) if as_json else summary.as_text(decisions, figures, on))
