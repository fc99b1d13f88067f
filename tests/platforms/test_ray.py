"""Ray Serve as users run it themselves: untuned, from a config file, with the examples."""

import json
import subprocess
import sys

import httpx
import pytest
import yaml

from laya_plugins import Client, InvalidInput, Runtime, UnknownModel
from laya_plugins.deploy.serve import ray
from laya_plugins.deploy.serve.plan import Command, Plan
from laya_plugins.deploy.serve.server import launch
from tests import bundles
from tests.bundles import essence
from tests.platforms.servers import EXAMPLES, ROOT
from tests.waiting import until


def with_serve_run(*commands):
    def platform(plan, folder):
        arguments = [sys.executable, str(ROOT / "tests/platforms/ray_by_hand.py"), str(folder)]
        environment = ray.local_environment(folder) | {"PYTHONPATH": str(EXAMPLES)}
        return Command([*arguments, *commands], environment, (folder / "started").exists)

    return platform


@pytest.fixture(scope="module")
def server(phishing, tmp_path_factory):
    root = tmp_path_factory.mktemp("ray")
    tenants = [
        str(bundles.write(root / name, name=name, version=name, onnx=bundles.constant(*shares)))
        for name, shares in {"north": (0.9, 0.1), "south": (0.1, 0.9)}.items()
    ]
    newer = bundles.write(
        root / "newer", name="north", version="north 2", onnx=bundles.constant(0.9, 0.1)
    )
    plan = Plan.on_loopback()
    config = yaml.safe_load((EXAMPLES / "serve.yaml").read_text())
    config["http_options"]["port"] = plan.http_port
    config["grpc_options"]["port"] = plan.settings.grpc_port
    base_app = config["applications"][0]
    base_app["args"]["bundle"] = [str(phishing[0])]
    no_cpu_reserved = {
        "deployments": [{"name": "LayaDeployment", "ray_actor_options": {"num_cpus": 0}}]
    }
    base_app |= no_cpu_reserved
    for name, overrides in {
        "routed": {
            "args": {"bundle": tenants, "route_by": "tenant.name"},
            "deployments": [
                no_cpu_reserved["deployments"][0] | {"user_config": {"bundle": str(newer)}}
            ],
        },
        "graph": {"import_path": "ray_graph:app", "args": {"bundle": str(phishing[0])}},
        "embedded": {
            "import_path": "ray_embedded:app",
            "args": {"bundle": str(phishing[0])},
            "deployments": [],
        },
    }.items():
        config["applications"].append(
            base_app | {"name": name, "route_prefix": f"/{name}"} | overrides
        )
    (root / "serve.yaml").write_text(yaml.safe_dump(config))
    with launch(with_serve_run(str(root / "serve.yaml")), plan) as running:
        running.config = root / "serve.yaml"
        yield running


def connect(server, application, model=""):
    return Client(server.address, model, metadata={"application": application}, timeout=60)


def test_a_proxy_does_not_load_the_runtime():
    code = "import sys, ray_deployment; print({'numba', 'onnxruntime'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_config_file_serves_grpc_and_http(server, phishing):
    folder, records = phishing
    expected = list(map(essence, Runtime.load(folder).decide_many(records)))
    with connect(server, "laya", "phishing") as client:
        assert list(map(essence, client.decide_many(records))) == expected
        with pytest.raises(InvalidInput, match=r"^\[InvalidInput\] row 0: field"):
            client.decide({})
    response = httpx.post(f"{server.url}/v1/decide", json={"records": records}, trust_env=False)
    assert list(map(essence, response.json()["decisions"])) == expected


def test_route_by(server):
    records = [
        {"amount": 1, "tenant": {"name": name}} for name in ("north", "south", "west", "north")
    ]
    records += [{"amount": 1}, {"tenant.name": "south"}]
    with connect(server, "routed") as client:
        decisions = client.decide_many(records, errors="keep")
        with pytest.raises(UnknownModel, match="row 2: no model 'west'"):
            client.decide_many(records)
        with pytest.raises(InvalidInput, match="row 1: field 'amount'"):
            client.decide_many([records[0], records[5]])
    assert decisions.actions == ["allow", "block", None, "allow", None, None]
    assert [decision.version for decision in decisions[:2]] == ["north 2", "south"], (
        "`user_config` replaced the bundle north"
    )
    assert decisions[5].error.startswith("[InvalidInput] row 5:")
    assert decisions.probabilities[[0, 1, 3], 0] == pytest.approx([0.9, 0.1, 0.9])


@pytest.mark.parametrize("application", ["graph", "embedded"])
def test_the_examples_enrich_records_before_deciding(server, phishing, application):
    folder, records = phishing
    page = {k: v for k, v in records[0].items() if k != "https"} | {"url": "http://10.1.2.3/login"}
    expected = essence(Runtime.load(folder).decide(page | {"https": 0, "ip_in_url": True}))
    with connect(server, application, "phishing") as client:
        assert essence(client.decide(page)) == expected
        assert client.decide_many([page, {}, 7], errors="keep").actions == [
            expected["action"],
            None,
            None,
        ]
        with pytest.raises(InvalidInput, match="is missing"):
            client.decide({})
    with httpx.Client(base_url=server.url, trust_env=False) as http:
        assert essence(http.post(f"/{application}", json=page).json()) == expected
        rejected = http.post(f"/{application}", json={})
    assert (rejected.status_code, rejected.json()["error"][:21]) == (422, "[InvalidInput] row 0:")


def test_a_new_user_config_reloads_the_replica_in_place(server, bundle):
    """The bundle is good and the candidate is broken, which must not fail the deploy."""
    config = yaml.safe_load(server.config.read_text())
    change = {"bundle": str(bundle(name="south", version="south 2")), "candidate": "/nowhere"}
    config["applications"][1]["deployments"][0]["user_config"] = change
    server.config.write_text(yaml.safe_dump(config))
    program, environment = json.loads(server.log.path.with_name("program.json").read_text())
    record, answers = {"amount": 1, "tenant.name": "south"}, []
    with (
        connect(server, "routed") as client,
        subprocess.Popen([*program, server.config], env=environment) as deploying,
    ):
        answers.append(client.decide(record))
        until(lambda: answers.append(client.decide(record)) or answers[-1].version == "south 2")
    assert (answers[0].version, deploying.returncode) == ("south", 0)
    assert len({answer.id.split("-")[0] for answer in answers}) == 1, "one process answered all"
