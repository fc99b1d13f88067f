"""The commands that start a platform, run as a user runs them."""

import contextlib
import json
import os
import re
import signal
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import httpx
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from laya_plugins import Client, Unavailable
from laya_plugins.deploy.serve.plan import Command, Plan, free_port
from laya_plugins.deploy.serve.ray import local_environment
from laya_plugins.deploy.serve.server import launch
from laya_plugins.errors import LaunchError
from tests.commands import report
from tests.platforms import faulty
from tests.platforms.certificates import self_signed
from tests.platforms.servers import EXAMPLES, PROGRAM, ROOT, need, serve
from tests.platforms.test_ray import with_serve_run
from tests.waiting import until

PLATFORMS = ["ray", "bento", "triton"]


def read_until(process, text):
    output = ""
    while text not in output:
        line = process.stderr.readline()
        assert line, output
        output += line
    return output


@contextlib.contextmanager
def serving(platform, bundle, *flags):
    need(platform)
    port = free_port()
    ports = ["--http-port", str(free_port()), "--grpc-port", str(port)]
    command = [PROGRAM, "serve", str(bundle), "--on", platform, *ports, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=ROOT) as process:
        try:
            yield process, f"127.0.0.1:{port}", read_until(process, ": gRPC at ")
        finally:
            process.terminate()
            process.communicate(timeout=60)


def alive(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


def shared_memory():
    return set(Path("/dev/shm").glob("*"))


def run_stock_client(address):
    return subprocess.check_output(
        [sys.executable, EXAMPLES / "stock_client.py", address], text=True
    )


def kill_a_replica_under_load(descendants, address, record):
    """Kill the busiest replica while callers are active, and check that none sees an error."""
    replicas = [
        p for p in alive(descendants) if re.search("ServeReplica|worker", " ".join(p.cmdline()))
    ]
    replicas = [p for p in replicas if any("onnxruntime" in m.path for m in p.memory_maps())]
    assert len(replicas) == 2
    answered, stop = [], threading.Event()

    def call():
        with Client(address, "phishing", timeout=30) as client:
            while not stop.is_set():
                answered.append(client.decide(record).action)

    with ThreadPoolExecutor(8) as pool:
        before = [sum(replica.cpu_times()[:2]) for replica in replicas]
        callers = [pool.submit(call) for _ in range(8)]
        try:
            until(lambda: len(answered) > 500)
            max(replicas, key=lambda p: sum(p.cpu_times()[:2]) - before[replicas.index(p)]).kill()
            until(lambda: len(answered) > 2000 or any(caller.done() for caller in callers))
        finally:
            stop.set()
    assert [caller.exception() for caller in callers] == [None] * 8


@pytest.mark.parametrize("platform", PLATFORMS)
def test_two_replicas_serve_and_sigterm_leaves_no_process_behind(
    platform, phishing, tmp_path, monkeypatch
):
    monkeypatch.setenv("LAYA_PLUGINS_TRACE_DIR", str(tmp_path))
    before = shared_memory()
    with serving(platform, phishing[0], "--replicas", "2") as (process, address, output):
        assert run_stock_client(address).startswith("block because of ['no_https'")
        processes = set()
        for _ in range(300):
            with Client(address, "phishing") as client:  # a new connection each time
                processes.add(client.decide(phishing[1][0]).id.split("-")[0])
            if len(processes) == 2:
                break
        assert len(processes) == 2

        descendants = psutil.Process(process.pid).children(recursive=True)
        listening = {
            c.laddr.ip
            for p in alive(descendants)
            for c in p.net_connections()
            if c.status == "LISTEN"
        }
        if platform == "ray":
            assert "listen on every interface" in output
        else:
            assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"}
        if platform != "triton":  # there the whole server restarts: see the next test
            kill_a_replica_under_load(descendants, address, phishing[1][0])
            descendants += psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGTERM)
        process.communicate(timeout=60)
    assert (process.returncode, alive(descendants), shared_memory() - before) == (0, [], set())
    audit = report("audit", "verify", tmp_path)
    assert (audit["passed"], audit["unsealed"]) == (True, int(platform != "triton")), (
        "only the killed replica leaves its trace unsealed"
    )
    assert audit["files"] >= 2
    assert len((tmp_path / "history.jsonl").read_text().splitlines()) == 1


