import dataclasses
import importlib.util
import os
import sysconfig
import venv
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as triton

from laya_plugins import Client
from laya_plugins.deploy.export.triton import export
from laya_plugins.deploy.export.wheel import write_wheel
from laya_plugins.deploy.serve import triton as launcher
from laya_plugins.deploy.serve import triton_wheel
from laya_plugins.deploy.serve.plan import Plan
from laya_plugins.deploy.serve.server import launch
from laya_plugins.errors import LaunchError
from shared_core.api.settings import Settings
from tests import bundles, texts
from tests.platforms.servers import need, tensor

TENSORS = """max_batch_size: 8
input [{ name: "in", data_type: TYPE_STRING, dims: [1] }]
output [{ name: "out", data_type: TYPE_STRING, dims: [1] }]
"""
ENSEMBLE = """platform: "ensemble"
ensemble_scheduling { step [{
  model_name: "payments", model_version: -1
  input_map { key: "records", value: "in" }  output_map { key: "action", value: "out" }
}] }"""
BLS = """
import triton_python_backend_utils as triton

class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        records = triton.Tensor("records", request.inputs()[0].as_numpy())
        call = triton.InferenceRequest(
            model_name="payments", inputs=[records], requested_output_names=["action"])
        actions = call.exec().output_tensors()[0].as_numpy()
        return triton.InferenceResponse([triton.Tensor("out", actions)])
"""


@pytest.fixture(autouse=True, scope="module")
def _triton():
    need("triton")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    def platform(plan, folder):
        command = launcher.command(plan, folder)
        of_texts = ENSEMBLE.replace("payments", "tickets").replace('"records"', '"text"')
        configs = {"ensemble": ENSEMBLE, "of_texts": of_texts, "bls": 'backend: "python"'}
        for name, config in configs.items():
            (folder / "models" / name / "1").mkdir(parents=True)
            (folder / "models" / name / "config.pbtxt").write_text(TENSORS + config)
        (folder / "models/bls/1/model.py").write_text(BLS)
        platform.repository = folder / "models"
        control = ["--model-control-mode=explicit", "--load-model=*"]
        return dataclasses.replace(command, arguments=[*command.arguments, *control])

    payments = bundles.write(tmp_path_factory.mktemp("payments"))
    parts = texts.classifier_parts() | {"name": "tickets"}
    tickets = bundles.write(tmp_path_factory.mktemp("tickets"), **parts)
    with launch(platform, Plan.on_loopback(payments, tickets)) as running:
        running.repository = platform.repository
        yield running


@pytest.mark.parametrize("model", ["ensemble", "bls"])
def test_a_bundle_works_as_a_step_of_another_model(server, model):
    with triton.InferenceServerClient(server.address) as stock:
        result = stock.infer(model, [tensor("in", [{"amount": 1}, {"amount": 500}])])
        with pytest.raises(triton.InferenceServerException, match=r"\[InvalidInput\]"):
            stock.infer("ensemble", [tensor("in", [{}])])
    assert result.as_numpy("out").tolist() == [[b"allow"], [b"block"]]


def test_an_ensemble_feeds_plain_texts(server):
    with triton.InferenceServerClient(server.address) as stock:
        result = stock.infer("of_texts", [tensor("in", [b"thanks", "退 refund".encode()])])
    assert result.as_numpy("out").tolist() == [[b"allow"], [b"block"]]


def test_a_config_without_the_texts_tensor_takes_a_new_version(bundle, tmp_path):
    export(bundle(**texts.classifier_parts()), tmp_path, Settings())
    lines = (
        (config := tmp_path / "payments/config.pbtxt")
        .read_text()
        .replace(',\n  { name: "text', "\n#")
    )
    config.write_text(lines)
    assert export(bundle(**texts.classifier_parts()), tmp_path, Settings()).name == "2"


def test_the_next_version_takes_over_under_load(server, bundle):
    version = export(bundle(version="v2"), server.repository, server.plan.settings)
    assert version.name == "2"
    with (
        triton.InferenceServerClient(server.address) as stock,
        Client(server.address, "payments") as client,
        ThreadPoolExecutor(1) as pool,
    ):
        loading, versions = pool.submit(stock.load_model, "payments"), []
        while not loading.done() and len(versions) < 100_000:
            versions.append(client.decide({"amount": 1}).version)
        loading.result()
        assert (versions[0], client.decide({"amount": 1}).version) == ("v1", "v2")
        assert sorted(versions) == versions


@pytest.mark.skipif(np.__version__ < "2", reason="needs an environment with NumPy 2")
def test_it_refuses_to_load_where_the_stub_corrupts_tensors(bundle):
    def with_our_numpy(plan, folder):
        command = launcher.command(plan, folder)
        if "LD_LIBRARY_PATH" not in command.environment:
            pytest.skip("this is about the stub in NVIDIA's wheel")
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        return dataclasses.replace(command, environment={**command.environment, "PATH": path})

    with (
        pytest.raises(LaunchError, match="install numpy<2"),
        launch(with_our_numpy, Plan.on_loopback(bundle())),
    ):
        pass


@pytest.mark.skipif(not importlib.util.find_spec("ensurepip"), reason="Python has no ensurepip")
def test_an_environment_that_uv_set_up_is_upgraded_without_uv(tmp_path, monkeypatch):
    venv.create(tmp_path / "env", with_pip=False, symlinks=True)
    monkeypatch.setenv("PATH", str(tmp_path))
    triton_wheel._install(tmp_path, "--no-index", "--no-deps", str(write_wheel(tmp_path)))
    assert list(tmp_path.glob("env/lib/*/site-packages/triton_backend/model.py"))
