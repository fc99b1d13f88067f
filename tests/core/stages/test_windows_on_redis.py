"""Windows on real Redis servers that are busy, away, restarted or failing over."""

import contextlib
import itertools
import json
import multiprocessing
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from redis import exceptions as redis_errors

from laya_plugins import BundleError, Overloaded, Runtime, Unavailable
from shared_core.stages.windows import redis_writer
from tests.bundles import SAMPLES
from tests.core.monitor.test_metrics import values
from tests.core.stages.test_windows import PARTS, TIMED_PARTS, login, login_count
from tests.redis_server import Cluster, Redis, Sentinel
from tests.waiting import until

INCOMPLETE = ("incomplete:logins[60m]", "incomplete:spent[1d]", "incomplete:spent[90s]")


def is_up(runtime):
    return values(runtime, "redis_up") == {"": 1}


def is_primary(redis):
    with contextlib.suppress(redis_errors.ConnectionError):  # a failover disconnects every client
        return redis.client.info("replication")["role"] == "master"


def stored_logins(*servers):
    """Count the logins in Redis itself, by the members of each key's log."""
    clients = [server.client for server in servers]
    series = [
        (c, key) for c in clients for key in c.keys("laya:window:2:*") if b":state" not in key
    ]
    return sum(client.zlexcount(key, "[r", "(s") for client, key in series)


def send_burst(runtime, caller):
    batches = (
        [login(f"u{row % 16}", event=f"{caller}-{number}-{row}") for row in range(256)]
        for number in range(4)
    )
    return [decision for batch in batches for decision in runtime.decide_many(batch)]


def assert_counted_in_one_order(decisions):
    assert not [flag for decision in decisions for flag in decision.flags if ":" in flag]
    assert Counter(decision.action for decision in decisions) == {"allow": 48, "block": 8192 - 48}


@pytest.mark.parametrize("topology", [Redis, Cluster])
def test_a_burst_from_eight_threads_is_counted_exactly(load, tmp_path, topology):
    with topology(tmp_path) as redis, load(redis.settings, **PARTS) as runtime:
        with ThreadPoolExecutor(8) as pool:
            bursts = pool.map(send_burst, [runtime] * 8, range(8))
        assert_counted_in_one_order([decision for burst in bursts for decision in burst])
        assert stored_logins(*getattr(redis, "nodes", [redis])) == 8192


def test_a_burst_from_eight_forked_processes_is_counted_exactly(load, redis):
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    with load(redis.settings, **PARTS) as runtime:
        runtime.decide(login("before the fork"))
        for caller in range(8):
            context.Process(target=lambda c=caller: results.put(send_burst(runtime, c))).start()
        assert_counted_in_one_order([decision for _ in range(8) for decision in results.get()])
    assert stored_logins(redis) == 8193


def is_locked(lock):
    return not lock.acquire(blocking=False) or lock.release()


def test_waiting_callers_share_a_call_and_the_excess_is_overloaded(load, redis):
    settings = redis.settings | {"max_queue_rows": 6, "share_cache": False}
    with load(settings, **PARTS) as runtime, ThreadPoolExecutor(8) as pool:
        runtime.decide(login())
        store = runtime._registry._loader._redis_store
        store._task.stop()
        redis.client.config_resetstat()
        with redis.paused():
            calls = [pool.submit(runtime.decide, login())]
            until(lambda: is_locked(store._commits._lock) and not store._commits._waiting)
            calls += [pool.submit(runtime.decide, login()) for _ in range(6)]
            until(lambda: len(store._commits._waiting) == 6)
            with pytest.raises(Overloaded, match="max_queue_rows"):
                runtime.decide(login())
        assert Counter(call.result().action for call in calls) == {"allow": 2, "block": 5}
        assert stored_logins(redis) == 8, "the refused record is not counted"
        assert redis.client.info("commandstats")["cmdstat_evalsha"]["calls"] == 2
        assert values(runtime, "redis_failures_total") == {"": 0}


def test_a_slow_cache_lookup_does_not_take_the_windows_down(load, redis, monkeypatch):
    monkeypatch.setattr("shared_core.system.redis_connection.TIMEOUT_MS", 60_000)
    with load({"redis_url": redis.url}, cache={"bypass": "never"}) as runtime:
        with redis.paused():
            assert runtime.decide({"amount": 1}).source == "model"
        amounts = itertools.count(2)
        until(lambda: runtime.decide([next(amounts)]) and redis.client.keys("laya:scores:*"))
        assert (is_up(runtime), values(runtime, "redis_failures_total")) == (True, {"": 0})


