"""The program behind `laya-plugins serve --on ray`: runs a one-node Ray until it is stopped.

Usage: python -m ray_deployment.local HOST HTTP_PORT METRICS_PORT FOLDER BUNDLE...
`laya_plugins.deploy.serve.ray` sets the environment variables that keep Ray local and tune it.
"""

import logging
import math
import signal
import sys
import threading
from pathlib import Path

import ray
from ray import serve

from ray_deployment.app import drain
from ray_deployment.deployment import MAX_ONGOING_REQUESTS, LayaDeployment
from ray_deployment.ingress import grpc_options
from shared_core.api.settings import Settings

QUIET_LOGGING = {"log_level": "WARNING", "enable_access_log": False}


def start_ray(folder: str, metrics_port: int | None = None) -> None:
    ray.init(
        address="local",
        _node_ip_address="127.0.0.1",
        _temp_dir=folder,
        _metrics_export_port=metrics_port,
        include_dashboard=False,
        object_store_memory=256 * 1024 * 1024,
        logging_level=logging.WARNING,
    )


def start_serve(host: str, http_port: int, grpc_port: int) -> None:
    serve.start(
        http_options={"host": host, "port": http_port},
        grpc_options=grpc_options(grpc_port),
        logging_config=QUIET_LOGGING,
    )


def run_until_stopped(apps: dict[str, serve.Application], folder: str) -> None:
    """Deploy the applications, create the file `started` in `folder`, and wait for a signal."""
    stop = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop.set())
    try:
        for index, (name, app) in enumerate(apps.items()):
            serve.run(app, name=name, route_prefix=f"/{name}" if index else "/")
        Path(folder, "started").touch()
        stop.wait()
        drain()
    finally:
        serve.shutdown()  # type: ignore[no-untyped-call]
        ray.shutdown()


def tuned(deployment: serve.Deployment, replicas: int = 1, gpus: float = 0) -> serve.Deployment:
    """Return the deployment with options for a local Ray. `gpus` is for each replica."""
    return deployment.options(
        num_replicas=replicas,
        max_ongoing_requests=MAX_ONGOING_REQUESTS,
        # This Ray runs nothing else, so no CPU is reserved.
        ray_actor_options={"num_cpus": 0, "num_gpus": gpus},
        graceful_shutdown_wait_loop_s=0.1,
        logging_config=QUIET_LOGGING,
    )


def main(host: str, http_port: str, metrics_port: str, folder: str, *bundles: str) -> None:
    settings = Settings.resolve()
    start_ray(folder, int(metrics_port))
    start_serve(host, int(http_port), settings.grpc_port)
    gpu_count = int(ray.cluster_resources().get("GPU", 0))
    gpus_per_replica = (
        gpu_count and math.floor(1e4 / math.ceil(settings.replicas / gpu_count)) / 1e4
    )
    deployment = tuned(LayaDeployment, settings.replicas, gpus_per_replica)
    run_until_stopped({"laya": deployment.bind(*bundles)}, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
