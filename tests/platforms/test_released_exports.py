"""Projects exported by release 5216ed1 still serve with this code. The samples omit the wheels."""

import shutil

import httpx
import pytest
import yaml

from laya_plugins import Client
from laya_plugins.deploy.serve import bento, triton
from laya_plugins.deploy.serve.plan import Plan
from laya_plugins.deploy.serve.server import launch
from tests.bundles import SAMPLES
from tests.platforms.servers import need
from tests.platforms.test_ray import with_serve_run

EXPORTS = SAMPLES / "exports-5216ed1"


def on_triton(plan, folder):
    shutil.copytree(EXPORTS / "triton", folder / "models")
    return triton.command(plan, folder)


def on_bento(plan, folder):
    shutil.copytree(EXPORTS / "bento", folder, dirs_exist_ok=True)
    return bento.command(plan, folder, "service:Service")


def on_ray(plan, folder):
    """Only the ports, the bundle's path and the number of replicas are changed."""
    config = yaml.safe_load((EXPORTS / "ray/serve.yaml").read_text())
    config["http_options"]["port"] = plan.http_port
    config["grpc_options"]["port"] = plan.settings.grpc_port
    [application] = config["applications"]
    application["args"]["bundle"] = [str(EXPORTS / "ray" / application["args"]["bundle"][0])]
    application["deployments"][0]["autoscaling_config"]["min_replicas"] = 1
    (folder / "serve.yaml").write_text(yaml.safe_dump(config))
    return with_serve_run(str(folder / "serve.yaml"))(plan, folder)


@pytest.mark.parametrize("platform", [on_triton, on_bento, on_ray])
def test_an_export_of_the_release_serves(platform):
    need(platform.__name__.removeprefix("on_"))
    with (
        launch(platform, Plan.on_loopback()) as server,
        Client(server.address, "payments", timeout=60) as client,
    ):
        decision = client.decide({"amount": 150, "country": "US"})
        assert httpx.get(f"{server.url}/v2/health/ready", trust_env=False, timeout=60).is_success
    assert (decision.action, decision.digest[:12]) == ("block", "f9f1387125bd")
