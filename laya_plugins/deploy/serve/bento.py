"""Builds the command that starts BentoML."""

import sys
from functools import partial
from pathlib import Path

from laya_plugins.deploy.serve.plan import Command, Plan
from shared_core.api.extras import require
from shared_core.api.settings import ENV_PREFIX


def command(plan: Plan, folder: Path, service: str = "bento_service:LayaService") -> Command:
    """Return the command that runs `service` for this plan, with `folder` as its working folder."""
    require("bento", "bentoml", "grpc_health")
    # LAYA_PLUGINS_BUNDLE is comma-separated and a path may contain a comma, so pass symlinks.
    links = [folder / f"bundle{index}" for index in range(len(plan.bundles))]
    for link, bundle in zip(links, plan.bundles, strict=True):
        link.symlink_to(bundle)
    arguments = [sys.executable, "-m", "bentoml", "serve", service, "--working-dir", str(folder)]
    arguments += ["--host", plan.host, "--port", str(plan.http_port)]
    if (certificate := plan.settings.grpc_tls_cert) and (key := plan.settings.grpc_tls_key):
        arguments += ["--ssl-certfile", certificate, "--ssl-keyfile", key]
    environment = {
        f"{ENV_PREFIX}BUNDLE": ",".join(map(str, links)),
        "BENTOML_DO_NOT_TRACK": "True",
        "BENTOML_HOME": str(folder / "bentoml"),
    }
    return Command(
        arguments,
        environment,
        partial(plan.responds_ok, "/readyz"),
        has_metrics_port=False,
        failure_text=b"Application startup failed",
    )
