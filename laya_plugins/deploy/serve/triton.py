"""Builds the command that starts Triton: the `tritonserver` on PATH, or else NVIDIA's wheel."""

import secrets
import shutil
from functools import partial
from pathlib import Path

from laya_plugins.deploy.export.triton import add_version, load
from laya_plugins.deploy.serve import triton_wheel
from laya_plugins.deploy.serve.plan import Command, Plan, free_port
from laya_plugins.deploy.serve.triton_proxy import PASS_HEADER, TritonProxy
from laya_plugins.errors import LaunchError
from shared_core.api.options import TRACE_HEADERS
from shared_core.api.settings import Settings
from shared_core.toolkit.routes import spans
from triton_backend.model import BUNDLE, KEY_HEADERS, RESTART_FILE, checks_api_keys

WARNING = (
    "Triton has no size limit on gRPC, and reads a whole request before it checks the API key. "
    "If you do not trust every caller, put a proxy with a limit in front of it."
)

_ADMIN_APIS = "model-repository,shared-memory,trace,logging"


def command(plan: Plan, folder: Path) -> Command:
    """Export the plan's bundles to a repository in `folder`, and return the command to serve it."""
    settings = plan.settings
    if settings.route_by:
        raise LaunchError("route_by does not work on Triton; unset it, or serve on ray or bento")
    on_path = shutil.which("tritonserver")
    program, environment = ([on_path], {}) if on_path else triton_wheel.server_command()
    names = []
    for bundle in plan.bundles:
        copy = (
            add_version(load(bundle, settings), folder / "models", settings, "KIND_MODEL") / BUNDLE
        )
        names.append(copy.parents[1].name)
        if settings.watch:
            shutil.rmtree(copy)
            copy.symlink_to(bundle)
    triton_ports = {plan.http_port: free_port(), plan.metrics_port: free_port()}
    secret = secrets.token_hex(16)
    options = {
        "model-repository": folder / "models",
        "http-address": "127.0.0.1",
        "http-port": triton_ports[plan.http_port],
        "grpc-address": plan.host,
        "grpc-port": settings.grpc_port,
        "metrics-address": "127.0.0.1",
        "metrics-port": triton_ports[plan.metrics_port],
        "log-info": "false",
        "exit-timeout-secs": 10,
        "backend-config": f"python,shm-region-prefix-name={folder.name}-",
    } | _security_options(settings, secret)
    flags = [f"--{name}={value}" for name, value in options.items()]
    return Command(
        # Our configs are complete, and auto-completion would start each model's process twice.
        [*program, *flags, "--disable-auto-complete-config"],
        environment | {RESTART_FILE: str(folder / "restart")},
        partial(plan.responds_ok, "/v2/health/ready"),
        warning=None if plan.is_on_loopback else WARNING,
        proxy=TritonProxy(settings, triton_ports, secret, names),
        critical_process="triton_python_backend_stub",
        leftover_files=partial(Path("/dev/shm").glob, f"{folder.name}-*"),
        restart_file=folder / "restart",
    )


def _security_options(settings: Settings, secret: str) -> dict[str, str]:
    options = {}
    if settings.api_key or settings.api_key_file:
        options["http-restricted-api"] = f"inference,{_ADMIN_APIS}:{PASS_HEADER}={secret}"
        # Triton knows one key. If there are more, it passes each caller's key on to the backend.
        apis = _ADMIN_APIS if checks_api_keys(settings) else f"inference,{_ADMIN_APIS}"
        first_key = (settings.api_key or secret).split()[0]
        options["grpc-restricted-protocol"] = f"{apis}:api-key={first_key}"
    for protocol, key_header in zip(("grpc", "http"), KEY_HEADERS, strict=True):
        headers = [*[key_header] * checks_api_keys(settings), *TRACE_HEADERS * spans.has_endpoint()]
        if headers:
            options[f"{protocol}-header-forward-pattern"] = f"^({'|'.join(headers)})$"
    if settings.grpc_tls_cert and settings.grpc_tls_key:
        options["grpc-use-ssl"] = "true"
        options["grpc-server-cert"] = settings.grpc_tls_cert
        options["grpc-server-key"] = settings.grpc_tls_key
    return options
