"""Explanations, the trace and the metrics, on every platform."""

import contextlib
import json
import re
import shutil
import subprocess
from urllib.parse import quote

import catboost
import httpx
import pandas as pd
import pytest
import yaml

from laya_plugins import Client, InvalidInput, Runtime
from laya_plugins.deploy.serve.plan import free_port
from shared_core.monitor.catalogue import METRICS
from tests.bundles import essence
from tests.commands import run
from tests.platforms.servers import EXAMPLES, KEY, TOKEN
from tests.programs import need_program, running
from tests.waiting import until

MONITORING = EXAMPLES / "monitoring"


def test_an_explanation_is_the_one_that_runtime_gives(client, folders):
    record = {"amount": 90, "note": "我要"}
    expected = Runtime.load(folders["payments"]).explain(record)
    assert essence(client.explain(record)) == essence(expected)
    assert [counterfactual.action for counterfactual in expected.counterfactuals] == [
        "block",
        "人工审核",
    ]
    assert client.explain({}).error.startswith("[InvalidInput]")


@pytest.fixture
def connect(server):
    with contextlib.ExitStack() as clients:
        yield lambda name: clients.enter_context(
            Client(server.address, name, api_key=KEY, timeout=60)
        )


def test_reasons_are_catboosts_own(connect, converted):
    _, model, frame = converted["catboost"]
    pool = catboost.Pool(frame := frame[:20], cat_features=model.get_cat_feature_indices())
    values, client = model.get_feature_importance(pool, type="ShapValues"), connect("catboost")
    for decision, row in zip(client.decide_many(frame, reasons=2), values, strict=True):
        toward = pd.Series(row[:-1] * (1 if decision.action == "1" else -1), frame.columns)
        assert dict(decision.reasons) == pytest.approx(toward.nlargest(2).to_dict(), abs=1e-4)
    record = frame.to_dict("records")[0]
    assert [len(client.decide(record, reasons=n).reasons) for n in (0, 1)] == [0, 1]


def test_reasons_for_a_text_and_for_an_older_bundle(connect, client, text_models):
    records, tickets = text_models[1]["tickets"][1], connect("tickets")
    decision = tickets.decide(records[9], reasons=3)
    assert decision.reasons[0][0] in records[9]["text"]
    assert "estimated_reasons" in decision.flags
    with pytest.raises(InvalidInput, match="at most 64 records"):
        tickets.decide_many(records[:1] * 65, reasons=1)
    with pytest.raises(InvalidInput, match="pack the model again"):
        client.decide({"amount": 1}, reasons=1)


def test_reasons_over_http(post, converted):
    records = json.loads(converted["calibrated"][2][:1].to_json(orient="records"))
    body = {"model": "calibrated", "records": records, "reasons": 2}
    [expected] = Runtime.load(converted["calibrated"][0]).decide_many(records, reasons=2)
    reasons = post(json=body).json()["decisions"][0]["reasons"]
    assert reasons == [[name, pytest.approx(value, rel=1e-12)] for name, value in expected.reasons]
    assert post(json=body | {"reasons": -1}).status_code == 422


def test_an_explanation_over_http(post):
    body = {"model": "payments", "records": [{"amount": 13}, {"amount": 1}], "explain": True}
    conflict, plain = post(json=body).json()["decisions"]
    assert (conflict["mask"]["allow"], plain["inputs"]["amount"]) == (["other"], 1)


def test_a_callers_decision_is_in_the_trace(server, client):
    decision = client.decide({"amount": 4321.5, "note": "退款"})
    until(lambda: not run("audit", "find", server.trace, decision.id).exit_code)
    entry = json.loads(run("audit", "find", server.trace, decision.id).stdout)
    assert (entry["inputs"]["amount"], entry["action"]) == (4321.5, decision.action)