def test_serve_restarts_a_backend_or_a_triton_that_died(phishing):
    before, descendants = shared_memory(), []
    with serving("triton", phishing[0]) as (process, address, _):
        for program in ("triton_python_backend_stub", "tritonserver"):
            descendants += psutil.Process(process.pid).children(recursive=True)
            next(p for p in alive(descendants) if Path(p.exe()).name == program).kill()
            assert "restarting the server" in read_until(process, "serving again")
            with Client(address, "phishing", timeout=60) as client:
                assert client.decide(phishing[1][0]).action == "allow"
        descendants += psutil.Process(process.pid).children(recursive=True)
    assert (process.returncode, alive(descendants), shared_memory() - before) == (0, [], set())


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_platform_that_fails_to_start_is_reported_in_one_line(
    platform, bundle, tmp_path, monkeypatch
):
    need(platform)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    factory = "tests.platforms.faulty:load_outside_platforms"
    monkeypatch.setenv("LAYA_PLUGINS_MODEL", factory)
    parts = faulty.parts(tmp_path / "fault") | {"model": {"path": None, "factory": factory}}
    ports = ["--http-port", str(free_port()), "--grpc-port", str(free_port())]
    command = [PROGRAM, "serve", bundle(**parts), "--on", platform, *ports]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    _, failure = (line for line in result.stderr.splitlines() if not line.startswith("WARNING"))
    log = re.fullmatch(r".*the server did not start: .*not in here.*Its log is (\S+)", failure)
    assert (result.returncode, bool(log)) == (1, True), failure
    assert "not in here" in Path(log[1]).read_text()


@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_demo(platform):
    need(platform)
    summary = json.loads(subprocess.check_output([PROGRAM, "demo", "--on", platform, "--json"]))
    assert summary["sources"].keys() == {"model", "exact", "rule"}
    assert summary["actions"].keys() == {"allow", "block", "review"}
    assert summary["accuracy"] > 0.9
    assert summary["largest_score_difference"] < 1e-5
    assert summary["reasons_of_a_block"]


@pytest.fixture
def _port_8000():
    with socket.socket() as probe:
        if probe.connect_ex(("127.0.0.1", 8000)) == 0 and not os.environ.get("CI"):
            pytest.skip("`serve run` takes port 8000, which is in use")


@pytest.mark.usefixtures("_port_8000")
def test_serve_run_finishes_a_call_in_flight_on_sigterm(bundle, tmp_path):
    def platform(plan, folder):
        arguments = [str(Path(PROGRAM).with_name("serve")), "run", "--address", "local"]
        arguments += ["ray_deployment:build_app", f"bundle={plan.bundles[0]}"]
        return Command(arguments, local_environment(folder), is_ready)

    def is_ready():
        with contextlib.suppress(Unavailable), Client(address, retries=0) as probe:
            return probe.decide({"amount": 1})

    folder = bundle(**faulty.parts(control := tmp_path / "fault"))
    plan = Plan.on_loopback(folder, model="tests.platforms.faulty:load")
    address = plan.address(plan.settings.grpc_port)
    with launch(platform, plan) as server, ThreadPoolExecutor(2) as pool:
        control.write_text("hang")
        call = pool.submit(Client(address, retries=0, timeout=120).decide, {"amount": 1})
        until((tmp_path / "hanging").exists)
        pool.submit(server.stop)
        until(lambda: not httpx.get("http://127.0.0.1:8000/v1/models", trust_env=False).is_success)
        control.unlink()
    assert call.result().action == "allow"


@pytest.mark.usefixtures("_port_8000")
def test_serve_run_with_an_import_path_has_http_and_grpc(phishing):
    folder, records = phishing
    with launch(
        with_serve_run(f"ray_deployment:build_app|bundle={folder}"), Plan.on_loopback()
    ) as server:
        assert run_stock_client(server.address).startswith("block")
        response = httpx.post(
            "http://127.0.0.1:8000/v1/decide", json={"records": records}, trust_env=False
        )
    assert len(response.json()["decisions"]) == len(records)


@pytest.mark.parametrize("platform", ["bento", "triton"])
def test_tls_with_relative_paths(platform, phishing, tmp_path, monkeypatch):
    folder, records = phishing
    certificate, key = self_signed(tmp_path)
    trust = grpc.ssl_channel_credentials(certificate.read_bytes())
    monkeypatch.chdir(tmp_path)
    swapped = Plan.on_loopback(folder, grpc_tls_cert=key.name, grpc_tls_key=certificate.name)
    with (
        pytest.raises(LaunchError, match="must be a certificate"),
        serve(platform, swapped),
    ):
        pass
    plan = Plan.on_loopback(folder, grpc_tls_cert=certificate.name, grpc_tls_key=key.name)
    with serve(platform, plan) as server:
        with Client(server.address, "phishing", tls=trust) as client:
            assert client.decide(records[0]).action == "allow"
        for tls in (False, True):
            with (
                Client(server.address, "phishing", tls=tls) as client,
                pytest.raises(Unavailable),
            ):
                client.decide(records[0])
        with grpc.secure_channel(server.address, trust) as channel:
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        context = ssl.create_default_context(cafile=certificate)
        with httpx.Client(base_url=server.url, verify=context, trust_env=False) as https:
            reply = https.post("/v1/decide", json={"records": records[:1]})
            assert (reply.url.scheme, reply.json()["decisions"][0]["action"]) == ("https", "allow")
    assert health.status == health_pb2.HealthCheckResponse.SERVING
