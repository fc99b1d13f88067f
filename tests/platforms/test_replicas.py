"""Replicas on two platforms share one real Redis."""

import itertools
import json
import os
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

from laya_plugins import Client
from laya_plugins.deploy.serve.plan import Plan
from tests.commands import report
from tests.core.stages.test_windows import PARTS, login
from tests.platforms.fleet import Fleet, run_scenario
from tests.platforms.servers import serve
from tests.waiting import until


def test_replicas_share_hits_and_counts_and_survive_a_redis_outage(bundle, redis, tmp_path):
    folder, trace = bundle(**PARTS, cache={"bypass": "never"}), tmp_path / "trace"
    settings = redis.settings | {"trace_dir": trace, "snapshot_dir": tmp_path / "snapshots"}
    with (
        serve("bento", Plan.on_loopback(folder, **settings)) as first,
        serve("triton", Plan.on_loopback(folder, **settings)) as second,
        Client(first.address, "payments", retries=0, timeout=60) as bento_client,
        Client(second.address, "payments", retries=0, timeout=60) as triton_client,
        ThreadPoolExecutor(8) as pool,
    ):
        assert bento_client.decide(login("a", amount=42)).source == "model"
        until(lambda: redis.client.keys("laya:scores:*"))
        assert triton_client.decide(login("b", amount=42)).source == "exact"

        def send(records):
            clients = itertools.cycle([bento_client, triton_client])
            return pool.map(Client.decide, clients, records)

        records = [login(f"busy{n // 100}") for n in range(400)]
        actions = Counter(decision.action for decision in send(records + records[::-7]))
        assert actions["allow"] == 4 * 3 + sum(
            decision.action == "allow" for decision in send(records[::-7])
        )

        def send_load():
            return send([login(os.urandom(4).hex(), amount=n / 7) for n in range(200)])

        in_flight = send_load()
        assert not next(in_flight).flags
        redis.kill()
        assert len(list(in_flight)) == 199
        assert bento_client.decide(login("c")).rules == ("many",), "if_missing decided"
        in_flight = send_load()
        redis.start()
        assert len(list(in_flight)) == 200
        until(lambda: not any(decision.unknown_rules for decision in send_load()))
        assert all("incomplete:logins[60m]" in decision.flags for decision in send_load())

    counts = defaultdict(set)
    for file in trace.glob("trace-*"):
        for entry in map(json.loads, file.read_text().splitlines()):
            if entry.get("ids", {}).get("user", "").startswith("busy"):
                counts[entry["ids"]["user"]].add(
                    (entry["counts"]["logins[60m]"], entry["ids"]["event"])
                )
    assert [sorted(n for n, _ in user_counts) for user_counts in counts.values()] == [
        list(range(1, 101))
    ] * 4
    audit = report("audit", "verify", trace, "--sealed")
    assert (audit["passed"], audit["decided_again"]["same"]) == (True, audit["decisions"])
    assert (tmp_path / "snapshots/payments.npz").exists()


def test_three_replicas_follow_one_rollout_and_one_live_list(tmp_path, monkeypatch):
    with Fleet(tmp_path, monkeypatch.setenv) as fleet:
        run_scenario(fleet)
    audit = report("audit", "verify", fleet.trace)
    assert (audit["passed"], audit["decided_again"]["same"]) == (True, audit["decisions"])
    assert audit["list_changes"] >= 2 * 2 * 3
