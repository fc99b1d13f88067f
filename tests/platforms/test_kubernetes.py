"""The exported manifests, on a real `kube-apiserver`. It has no nodes, so no pod runs."""

import contextlib
import signal
import ssl

import httpx
import pytest
import yaml

from laya_plugins import Client
from laya_plugins.deploy.serve.plan import free_port
from tests import bundles
from tests.commands import run
from tests.core.stages.test_windows import PARTS
from tests.platforms import certificates
from tests.platforms.servers import KEY, PROGRAM, need
from tests.programs import running
from tests.waiting import until

PATHS = {
    "Deployment": "/apis/apps/v1/namespaces/strict/deployments",
    "Pod": "/api/v1/namespaces/strict/pods",
    "PodDisruptionBudget": "/apis/policy/v1/namespaces/strict/poddisruptionbudgets",
    "Service": "/api/v1/namespaces/strict/services",
}


@pytest.fixture(scope="module")
def submit(tmp_path_factory):
    """Yield a function that returns the server's refusal or warnings for an object, if any."""
    folder = tmp_path_factory.mktemp("kubernetes")
    certificate, key = certificates.self_signed(folder)
    (folder / "tokens").write_text("secret,admin,1,system:masters\n")
    port, (etcd, peers) = free_port(), (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    etcd_flags = {
        "data-dir": folder / "etcd",
        "listen-client-urls": etcd,
        "advertise-client-urls": etcd,
        "listen-peer-urls": peers,
    }
    flags = {
        "etcd-servers": etcd,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": port,
        "tls-cert-file": certificate,
        "tls-private-key-file": key,
        "token-auth-file": folder / "tokens",
        "service-account-key-file": certificate,
        "service-account-signing-key-file": key,
        "service-account-issuer": "test",
        "service-cluster-ip-range": "10.0.0.0/24",
        "authorization-mode": "RBAC",
        "endpoint-reconciler-type": "none",
        "disable-admission-plugins": "ServiceAccount",  # no controller creates the default one
    }
    options = {"headers": {"Authorization": "Bearer secret"}, "timeout": 120, "trust_env": False}
    options["verify"] = ssl.create_default_context(cafile=certificate)

    def is_ready():
        assert server.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return api.get("/readyz").is_success

    def submit(document):
        query = {"dryRun": "All", "fieldValidation": "Strict"}
        reply = api.post(PATHS[document["kind"]], params=query, json=document)
        return reply.headers.get("warning") if reply.is_success else reply.json()["message"]

    with (
        running("etcd", *(f"--{name}={value}" for name, value in etcd_flags.items())),
        running(
            "kube-apiserver", *(f"--{name}={value}" for name, value in flags.items())
        ) as server,
        httpx.Client(base_url=f"https://127.0.0.1:{port}", **options) as api,
    ):
        until(is_ready)
        labels = {
            f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")
        }
        api.post(
            "/api/v1/namespaces", json={"metadata": {"name": "strict", "labels": labels}}
        ).raise_for_status()
        yield submit


def exported(platform, folder, target, *flags):
    assert run("export", platform, folder, target, *flags).exit_code == 0
    [file] = [*target.rglob("kubernetes.yaml"), *target.glob("rayservice.yaml")]
    return list(yaml.safe_load_all(file.read_text()))


def pod(template):
    metadata = template.get("metadata", {}) | {"name": "pod"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


def ray_pods(service):
    """Return a RayService's pods, with the autoscaler's container that KubeRay adds to the head."""
    cluster = service["spec"]["rayClusterConfig"]
    head, worker = (g["template"] for g in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]))
    autoscaler = {"name": "autoscaler", "image": "ray"} | cluster["autoscalerOptions"]
    containers = [*head["spec"]["containers"], autoscaler]
    return [pod({"spec": head["spec"] | {"containers": containers}}), pod(worker)]


