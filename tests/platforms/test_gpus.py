"""How each real platform gives out GPUs and restarts a replica, and what the exports install.

`CUDA_VISIBLE_DEVICES` lists two GPUs that do not exist, so each replica warns about its own.
"""

import dataclasses
import os
import re
import subprocess
import sys
import zipfile

import pytest
import yaml
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInstanceGroup

from laya_plugins import Client, Unavailable
from laya_plugins.deploy.serve import ray
from laya_plugins.deploy.serve.plan import Plan
from laya_plugins.deploy.serve.server import launch
from shared_core.models import onnx_session
from shared_core.models.gpu_libraries import REINSTALL
from tests.commands import run
from tests.platforms import faulty
from tests.platforms.servers import serve
from tests.waiting import until
from triton_backend import model as triton_model

without_cuda = pytest.mark.skipif(
    onnx_session.CUDA in onnx_session.providers(), reason="the rung would not be down"
)


def unused_gpus(server):
    return set(re.findall(r"GPU (\d) is unused", server.log.path.read_text(errors="replace")))


@without_cuda
@pytest.mark.parametrize("platform", ["bento", "triton"])
def test_replicas_take_the_gpus_in_turn(platform, bundle, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    with serve(platform, Plan.on_loopback(bundle(), replicas=2)) as server:
        until(lambda: unused_gpus(server) == {"0", "1"})


class SeesGpus:
    """A model that blocks if its process is allowed to see a GPU."""

    def __init__(self, bundle):
        self.is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""

    def predict_proba(self, rows):
        return [[1, 0] if self.is_hidden else [0, 1]] * len(rows)


def test_a_ray_replica_that_was_given_no_gpu_sees_none(bundle):
    def on_a_node_with_gpus(plan, folder):  # which Ray does not detect, and so does not give out
        command = ray.command(plan, folder)
        environment = {**command.environment, "CUDA_VISIBLE_DEVICES": "0,1"}
        return dataclasses.replace(command, environment=environment)

    factory = f"{__name__}:SeesGpus"
    plan = Plan.on_loopback(bundle(model={"path": None, "factory": factory}), model=factory)
    with launch(on_a_node_with_gpus, plan) as server, Client(server.address, "payments") as client:
        assert client.decide({"amount": 1}).action == "allow"


@pytest.mark.parametrize("platform", ["ray", "bento", "triton"])
def test_after_a_fatal_error_a_replica_serves_on_the_cpu_and_is_restarted(
    platform, bundle, tmp_path
):
    folder = bundle(**faulty.parts(control := tmp_path / "fault"))
    plan = Plan.on_loopback(folder, model=f"{faulty.__name__}:load", restart_on_gpu_error=True)
    with serve(platform, plan) as server, Client(server.address, "payments", timeout=60) as client:

        def rung():
            server.check()
            try:
                return client.decide({"amount": 1}).rung
            except Unavailable:  # its only replica is being replaced
                return None

        assert rung() == "cuda"
        control.write_text("fatal")
        assert rung() == "cpu"
        until(lambda: rung() == "cuda", seconds=300)


def test_a_triton_gpu_group_has_its_count_on_each_gpu(monkeypatch):
    groups = [{"count": 2, "gpus": [0, 1, 2]}, {"count": 1, "gpus": []}]
    placement = {"model_instance_kind": "GPU", "model_instance_device_id": "2"}
    settings = triton_model._settings({"instance_group": groups}, placement)
    assert (settings.replicas, settings.device) == (7, 2)


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize("platform", ["ray", "triton"])
def test_a_dockerfile_installs_the_wheel_with_its_extras(platform, gpu, bundle, tmp_path):
    flags = {"ray": ["--gpus", 1], "triton": ["--gpu"]}[platform] * gpu
    assert run("export", platform, bundle(), tmp_path / "out", *flags).exit_code == 0
    (dockerfile,) = (tmp_path / "out").rglob("Dockerfile")
    (command,) = re.findall(r"(?m)^RUN (.*)", dockerfile.read_text().replace("\\\n", ""))
    wheel, extras = re.search(r'"/tmp/(dist/\S+\.whl)\[(.*)\]"', command).groups()
    with zipfile.ZipFile(dockerfile.parent / wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("METADATA"))
        offered = re.findall(r"Provides-Extra: (\w+)", archive.read(name).decode())
    assert {"text", "redis"} <= set(extras.split(",")) <= set(offered)
    assert ("gpu" in extras, command.endswith(REINSTALL)) == (gpu, gpu)


def test_triton_gets_as_many_gpu_instances_as_replicas(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("LAYA_PLUGINS_REPLICAS", "3")
    assert run("export", "triton", bundle(), tmp_path / "out", "--gpu").exit_code == 0
    config = text_format.Parse((tmp_path / "out/payments/config.pbtxt").read_text(), ModelConfig())
    (group,) = config.instance_group
    assert (group.kind, group.count * len(group.gpus)) == (ModelInstanceGroup.KIND_GPU, 3)


def test_a_bento_for_a_gpu_installs_the_gpu_wheel_last(bundle, tmp_path):
    assert run("export", "bento", bundle(), tmp_path / "project", "--gpu").exit_code == 0
    environment = os.environ | {"BENTOML_HOME": str(tmp_path), "BENTOML_DO_NOT_TRACK": "True"}
    command = [sys.executable, "-m", "bentoml", "build"]
    subprocess.run(command, cwd=tmp_path / "project", env=environment, check=True)
    (built,) = tmp_path.glob("bentos/payments/*/")
    info = yaml.safe_load((built / "bento.yaml").read_text())
    assert info["services"][0]["config"]["resources"] == {"gpu": 1}
    [extras] = re.findall(
        r"laya-plugins\[(.*)\]", (built / "env/python/requirements.txt").read_text()
    )
    assert {"bento", "gpu"} <= set(extras.split(","))
    dockerfile = (built / "env/docker/Dockerfile").read_text()
    assert (
        dockerfile.index("COPY --chown=bentoml:bentoml ./src/wheels")
        < dockerfile.index(" -r $BENTO_PATH")
        < dockerfile.index(REINSTALL)
    )
