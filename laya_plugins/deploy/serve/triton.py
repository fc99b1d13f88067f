"""Builds the command that starts Triton: the `tritonserver` on PATH, or else NVIDIA's wheel."""

import shutil
from functools import partial
from pathlib import Path

from laya_plugins.deploy.export.triton import export
from laya_plugins.deploy.serve import triton_wheel
from laya_plugins.deploy.serve.plan import Command, Plan
from laya_plugins.errors import LaunchError
from shared_core.api.settings import Settings
from triton_backend.model import BUNDLE

_RESTRICTED_APIS = "inference,model-repository,shared-memory,trace,logging"


def command(plan: Plan, folder: Path) -> Command:
    """Export the plan's bundles to a repository in `folder`, and return the command to serve it."""
    settings = plan.settings
    if settings.route_by:
        raise LaunchError("route_by does not work on Triton; unset it, or serve on ray or bento")
    on_path = shutil.which("tritonserver")
    program, environment = ([on_path], {}) if on_path else triton_wheel.server_command()
    gpu = "cuda" in (settings.rungs or ())
    for bundle in plan.bundles:
        copy = export(bundle, folder / "models", settings, gpu) / BUNDLE
        if settings.watch:
            shutil.rmtree(copy)
            copy.symlink_to(bundle)
    options = {
        "model-repository": folder / "models",
        "http-address": plan.host,
        "http-port": plan.http_port,
        "grpc-address": plan.host,
        "grpc-port": settings.grpc_port,
        "metrics-address": plan.host,
        "metrics-port": plan.metrics_port,
        "log-info": "false",
        "exit-timeout-secs": 10,
        "backend-config": f"python,shm-region-prefix-name={folder.name}-",
    } | _security_options(settings)
    flags = [f"--{name}={value}" for name, value in options.items()]
    return Command(
        # Our configs are complete, and auto-completion would start each model's process twice.
        [*program, *flags, "--disable-auto-complete-config"],
        environment,
        partial(plan.responds_ok, "/v2/health/ready"),
        critical_process="triton_python_backend_stub",
        leftover_files=partial(Path("/dev/shm").glob, f"{folder.name}-*"),
    )


def _security_options(settings: Settings) -> dict[str, str]:
    options = {}
    if key := settings.api_key:
        options["grpc-restricted-protocol"] = f"{_RESTRICTED_APIS}:api-key={key}"
        options["http-restricted-api"] = f"{_RESTRICTED_APIS}:Authorization=Bearer {key}"
    if settings.grpc_tls_cert and settings.grpc_tls_key:
        options["grpc-use-ssl"] = "true"
        options["grpc-server-cert"] = settings.grpc_tls_cert
        options["grpc-server-key"] = settings.grpc_tls_key
    return options