@pytest.mark.parametrize("is_unusual", [False, True])
@pytest.mark.parametrize("platform", ["ray", "bento", "triton"])
def test_every_manifest_is_accepted(submit, bundle, tmp_path, platform, is_unusual):
    folder = bundle(name="支付: " + "x" * 70, **PARTS) if is_unusual else bundle()
    flags = ["--image", "ours:1", *(["--gpus", 0.5] if platform == "ray" else ["--gpu"])]
    workload, *others = exported(platform, folder, tmp_path / "out", *flags * is_unusual)
    pods = ray_pods(workload) if platform == "ray" else [pod(workload["spec"]["template"])]
    documents = [*pods, *others, *[workload] * (platform != "ray")]
    assert [submit(document) for document in documents] == [None] * len(documents)

    assert others[-1]["kind"] == "PodDisruptionBudget"
    for selector in (document["spec"]["selector"] for document in others):
        assert selector.get("matchLabels", selector) == pods[-1]["metadata"]["labels"]
    for spec in (document["spec"] for document in pods):
        container = spec["containers"][0]
        assert container.keys() >= {"readinessProbe", "livenessProbe", "resources", "lifecycle"}
        assert (container["image"] == "ours:1") == is_unusual
        assert spec["terminationGracePeriodSeconds"] >= 45
    needs_redis = any("valueFrom" in variable for variable in container["env"])
    assert needs_redis == (is_unusual and platform != "ray")


def test_the_server_refuses_an_unknown_field_and_a_pod_that_may_be_root(submit, bundle, tmp_path):
    template = exported("bento", bundle(), tmp_path / "out")[0]["spec"]["template"]
    assert "unknown field" in submit(pod({"spec": template["spec"] | {"replicas": 1}}))
    assert "runAsNonRoot" in submit(pod({"spec": template["spec"] | {"securityContext": {}}}))


@pytest.mark.parametrize("platform", ["bento", "triton"])
def test_a_pods_command_serves_its_probes_and_stops_cleanly(tmp_path, platform, monkeypatch):
    """The command and the variables are the pod's, with loopback and free ports put in."""
    need(platform)
    folder, project = bundles.write(tmp_path / "payments"), tmp_path / "out"
    [container] = exported(platform, folder, project)[0]["spec"]["template"]["spec"]["containers"]
    http_port, grpc_port = str(free_port()), str(free_port())
    local = {"0.0.0.0": "127.0.0.1", "8000": http_port, "8002": str(free_port())}
    local |= {"laya-plugins": PROGRAM, "/opt/laya/bundle": str(folder), "/tmp/numba": ""}
    command = [local.get(word, word) for word in container.get("command") or container["args"]]
    if platform == "bento":  # as the image's entry point does
        command = [PROGRAM.replace("laya-plugins", "bentoml"), *command, project]
    else:
        assert "COPY bundle/ /opt/laya/bundle/" in next(project.rglob("Dockerfile")).read_text()
        command += ["--http-port", http_port]
    variables = {item["name"]: local.get(item["value"], item["value"]) for item in container["env"]}
    variables |= {"LAYA_PLUGINS_GRPC_PORT": grpc_port, "LAYA_PLUGINS_API_KEY": KEY}
    variables |= {"LAYA_PLUGINS_TRACE_DIR": str(tmp_path / "trace")}
    variables |= {"BENTOML_DO_NOT_TRACK": "True", "BENTOML_HOME": str(tmp_path / "home")}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    def passes(probe):
        assert server.poll() is None
        with contextlib.suppress(httpx.TransportError):
            url = f"http://127.0.0.1:{http_port}{container[probe]['httpGet']['path']}"
            return httpx.get(url, trust_env=False, timeout=60).is_success

    with running(*command) as server:
        try:
            until(lambda: passes("startupProbe"), 600)
            assert (passes("readinessProbe"), passes("livenessProbe")) == (True, True)
            with Client(f"127.0.0.1:{grpc_port}", "payments", timeout=60) as client:
                assert client.decide({"amount": 900}).action == "block"
        finally:
            server.send_signal(signal.SIGTERM)
            server.wait(180)
    assert run("audit", "verify", tmp_path / "trace", "--sealed").exit_code == 0