def test_records_from_an_outage_are_counted_when_redis_is_back(load, redis):
    with load(redis.settings, **PARTS) as runtime:
        runtime.decide(login())
        redis.client.save(), redis.kill()
        during = runtime.decide_many([login(), login(), *(login(f"u{n}") for n in range(3000))])
        assert {(d.action, d.unknown_rules) for d in during} == {("block", ("many", "dear"))}
        assert values(runtime, "rule_unknown_total") == {"many": 3002, "dear": 3002}
        assert values(runtime, "window_backlog_events") == {"": 3002}
        redis.start()
        until(lambda: is_up(runtime))
        fourth = runtime.decide(login())
        assert (fourth.rules, fourth.unknown_rules, fourth.flags) == (("many",), (), ())
        until(lambda: stored_logins(redis) == 3004)


def test_other_replicas_flag_their_totals_while_one_catches_up(load, redis):
    with load(redis.settings, **PARTS) as late:
        store = late._registry._loader._redis_store
        store._task.stop()
        redis.kill()
        late.decide_many([login("bob"), login("cy")])
        redis.start()
        until(lambda: is_up(late))
        with load(redis.settings, **PARTS) as other:
            reading = login("bob", failed=False, amount=0)
            until(
                lambda: not late.decide(reading).flags and other.decide(reading).flags == INCOMPLETE
            )
            assert late.decide(login("cy")).flags == other.decide(login("dee")).flags == ()


def test_a_key_of_another_type_harms_only_its_own_totals(load, redis):
    with load(
        redis.settings | {"redis_url": f"{redis.url}?decode_responses=1"}, **PARTS
    ) as runtime:
        runtime.decide(login())
        redis.client.mset(dict.fromkeys(redis.client.keys("laya:window:*"), "junk"))
        decisions = runtime.decide_many([login("bob"), login(), login("bob")])
        assert [decision.unknown_rules for decision in decisions] == [(), ("many", "dear"), ()]
        assert (is_up(runtime), login_count(runtime, "bob")) == (True, 2)


def test_a_full_redis_counts_as_down_and_catches_up(load, redis):
    with load(redis.settings, **PARTS) as runtime:
        runtime.decide(login())
        redis.client.config_set("maxmemory", 1)
        assert runtime.decide(login()).unknown_rules
        redis.client.config_set("maxmemory", 0)
        until(lambda: stored_logins(redis) == 2)


def test_a_signal_handler_may_close_the_runtime_during_a_call(load, redis, monkeypatch):
    def close_first(*arguments):
        monkeypatch.undo()
        runtime.close()
        return redis_writer._execute(*arguments)

    runtime = load(redis.settings, **PARTS)
    runtime._registry._loader._redis_store._task.stop()
    monkeypatch.setattr(redis_writer, "_execute", close_first)
    assert (runtime.decide(login()).flags, stored_logins(redis)) == ((), 1)


def test_late_records_keep_their_own_time(load, redis):
    with load(redis.settings, **PARTS) as late, load(redis.settings, **PARTS) as other:
        redis.kill()
        late._current().windows.clock = lambda: time.time() - 600
        late.decide(login(amount=70))
        redis.start()
        until(lambda: other.explain(login()).inputs["spent[1d]"] == 71)
        assert other.explain(login()).inputs["spent[90s]"] == 1


def test_a_full_backlog_is_counted_and_flagged_on_every_replica(load, redis, caplog):
    with load(redis.settings | {"max_window_events": 50}, **PARTS) as runtime:
        redis.kill()
        runtime.decide_many([login(f"u{n}") for n in range(80)])
        assert values(runtime, "window_dropped_events_total") == {"": 30}
        redis.start()
        until(lambda: stored_logins(redis) == 50)
    with load(redis.settings, **PARTS) as other:
        assert other.decide(login()).flags == INCOMPLETE
    assert "max_window_events" in caplog.text


def test_a_restart_that_lost_the_counts_is_logged_counted_and_flagged(load, redis, caplog):
    with load(redis.settings, **PARTS) as runtime:
        runtime.decide_many([login(), login()])
        redis.kill(), redis.start()
        until(lambda: runtime.decide(login("bob")).flags == INCOMPLETE)
        assert values(runtime, "redis_rollbacks_total") == {"": 1}
    assert "Redis has lost window counts" in caplog.text
    with load(redis.settings, **PARTS) as newcomer:
        for seconds, flags in ((0, INCOMPLETE), (3700, INCOMPLETE[1:2]), (90_000, ())):
            newcomer._current().windows.clock = lambda seconds=seconds: time.time() + seconds
            assert newcomer.decide(login()).flags == flags