@pytest.fixture
def query(server, tmp_path):
    """Yield a function that queries a real Prometheus, configured with the example's job."""
    if server.url is None:
        pytest.skip("in process there is no endpoint")
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    [job] = [job for job in config["scrape_configs"] if job["job_name"] == server.platform]
    job["static_configs"] = [{"targets": [server.metrics_url.split("/")[2]]}]
    config |= {"scrape_configs": [job], "global": {"scrape_interval": "1s"}}
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    (tmp_path / "ray-token").write_text(TOKEN)
    shutil.copy(MONITORING / "alerts.yml", tmp_path)
    address = f"127.0.0.1:{free_port()}"
    with (
        running(
            "prometheus",
            "--config.file=prometheus.yml",
            f"--web.listen-address={address}",
            "--storage.tsdb.path=data",
            cwd=tmp_path,
        ),
        httpx.Client(base_url=f"http://{address}", trust_env=False) as http,
    ):

        def run_query(expression):
            with contextlib.suppress(httpx.TransportError):
                response = http.get("/api/v1/query", params={"query": expression})
                if response.status_code != 503:
                    results = response.raise_for_status().json()["data"]["result"]
                    return [float(series["value"][1]) for series in results]
            return []

        yield run_query


def test_prometheus_counts_what_was_sent_and_fills_the_dashboard(server, query):
    def total(name, *labels):
        return sum(query(f'laya_{name}{{model="watched", {", ".join(labels)}}}'))

    def wait_for(**counts):
        until(lambda: all(total(name) == count for name, count in counts.items()))

    answers, requests = [], 0
    with Client(server.address, "watched", api_key=KEY) as client:
        for _ in range(2):  # rate() needs the counters to increase between scrapes
            for start in range(0, 200, 10):
                answers += client.decide_many([{"amount": start + n / 4} for n in range(40)])
            with pytest.raises(InvalidInput):
                client.decide({})
            client.explain({"amount": 1})
            requests += 21
            wait_for(request_latency_seconds_count=requests, decisions_total=len(answers))

    rule = quote("大额") if server.platform == "ray" else "大额"
    by_rule = sum(decision.source == "rule" for decision in answers)
    batches = requests - 2  # an invalid request makes no batch
    expected = {
        ("decisions_total", 'action="allow"'): sum(
            decision.action == "allow" for decision in answers
        ),
        ("rule_matches_total", f'rule="{rule}"'): by_rule,
        ("cache_miss_total",): sum(decision.source == "model" for decision in answers),
        ("cache_hit_total",): sum(decision.source in ("exact", "similar") for decision in answers),
        ("request_errors_total", 'error="InvalidInput"'): 2,
        ("request_latency_seconds_bucket", 'le="+Inf"'): requests,
        ("batch_size_bucket", 'le=~"1(.0)?"'): 0,
        ("batch_size_count",): batches,
        ("stage_overruns_total", 'stage="rules"'): batches,
        ("active_rung", 'rung="compiled"'): 1,
    }
    with contextlib.suppress(AssertionError):  # the last scrape may have come part-way through
        until(lambda: {key: total(*key) for key in expected} == expected, 60)
    assert {key: total(*key) for key in expected} == expected
    assert query('laya_request_latency_seconds_bucket{le=~"60(.0)?"}')  # budget_ms, in conftest.py

    until(lambda: query('laya_decision_consistency_ratio{model="watched"}'))  # a background task
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    expressions = [target["expr"] for panel in panels for target in panel["targets"]]
    filled = [e.replace("$model", "watched").replace("$__rate_interval", "1m") for e in expressions]
    assert [e for e in filled if not any(value >= 0 for value in query(e))] == []


def test_promtool_accepts_the_alerts_and_they_name_real_metrics():
    need_program("promtool")
    subprocess.run(["promtool", "check", "rules", MONITORING / "alerts.yml"], check=True)
    text = (MONITORING / "alerts.yml").read_text() + (MONITORING / "dashboard.json").read_text()
    named = {re.sub("_(bucket|count|sum)$", "", name) for name in re.findall(r"laya_\w+", text)}
    assert named <= set(METRICS)
