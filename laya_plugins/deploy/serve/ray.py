"""Builds the command that starts a tuned local Ray, which contacts no other machine."""

import os
import site
import sys
from pathlib import Path

from laya_plugins.deploy.export.ray import MESSAGE_LIMIT_VARIABLE, message_limit
from laya_plugins.deploy.serve.plan import Command, Plan, free_port
from laya_plugins.errors import LaunchError
from shared_core.api.extras import require
from shared_core.toolkit.bundles import Folder, read_manifest

WARNING = (
    "Ray's replicas, its metrics and HAProxy's statistics page listen on every interface, whatever "
    "the host. On a shared network, use a firewall and set LAYA_PLUGINS_API_KEY."
)


def command(plan: Plan, folder: Path) -> Command:
    """Return the command that serves this plan on Ray, keeping Ray's files in `folder`."""
    require("ray", "ray")
    if plan.settings.grpc_tls_cert:
        raise LaunchError("Ray Serve cannot terminate TLS for gRPC; unset it and use a proxy")
    options = (plan.host, plan.http_port, plan.metrics_port, folder, *plan.bundles)
    arguments = [sys.executable, "-m", "ray_deployment.local", *map(str, options)]
    environment = local_environment(folder) | tuned_environment(folder)
    manifests = [read_manifest(Folder(bundle)) for bundle in plan.bundles]
    environment[MESSAGE_LIMIT_VARIABLE] = str(message_limit(plan.settings, manifests))
    if plan.settings.log_json:
        environment["RAY_DISABLE_WORKER_LOG_PREFIX"] = "1"
    environment["RAY_DEDUP_LOGS"] = "0"  # it takes lines that differ in a number for repeats
    return Command(arguments, environment, (folder / "started").exists, WARNING)


def local_environment(folder: Path) -> dict[str, str]:
    """Return the environment variables that keep Ray from contacting other machines."""
    # Even with usage statistics off, Ray queries the cloud providers' metadata addresses unless it
    # finds this file in HOME. HOME therefore changes, but the cache and package folders do not.
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(folder),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # otherwise Ray uses a routable address
        "RAY_SERVE_LOG_TO_STDERR": "1",  # otherwise a tuned Ray logs rollbacks only to a file
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # otherwise Ray copies the project under `uv run`
    }


def tuned_environment(folder: Path) -> dict[str, str]:
    """Return the environment variables that turn on Ray Serve's throughput options."""
    if sys.platform != "linux":  # Ray ships HAProxy only on Linux
        return {"RAY_SERVE_THROUGHPUT_OPTIMIZED": "1", "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0"}
    # HAProxy's files and ports are fixed by default, so two servers would conflict.
    files = ["CONFIG_FILE_LOC", "SOCKET_PATH", "SERVER_STATE_FILE"]
    files += ["EXPORTER_SOCKET_PATH", "METRICS_SOCKET_PATH"]
    return {
        "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
        "RAY_SERVE_ENABLE_HA_PROXY": "1",
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0",  # no external load balancer
        "RAY_SERVE_HAPROXY_STARTUP_TIMEOUT_S": "120",  # for a busy machine
        "RAY_SERVE_HAPROXY_SERVER_STATE_BASE": str(folder),
        "RAY_SERVE_HAPROXY_STATS_PORT": str(free_port()),
        "RAY_SERVE_HAPROXY_METRICS_PORT": str(free_port()),
    } | {f"RAY_SERVE_HAPROXY_{name}": str(folder / name.lower()) for name in files}
