"""`bench` and `tune`. Nothing here depends on how fast the machine is."""

import json
import time

import numpy as np
import pytest
from msgspec.structs import replace

from laya_plugins import Runtime
from laya_plugins.analysis.bench import load_generator, records, tuner
from laya_plugins.deploy.serve.plan import Plan
from shared_core.pipeline.profiles import Machine, Trial
from tests.bundles import AMOUNT, constant, feature, rule_only, spy
from tests.platforms.servers import serve
from tests.tools.cli.test_commands import run

SHORT_RUN = ["--seconds", "0.2", "--warm-up", "0.05", "--json"]


@pytest.fixture(autouse=True)
def few_records(monkeypatch):
    monkeypatch.setattr("laya_plugins.cli.bench.MAX_SYNTHETIC_VALUES", 500)
    monkeypatch.setattr("laya_plugins.analysis.bench.targets.STAGE_SECONDS", 0.01)


def test_a_bundle_in_an_open_loop(bundle):
    report = json.loads(run("bench", bundle(), "--rate", "200", "--batch", "2", *SHORT_RUN).stdout)
    assert (report["requests"], report["errors"], report["sources"]) == (40, 0, {"model": 80})
    assert 0 < report["p50_ms"] <= report["p99_ms"] <= report["p99.9_ms"]
    assert all(spent > 0 for spent in report["microseconds_a_request_by_stage"].values())


def test_a_server_in_both_loops_with_errors(bundle, tmp_path):
    folder, data = bundle(), tmp_path / "data.jsonl"
    data.write_text('{"amount": 1}\n{"amount": "x"}\n')
    with serve("in-process", Plan.on_loopback(folder)) as server:
        open_loop = run("bench", server.address, "--data", data, "--rate", "100", *SHORT_RUN)
        closed = run("bench", server.address, "--bundle", folder, "--concurrency", "4", *SHORT_RUN)
        unknown = run("bench", server.address, "--bundle", folder, "--model", "other")
    assert json.loads(open_loop.stdout)["errors_by_kind"] == {"InvalidInput": 10}
    assert json.loads(closed.stdout)["errors"] == 0 < json.loads(closed.stdout)["requests"]
    assert "UnknownModel" in str(unknown.exception)


def test_a_stall_counts_against_the_requests_behind_it():
    tally = load_generator.run_open_loop(
        lambda n: time.sleep(0.05 * (n == 0)), np.arange(10) / 1000
    )
    assert min(tally.latencies) > 0.04


def test_a_burst_concentrates_arrivals_in_a_tenth_of_each_second():
    times = load_generator.arrivals(1000, 10, 9, np.random.default_rng(0))
    assert len(times) == 10_000
    assert np.mean(times % 1 < 0.1) == pytest.approx(0.5, abs=0.02)


def test_synthetic_records_are_valid_and_follow_the_statistics(bundle):
    features = [AMOUNT | {"optional": True}, rule_only("c", "category", values=[1, 2])]
    features += [rule_only(kind, kind) for kind in ("bool", "text", "time", "id")]
    features += [rule_only("a.v", "vector", size=2, default=0)]
    stats_by_name = {
        "amount": {"quantiles": [10, 20], "missing": 0.3},
        "c": {"shares": {"1": 0.1, "2": 0.9}},
    }
    statistics = {"format": 1, "rows": 1, "actions": {}}
    statistics["features"] = {name: stats | {"effect": 0} for name, stats in stats_by_name.items()}
    folder = bundle(
        features=features, fallback_actions=["review"], files={"stats.json": json.dumps(statistics)}
    )
    generated = records.synthetic_records(folder, 2000, np.random.default_rng(0))
    assert None not in Runtime.load(folder).decide_many(generated).actions
    amounts = np.array([record["amount"] for record in generated], float)
    assert np.isnan(amounts).mean() == pytest.approx(0.3, abs=0.03)
    assert np.nanmean(amounts) == pytest.approx(15, abs=0.3)
    assert np.mean([record["c"] == "2" for record in generated]) == pytest.approx(0.9, abs=0.03)
    assert any(record["a.v"] is None for record in generated)


TRIALS = [
    Trial("compiled", 1, 1, 0.1, 0.2, 500),
    Trial("compiled", 1, 8, 0.5, 0.6, 970),
    Trial("compiled", 1, 32, 1, 2, 960),
    Trial("compiled", 2, 128, 2, 3, 1000),
    Trial("cpu", 1, 1024, 20, 40, 2000),
]


@pytest.mark.parametrize(
    ("limit", "index", "reason"),
    [
        (0.1, 0, "No trial had a p99 within 0.1 ms, and this one had the lowest, 0.2 ms."),
        (0.3, 0, "Batches of 8 had a p99 of 0.6 ms, which is over the limit."),
        (32.8, 2, "within 5% of the best, compiled with 2 thread(s) and batches of 128"),
        (50, 4, "It had the highest throughput, 2,000 records a second, of the 5 trials"),
    ],
)
def test_tune_chooses_the_simplest_fast_trial_within_the_limit_and_says_why(limit, index, reason):
    choice, explanation = tuner.choose(TRIALS, limit)
    assert choice == TRIALS[index]
    assert reason in explanation


def test_tune_says_when_larger_batches_were_slower():
    trials = [Trial("cpu", 1, 1, 1, 1, 1000), Trial("cpu", 1, 8, 9, 9, 800)]
    assert "Batches of 8 were slower, at 800 records a second." in tuner.choose(trials, 50)[1]


def test_a_profile_is_used_only_on_its_machine_and_for_its_model(
    bundle, monkeypatch, caplog, logged
):
    def largest_call(**settings):
        runtime = Runtime.load(folder, **settings)
        calls = spy(runtime)
        runtime.decide_many(np.arange(600.0)[:, None])
        return max(calls)

    monkeypatch.setattr(tuner, "BATCH_ROWS", (1, 8))
    folder = bundle(features=[feature("amount")])
    printed = json.loads(
        run("tune", folder, "--seconds", "0.02", "--p99-ms", "1000", "--json").stdout
    )
    (file,) = folder.glob("profiles/*")
    assert json.loads(file.read_text()) == printed
    assert "records a second" in printed["reason"]
    assert {trial["batch_rows"] for trial in printed["trials"]} == {1, 8}
    assert "CPUExecutionProvider" in printed["machine"]["providers"]
    assert (largest_call(), largest_call(batch_rows=50)) == (printed["choice"]["batch_rows"], 50)
    assert not logged()

    real_here = Machine.here
    with monkeypatch.context() as patch:
        patch.setattr(Machine, "here", lambda settings: replace(real_here(settings), cpu="another"))
        assert largest_call() == 512
    assert "none is for this machine: another" in caplog.text
    (folder / "model.onnx").write_bytes(constant(0.5, 0.5))
    assert largest_call() == 512
    assert "is for another model" in caplog.text
    file.write_text("{")
    assert largest_call() == 512
