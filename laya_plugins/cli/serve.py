"""`laya-plugins serve`."""

import contextlib
import time
from pathlib import Path
from typing import Annotated

import typer

from laya_plugins.cli.options import On, OnOption, progress

_TOLD = ("api_key", "trace_dir", "watch")


def serve(
    bundles: Annotated[list[Path], typer.Argument(metavar="BUNDLE...", help="Bundles' folders.")],
    on: OnOption = On.RAY,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    http_port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    grpc_port: Annotated[int | None, typer.Option(min=1, max=65535, help="[default: 8001]")] = None,
    metrics_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="On Ray and Triton.  [default: any]")
    ] = None,
    replicas: Annotated[
        int | None, typer.Option(min=1, help="Processes that decide.  [default: 1]")
    ] = None,
) -> None:
    """Serve bundles on a real platform, until SIGINT or SIGTERM.

    Settings come from the environment, as LAYA_PLUGINS_WATCH=1, LAYA_PLUGINS_TRACE_DIR and
    LAYA_PLUGINS_API_KEY do. docs/settings.md has the rest.
    """
    import msgspec

    from laya_plugins.deploy.serve.plan import Plan, free_port
    from laya_plugins.deploy.serve.server import launch
    from shared_core.api.settings import Settings
    from shared_core.toolkit.pipelines import Service

    with contextlib.suppress(KeyboardInterrupt):
        settings = Settings.resolve(grpc_host=host, grpc_port=grpc_port, replicas=replicas)
        # A bundle's mistakes are plain here, and buried in a platform's log.
        here = msgspec.structs.replace(settings.offline(), redis_url=settings.redis_url)
        with contextlib.closing(Service.load(bundles, here)) as service:
            names = ", ".join(service.names)
        folders = [bundle.expanduser().absolute() for bundle in bundles]
        plan = Plan(folders, settings, http_port, metrics_port or free_port())
        progress(f"Starting {on} ...")
        with launch(on.platform(), plan, quiet=False) as server:
            if server.warning:
                progress(f"WARNING: {server.warning}")
            is_on = {name: "on" if getattr(settings, name) else "off" for name in _TOLD}
            progress(f"Settings: {', '.join(f'{name} {own}' for name, own in is_on.items())}")
            progress(f"Metrics are at {server.metrics_url}")
            progress(f"Serving {names}: gRPC at {server.address}, HTTP at {server.url}")
            while True:
                server.check()
                time.sleep(0.5)
