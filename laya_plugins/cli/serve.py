"""`laya-plugins serve`."""

import contextlib
import time
from pathlib import Path
from typing import Annotated

import typer

from laya_plugins.cli.options import PlatformName, PlatformOption, progress

_ANNOUNCED_SETTINGS = ("api_key", "api_key_file", "trace_dir", "watch")


def serve(
    bundles: Annotated[
        list[Path], typer.Argument(metavar="BUNDLE...", help="The folder of each bundle to serve.")
    ],
    on: PlatformOption = PlatformName.RAY,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    http_port: Annotated[int, typer.Option(min=1, max=65535, help="The HTTP port.")] = 8000,
    grpc_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="The gRPC port.  [default: 8001]")
    ] = None,
    metrics_port: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=65535,
            help="The Prometheus metrics port, on Ray and Triton.  [default: any free port]",
        ),
    ] = None,
    replicas: Annotated[
        int | None, typer.Option(min=1, help="The number of serving processes.  [default: 1]")
    ] = None,
) -> None:
    """Serve bundles on Ray Serve, BentoML or Triton.

    The server runs until it gets SIGINT or SIGTERM. Other settings come from environment variables,
    such as LAYA_PLUGINS_WATCH=1, LAYA_PLUGINS_TRACE_DIR and LAYA_PLUGINS_API_KEY. docs/settings.md
    lists them all.
    """
    import msgspec

    from laya_plugins.deploy.serve.plan import Plan, free_port
    from laya_plugins.deploy.serve.server import launch
    from shared_core.api.settings import Settings
    from shared_core.toolkit.models import gpus
    from shared_core.toolkit.pipelines import Service

    with contextlib.suppress(KeyboardInterrupt):
        settings = Settings.resolve(grpc_host=host, grpc_port=grpc_port, replicas=replicas)
        # Load the bundles here first, because an error would be buried in the platform's log.
        local_settings = msgspec.structs.replace(settings.offline(), redis_url=settings.redis_url)
        with contextlib.closing(Service.load(bundles, gpus.without_gpu(local_settings))) as service:
            names = ", ".join(service.names)
        folders = [bundle.expanduser().absolute() for bundle in bundles]
        plan = Plan(folders, settings, http_port, metrics_port or free_port())
        progress(f"Starting {on} ...")
        with launch(on.platform(), plan, quiet=False) as server:
            if server.warning:
                progress(f"WARNING: {server.warning}")
            states = {
                name: "on" if getattr(settings, name) else "off" for name in _ANNOUNCED_SETTINGS
            }
            progress(f"Settings: {', '.join(f'{name} {state}' for name, state in states.items())}")
            progress(f"Metrics are at {server.metrics_url}")
            progress(f"Serving {names}: gRPC at {server.address}, HTTP at {server.url}")
            with contextlib.suppress(KeyboardInterrupt):
                while True:
                    server.check()
                    time.sleep(0.5)
            progress("Finishing the calls in flight, and then stopping ...")
