"""The application builder, for `serve run` and Serve's config files."""

import logging
import signal
from collections.abc import Mapping
from typing import Any

import click
import psutil
import ray
from ray import serve

from ray_deployment.bundle_transfer import for_transfer
from ray_deployment.deployment import LayaDeployment, split_bundles
from ray_deployment.ingress import grpc_options
from shared_core.api.errors import BundleError
from shared_core.api.settings import Settings

log = logging.getLogger("laya_plugins")


def build_app(args: Mapping[str, Any]) -> serve.Application:
    """Build a Serve application with one `LayaDeployment`.

    Args:
        args: The key `bundle` has the bundles' folders or URIs, as a list or a comma-separated
            string. Every other key is a setting.

    Returns:
        The application, for `serve run` or a config file's `import_path`.

    Raises:
        BundleError: No bundle is named, or a setting is invalid.
    """
    settings = dict(args)
    bundles = settings.pop("bundle", None)
    if not bundles:
        raise BundleError("name the bundle, as in: serve run ray_deployment:build_app bundle=DIR")
    resolved = Settings.resolve(**settings)
    _start_grpc_for_serve_run(resolved.grpc_port)
    return LayaDeployment.bind(
        *(for_transfer(bundle, resolved.watch) for bundle in split_bundles(bundles)), **settings
    )


def _start_grpc_for_serve_run(port: int) -> None:
    """Start Serve with gRPC enabled, if this process is `serve run IMPORT_PATH`.

    That command has no flag for gRPC, but it reuses a Serve instance that is already running.
    """
    command = click.get_current_context(silent=True)
    if command is None or "config_or_import_path" not in command.params or ray.is_initialized():
        return
    flags = command.params
    if any(flags.get(name) for name in ("runtime_env", "runtime_env_json", "working_dir")):
        log.warning("gRPC is off: with a runtime environment, turn it on in a Serve config file")
        return
    ray.init(
        address=flags.get("address"),
        namespace="serve",
        _metrics_export_port=flags.get("metrics_export_port"),
    )
    serve.start(proxy_location="EveryNode", grpc_options=grpc_options(port))
    log.warning("Ray Serve's gRPC port, %d, listens on every interface", port)
    signal.signal(signal.SIGINT, _drain_and_interrupt)
    if psutil.Process().children():  # this Ray ends with us; on another, SIGTERM leaves Serve alone
        signal.signal(signal.SIGTERM, _drain_and_interrupt)


def _drain_and_interrupt(*_: object) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    drain()
    raise KeyboardInterrupt  # `serve run` then shuts Serve down


def drain() -> None:
    """Delete Serve's applications, and wait while their replicas finish the calls in flight.

    `serve.shutdown` alone stops the proxies at once, which drops those calls.
    """
    for name in serve.status().applications:
        serve.delete(name)
