"""The program behind `laya-plugins serve --on ray`: a Ray of one node, until it is told to stop.

Usage: python -m ray_deployment.local HOST HTTP_PORT GRPC_PORT REPLICAS FOLDER BUNDLE...
Its launcher sets the environment that keeps Ray local and tunes it.
"""

import logging
import signal
import sys
import threading
from pathlib import Path

import ray
from ray import serve

from ray_deployment.deployment import LayaDeployment


def start_ray(host: str, http_port: int, grpc_port: int, folder: str) -> None:
    ray.init(
        address="local",
        _node_ip_address="127.0.0.1",
        _temp_dir=folder,
        include_dashboard=False,
        object_store_memory=256 * 1024 * 1024,
        logging_level=logging.WARNING,
    )
    serve.start(
        http_options={"host": host, "port": http_port},
        grpc_options={
            "port": grpc_port,
            "grpc_servicer_functions": ["ray_deployment.add_grpc_service"],
        },
        logging_config={"log_level": "WARNING", "enable_access_log": False},
    )


def run_until_stopped(apps: dict[str, serve.Application], folder: str) -> None:
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    try:
        for index, (name, app) in enumerate(apps.items()):
            serve.run(app, name=name, route_prefix=f"/{name}" if index else "/")
        Path(folder, "started").touch()
        stop.wait()
    finally:
        serve.shutdown()  # type: ignore[no-untyped-call]
        ray.shutdown()


def main(
    host: str, http_port: str, grpc_port: str, replicas: str, folder: str, *bundles: str
) -> None:
    start_ray(host, int(http_port), int(grpc_port), folder)
    deployment = LayaDeployment.options(
        num_replicas=int(replicas),
        ray_actor_options={"num_cpus": 0},  # this Ray runs nothing else, so nothing is reserved
        graceful_shutdown_wait_loop_s=0.1,
        logging_config={"log_level": "WARNING", "enable_access_log": False},
    )
    run_until_stopped({"laya": deployment.bind(*bundles)}, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
