"""The command for a local Ray that is tuned, and speaks to nothing but this machine."""

import os
import site
import sys
from pathlib import Path

from laya_plugins.deploy.serve.plan import Command, Plan, free_port
from laya_plugins.errors import LaunchError
from shared_core.api.extras import require

WARNING = (
    "Ray's replicas, its metrics and HAProxy's statistics page listen on every interface, whatever "
    "the host. On a shared network, use a firewall and set LAYA_PLUGINS_API_KEY."
)


def command(plan: Plan, folder: Path) -> Command:
    require("ray", "ray")
    if plan.settings.grpc_tls_cert:
        raise LaunchError("Ray Serve cannot terminate TLS for gRPC; unset it and use a proxy")
    options = (plan.host, plan.http_port, plan.metrics_port, folder, *plan.bundles)
    arguments = [sys.executable, "-m", "ray_deployment.local", *map(str, options)]
    environment = local_environment(folder) | tuned_environment(folder)
    return Command(arguments, environment, (folder / "started").exists, WARNING)


def local_environment(folder: Path) -> dict[str, str]:
    # Even with usage statistics off, Ray asks the clouds' metadata addresses where it is running,
    # unless it finds this file in HOME. Caches and packages stay where they were.
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(folder),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it swaps 127.0.0.1 for a routable address
        "RAY_SERVE_LOG_TO_STDERR": "1",  # or, when tuned, it hides each rollback in a file
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or, under `uv run`, it copies the project
    }


def tuned_environment(folder: Path) -> dict[str, str]:
    if sys.platform != "linux":  # where Ray ships HAProxy
        return {"RAY_SERVE_THROUGHPUT_OPTIMIZED": "1", "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0"}
    # HAProxy's files and ports are fixed by default, so a second server would take the first's.
    files = ["CONFIG_FILE_LOC", "SOCKET_PATH", "SERVER_STATE_FILE"]
    files += ["EXPORTER_SOCKET_PATH", "METRICS_SOCKET_PATH"]
    return {
        "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
        "RAY_SERVE_ENABLE_HA_PROXY": "1",
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0",  # no outside balancer to wait for
        "RAY_SERVE_HAPROXY_SERVER_STATE_BASE": str(folder),
        "RAY_SERVE_HAPROXY_STATS_PORT": str(free_port()),
        "RAY_SERVE_HAPROXY_METRICS_PORT": str(free_port()),
    } | {f"RAY_SERVE_HAPROXY_{name}": str(folder / name.lower()) for name in files}
