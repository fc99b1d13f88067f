"""Replicas on two platforms that share one real Redis, which is then killed under them."""

import itertools
import json
import os
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

from laya_plugins import Client
from laya_plugins.deploy.serve.plan import Plan
from tests.commands import report
from tests.core.stages.test_windows import PARTS, login
from tests.platforms.servers import serve
from tests.waiting import until


def test_they_share_hits_and_counts_and_outlive_redis(bundle, redis, tmp_path):
    folder, trace = bundle(**PARTS, cache={"bypass": "never"}), tmp_path / "trace"
    settings = redis.settings | {"trace_dir": trace, "snapshot_dir": tmp_path / "snapshots"}
    with (
        serve("bento", Plan.private(folder, **settings)) as first,
        serve("triton", Plan.private(folder, **settings)) as second,
        Client(first.address, "payments", retries=0, timeout=60) as one,
        Client(second.address, "payments", retries=0, timeout=60) as other,
        ThreadPoolExecutor(8) as pool,
    ):
        assert one.decide(login("a", amount=42)).source == "model"
        until(lambda: redis.client.keys("laya:scores:*"))
        assert other.decide(login("b", amount=42)).source == "exact"

        def send(records):
            clients = itertools.cycle([one, other])
            return pool.map(Client.decide, clients, records)

        records = [login(f"busy{n // 100}") for n in range(400)]
        actions = Counter(decision.action for decision in send(records + records[::-7]))
        assert actions["allow"] == 4 * 3 + sum(own.action == "allow" for own in send(records[::-7]))

        def load():
            return send([login(os.urandom(4).hex(), amount=n / 7) for n in range(200)])

        during = load()
        assert not next(during).flags
        redis.kill()
        assert len(list(during)) == 199
        assert one.decide(login("c")).rules == ("many",), "if_missing decided"
        during = load()
        redis.start()
        assert len(list(during)) == 200
        until(lambda: not any(decision.flags for decision in load()))

    counts = defaultdict(set)
    for file in trace.glob("trace-*"):
        for entry in map(json.loads, file.read_text().splitlines()):
            if entry.get("ids", {}).get("user", "").startswith("busy"):
                counts[entry["ids"]["user"]].add(
                    (entry["counts"]["logins[60m]"], entry["ids"]["event"])
                )
    assert [sorted(n for n, _ in own) for own in counts.values()] == [list(range(1, 101))] * 4
    audit = report("audit", "verify", trace, "--sealed")
    assert (audit["passed"], audit["decided_again"]["same"]) == (True, audit["decisions"])
    assert (tmp_path / "snapshots/payments.npz").exists()
