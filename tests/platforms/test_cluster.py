"""Runs the output of `export ray` on a real cluster of two nodes."""

import http.server
import io
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from laya_plugins import BundleError, Client, Runtime
from laya_plugins.deploy.serve import ray
from laya_plugins.deploy.serve.plan import Command, Plan
from laya_plugins.deploy.serve.server import launch
from ray_deployment import bundle_transfer
from tests.commands import run
from tests.waiting import until


@pytest.fixture
def store(tmp_path):
    """Serve `tmp_path` over HTTP, and yield its URL."""
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_rolling_update_and_a_dead_node_fail_no_caller(bundle, tmp_path, store):
    plan, projects = Plan.on_loopback(), [tmp_path / "v1", tmp_path / "v2"]
    for project, flags in zip(projects, ([], ["--uri", f"{store}/v2"]), strict=True):
        result = run("export", "ray", bundle(version=project.name), project, "--gpus", 0.25, *flags)
        assert result.exit_code == 0
        config = yaml.safe_load((project / "serve.yaml").read_text())
        config["proxy_location"] = "HeadOnly"  # these two nodes share their ports
        config["http_options"]["port"] = plan.http_port
        config["grpc_options"]["port"] = plan.settings.grpc_port
        (project / "serve.yaml").write_text(yaml.safe_dump(config))

    def platform(plan, folder):
        script = Path(__file__).with_name("ray_cluster.py")
        arguments = list(map(str, [sys.executable, script, folder, *projects]))
        route_to_both_nodes = {"RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING": "0"}
        return Command(
            arguments,
            ray.local_environment(folder) | route_to_both_nodes,
            (folder / "started").exists,
        )

    answers, stop, full_speed = [], threading.Event(), threading.Event()

    def call():
        with Client(server.address, "payments", timeout=600) as client:
            while not stop.wait(0 if full_speed.is_set() else 0.15):  # replicas need cores to start
                answers.append(client.decide({"amount": 1}))

    def wait_for(condition):
        until(lambda: server.check() or condition() or any(c.done() for c in callers), 600)
        assert [caller.exception() for caller in callers if caller.done()] == []

    def processes_serving(version):
        """Return the processes behind the last 60 answers, if all have this version."""
        recent = answers[-60:]
        return (
            {d.id.split("-")[0] for d in recent} if {d.version for d in recent} == {version} else ()
        )

    with launch(platform, plan) as server, ThreadPoolExecutor(4) as pool:
        folder, callers = server.log.path.parent, [pool.submit(call) for _ in range(4)]
        try:
            wait_for(lambda: len(processes_serving("v1")) == 2)
            (folder / "update").touch()
            wait_for(lambda: (folder / "updated").exists() and len(processes_serving("v2")) == 2)
            full_speed.set()
            (folder / "kill").touch()
            wait_for((folder / "killed").exists)
            before = len(answers)
            wait_for(lambda: len(answers) > before + 300 and len(processes_serving("v2")) == 1)
        finally:
            stop.set()
    assert [caller.exception() for caller in callers] == [None] * 4
    assert {decision.action for decision in answers} == {"allow"}


def test_the_exported_rayservice_follows_the_flags(bundle, tmp_path):
    flags = ["--min-replicas", 3, "--max-replicas", 9, "--gpus", 0.5, "--image", "ours:1"]
    assert run("export", "ray", bundle(name="支付: v"), tmp_path / "out", *flags).exit_code == 0
    service, budget = yaml.safe_load_all((tmp_path / "out/rayservice.yaml").read_text())
    config = ServeDeploySchema(**yaml.safe_load(service["spec"]["serveConfigV2"]))
    [application], [group] = (
        config.applications,
        service["spec"]["rayClusterConfig"]["workerGroupSpecs"],
    )
    assert application.deployments[0].autoscaling_config["max_replicas"] == 9
    assert (config.http_options.host, group["minReplicas"], group["maxReplicas"]) == (
        "0.0.0.0",
        2,
        5,
    )
    [container] = group["template"]["spec"]["containers"]
    assert (container["image"], container["resources"]["limits"]["nvidia.com/gpu"]) == ("ours:1", 1)
    assert budget["spec"]["selector"]["matchLabels"] == group["template"]["metadata"]["labels"]
    cluster = service["spec"]["rayClusterConfig"]
    [head] = cluster["headGroupSpec"]["template"]["spec"]["containers"]
    assert {"name": "serve-grpc", "containerPort": config.grpc_options.port} in head["ports"]
    assert (cluster["authOptions"], budget["spec"]["minAvailable"]) == ({"mode": "token"}, 1)
    [copy] = application.args["bundle"]
    assert Runtime.load(tmp_path / "out" / copy).name == "支付: v"
    assert f"COPY {copy}/" in (tmp_path / "out/Dockerfile").read_text()


def test_bad_archives_are_rejected_or_kept_inside_the_temporary_folder(store, tmp_path):
    unpacked = bundle_transfer.UnpackedBundles()
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("../../laya.toml/x/y", "")
    (tmp_path / "odd.zip").write_bytes(file.getvalue())
    (tmp_path / "text.zip").write_text("no")
    for name in ("absent.zip?signature=secret", "text.zip"):
        with pytest.raises(BundleError, match="cannot be fetched as a zipped bundle") as caught:
            unpacked.folder(f"{store}/{name}")
        assert "secret" not in str(caught.value)
    assert unpacked.folder(f"{store}/odd.zip").is_relative_to(unpacked._temp_dir.name)
    unpacked.close()
