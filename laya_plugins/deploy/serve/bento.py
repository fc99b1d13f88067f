"""The command for BentoML."""

import sys
from functools import partial
from pathlib import Path

from laya_plugins.deploy.serve.plan import Command, Plan
from shared_core.api.extras import require
from shared_core.api.settings import ENV_PREFIX


def command(plan: Plan, folder: Path, service: str = "bento_service:LayaService") -> Command:
    require("bento", "bentoml", "grpc_health")
    # The variable has commas between its folders, so each goes by a name that has none.
    links = [folder / f"bundle{index}" for index in range(len(plan.bundles))]
    for link, bundle in zip(links, plan.bundles, strict=True):
        link.symlink_to(bundle)
    arguments = [sys.executable, "-m", "bentoml", "serve", service, "--working-dir", str(folder)]
    arguments += ["--host", plan.host, "--port", str(plan.http_port)]
    environment = {
        f"{ENV_PREFIX}BUNDLE": ",".join(map(str, links)),
        "BENTOML_DO_NOT_TRACK": "True",
        "BENTOML_HOME": str(folder / "bentoml"),
    }
    return Command(arguments, environment, partial(plan.answers, "/readyz"), has_metrics_port=False)