@pytest.mark.parametrize("journal_events", [redis_writer.JOURNAL_EVENTS, 0])
def test_a_restart_from_an_older_snapshot_is_repaired_or_flagged(
    load, redis, monkeypatch, journal_events
):
    monkeypatch.setattr(redis_writer, "JOURNAL_EVENTS", journal_events)
    with load(redis.settings, **PARTS) as runtime:
        runtime.decide(login())
        redis.client.save()
        runtime.decide_many([login(), login()])
        redis.kill(), redis.start()
        until(lambda: values(runtime, "redis_rollbacks_total") == {"": 1})  # even while idle
        until(lambda: is_up(runtime))
        decision = runtime.decide(login())
    expected = ("block", (), 4) if journal_events else ("allow", INCOMPLETE, 2)
    assert (decision.action, decision.flags, stored_logins(redis)) == expected


def test_a_primary_that_became_a_replica_leads_to_the_new_primary(load, redis, tmp_path):
    with Redis(tmp_path) as successor, load(redis.settings, **PARTS) as runtime:
        runtime.decide(login())
        successor.follow(redis)
        successor.client.replicaof("NO", "ONE")
        runtime.decide(login())  # only the old primary gets this one
        redis.follow(successor)
        runtime.decide(login())
        until(lambda: stored_logins(successor) == 3)
        assert (runtime.decide(login()).flags, login_count(runtime)) == ((), 4)


@pytest.mark.parametrize("is_planned", [False, True], ids=["killed", "planned"])
def test_a_sentinel_failover_under_load_loses_no_event(load, tmp_path, is_planned):
    stop, decisions = threading.Event(), []

    def send():
        while not stop.wait(0.01):
            decisions.extend(runtime.decide_many([login(f"u{n}") for n in range(4)]))

    with Sentinel(tmp_path) as redis, load(redis.settings, **PARTS) as runtime:
        runtime.decide(login())
        until(lambda: stored_logins(redis.replica) == 1)
        with ThreadPoolExecutor(1) as pool:
            caller = pool.submit(send)
            try:
                until(lambda: len(decisions) > 100)
                if is_planned:
                    redis.sentinel.client.sentinel_failover("main")
                else:
                    redis.primary.kill()
                until(lambda: is_primary(redis.replica))
                promoted_with = stored_logins(redis.replica)
                until(lambda: stored_logins(redis.replica) > promoted_with + 100)
            finally:
                stop.set()
            caller.result()
        until(lambda: stored_logins(redis.replica) == 1 + len(decisions))
        assert not {"incomplete:logins[60m]", "missing:logins[60m]"} & {*decisions[-1].flags}


def test_a_cluster_shares_scores_and_counts_late_after_a_node_was_away(load, tmp_path):
    parts = PARTS | {"cache": {"bypass": "never"}}
    with Cluster(tmp_path) as cluster:
        with load(cluster.settings, **parts) as first:
            first.decide_many([login(f"u{n}", amount=n + 1) for n in range(60)])
        with load(cluster.settings, **parts) as second:
            repeated = second.decide_many([login(f"u{n}", amount=n + 1) for n in range(60)])
            assert set(repeated.sources) == {"exact"}
            cluster.nodes[1].client.save(), cluster.nodes[1].kill()
            assert second.decide_many([login(f"u{n}") for n in range(60)])[0].unknown_rules
            cluster.nodes[1].start()
            until(lambda: cluster.is_ready() and stored_logins(*cluster.nodes) == 180)
        assert all(stored_logins(node) for node in cluster.nodes)


def test_windows_that_release_5216ed1_stored_are_continued(load, redis):
    for key, stored in json.loads((SAMPLES / "redis-windows-format-1.json").read_text()).items():
        if key.endswith(":ids"):
            redis.client.hset(key, mapping={k: v.encode("latin-1") for k, v in stored.items()})
        else:
            redis.client.zadd(key, stored)
    with load(redis.settings | {"max_skew_seconds": 1e10}, **TIMED_PARTS) as runtime:
        retry = runtime.decide(login(event="old2", amount=30, at=1_700_000_002))
        fourth = runtime.decide(login(at=1_700_000_003))
        totals = runtime.explain(login(at=1_700_000_004)).inputs
    assert (retry.rules, fourth.rules, fourth.flags, totals["spent[1d]"]) == ((), ("many",), (), 62)


def test_a_call_that_races_close_is_refused_and_skips_no_rule(load, redis):
    runtime = load(redis.settings, **PARTS)
    pipeline = runtime._current()
    runtime.close()
    runtime._registry.current = pipeline  # as a caller that had already begun sees it
    with pytest.raises(Unavailable, match="closed"):
        runtime.decide(login())


@pytest.mark.parametrize("url", ["redis+sentinel://127.0.0.1:1", "redis+sentinel://127.0.0.1:1/0"])
def test_a_sentinel_url_needs_the_name_of_the_primary(bundle, url):
    with pytest.raises(BundleError, match="/NAME/0"):
        Runtime.load(bundle(), redis_url=url)
