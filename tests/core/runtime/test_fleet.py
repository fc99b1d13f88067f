"""One rollout for several runtimes, through a real Redis. The tests take each step by hand."""

import contextlib
import json

import pytest

from laya_plugins import BundleError, InvalidInput, Runtime, Unavailable
from shared_core.api.settings import Settings
from shared_core.runtime import registry
from shared_core.runtime.rollouts import coordinator, fleet
from tests.bundles import AMOUNT, SAMPLES, feature, linear
from tests.commands import report, run
from tests.core.stages.test_windows import PARTS, login
from tests.redis_server import Cluster
from tests.waiting import until
from tests.windows import window

USERS = {"features": [AMOUNT, feature("user", "id")]}
TRAFFIC = [{"amount": n * 7 % 200, "user": n} for n in range(200)]
BAD = {"onnx": linear([[0, 0.05]], [0, -2])}
CANARY = {"rollout": "canary", "canary_steps": [0.2, 0.5], "canary_hold_seconds": 0}
CANARY |= {"shadow_share": 1, "max_candidate_slowdown": 1e9}


@pytest.fixture(autouse=True)
def by_hand(monkeypatch):
    monkeypatch.setattr(registry.BundleRegistry, "_poll_if_needed", lambda _: None)
    monkeypatch.setattr(registry, "SYNC_SECONDS", 1e6)
    monkeypatch.setattr(coordinator, "SETTLE_SECONDS", 0)
    monkeypatch.setattr("laya_plugins.cli.rollout.FOLLOW_SECONDS", 0)
    monkeypatch.setattr(fleet, "SILENT_SECONDS", 1e6)


@pytest.fixture
def folders(bundle):
    return bundle(**USERS), bundle(version="v2", **USERS), bundle(version="v3", **USERS | BAD)


@pytest.fixture
def start(folders, redis, monkeypatch):
    """Starts a replica of v1, by default with the good candidate."""
    monkeypatch.setenv("LAYA_PLUGINS_REDIS_URL", redis.url)
    with contextlib.ExitStack() as stack:
        yield lambda candidate=folders[1], served=folders[0], **settings: stack.enter_context(
            Runtime.load(served, candidate=candidate, **redis.settings | CANARY | settings)
        )


def send(runtime, requests=20):
    for first in range(0, 10 * requests, 10):
        runtime.decide_many(TRAFFIC[first : first + 10])
    runtime._registry.poll()


def sync(*runtimes):
    for runtime in runtimes:
        runtime._registry.sync()


def rollout(runtime):
    return runtime.stats()["rollout"]


def on_candidate(runtime):
    return {user for user, d in enumerate(runtime.decide_many(TRAFFIC)) if d.version != "v1"}


def back(runtime):
    until(lambda: runtime._registry._loader.redis.is_up)
    sync(runtime)


def test_replicas_pool_their_comparisons_and_step_together(start):
    a, b, idle = start(), start(), start()
    for share in (0.2, 0.5, 1):
        send(a, 10)
        assert rollout(a)["share"] < share
        assert rollout(a)["waiting_for"] == "more comparisons"
        send(b, 10)
        sync(a, idle)
        assert [rollout(runtime)["share"] for runtime in (a, b, idle)] == [share] * 3
        assert len(on_candidate(idle)) == pytest.approx(200 * share, abs=25)
    assert [runtime.version for runtime in (a, b, idle)] == ["v2"] * 3
    assert (rollout(idle)["compared"], rollout(idle)["replicas"]) == (600, 3)


def test_a_step_needs_twenty_timings(start):
    runtime = start()
    for _ in range(19):
        runtime.decide_many(TRAFFIC)
    runtime._registry.poll()
    assert (rollout(runtime)["compared"], rollout(runtime)["share"]) == (19 * 64, 0)
    send(runtime, 1)
    assert rollout(runtime)["share"] == 0.2


def test_no_step_is_taken_until_every_replica_has_the_candidate(start, folders):
    a, late, shadow = start(), start(None), start(rollout="shadow")
    send(a)
    assert rollout(a)["waiting_for"].endswith("to load the same bundle and candidate")
    with pytest.raises(InvalidInput, match="until every replica has loaded it"):
        a.control_rollout("promote")
    late.roll_out(folders[1])
    assert rollout(late)["waiting_for"].startswith("the setting rollout to be canary on")
    assert not on_candidate(a)
    shadow.close()
    sync(a, late)
    assert on_candidate(a) == on_candidate(late) != set()
    assert not on_candidate(start(rollout="shadow"))


def test_a_replica_that_has_died_is_not_waited_for(start, redis):
    a, dead = start(), start(None)
    send(a)
    redis.client.hset("laya:rollout:1:payments", f"seen {dead._registry._coordinator._name}", 1)
    sync(a)
    assert rollout(a)["share"] == 0.2


def test_a_replica_that_joins_or_restarts_takes_up_the_state(start, caplog):
    send(a := start())
    users = on_candidate(a)
    a.close()
    b = start()
    assert on_candidate(b) == users != set()
    b.control_rollout("promote")
    with start() as joined:
        assert joined.version == "v2"
    b.roll_out(None)
    assert start(None).version == "v1"
    assert "the other replicas have promoted version v2, and this one still" in caplog.text


def test_a_rolled_back_candidate_stays_out(start, folders, bundle):
    a, b = start(folders[2]), start(folders[2])
    send(a)
    sync(b)
    assert rollout(b)["reason"].startswith("disagreement")
    a.close()
    b.close()
    for served in (folders[0], bundle(**USERS, rules="# edited", fallback_actions=["allow"])):
        runtime = start(folders[2], served)
        assert (rollout(runtime)["state"], on_candidate(runtime)) == ("rolled back", set())


def test_an_operator_pauses_promotes_and_rolls_back(start, folders):
    a, b = start(), start()
    send(a)
    assert report("rollout", "pause", folders[0])["rollouts"][0]["paused"]
    send(a)
    assert (rollout(a)["share"], rollout(a)["waiting_for"]) == (0.2, "an operator to resume it")
    sync(a, b, b)
    assert "an operator to resume it" in run("rollout", "status", folders[0]).stdout
    report("rollout", "resume", folders[0])
    sync(a)
    assert rollout(a)["share"] == 0.5
    report("rollout", "promote", folders[0])
    sync(a, b)
    assert (a.version, b.version) == ("v2", "v2")
    report("rollout", "rollback", folders[0], "--reason", "complaints")
    sync(a, b, a, b)
    assert (on_candidate(a), on_candidate(b), start().version) == (set(), set(), "v1")
    assert rollout(b)["reason"] == "by an operator: complaints"
    status = report("rollout", "status", folders[0])
    assert (status["rollouts"], status["rolled_back"][0]["version"]) == ([], "v2")
    assert [replica["serving"] for replica in status["replicas"]] == ["v1"] * 3
    with pytest.raises(InvalidInput, match="no running replica has a candidate"):
        a.control_rollout("promote")


def test_an_operator_is_told_of_replicas_that_cannot_go_back(start, folders):
    start().control_rollout("promote")
    start(None, folders[1])
    result = run("rollout", "rollback", folders[0])
    assert (result.exit_code, "put the old bundle there" in result.stderr) == (1, True)


def test_a_replica_with_another_bundle_cannot_undo_the_others_rollout(start, bundle):
    (promoted := start()).control_rollout("promote")
    send(stale := start(served=bundle(version="v0", **USERS | BAD)))
    sync(promoted)
    assert (promoted.version, rollout(stale)["state"], rollout(stale)["share"]) == (
        "v2",
        "canary",
        0,
    )


def test_a_rollback_that_a_failover_loses_is_written_again(start, redis):
    a, b = start(), start()
    before = redis.client.hgetall(key := "laya:rollout:1:payments")
    a.control_rollout("rollback")
    redis.client.hset(key, mapping=before)
    send(b)
    assert rollout(b)["share"] == 0.2
    sync(a, b)
    assert rollout(b)["state"] == "rolled back"


def test_a_reload_under_another_name_leaves_the_fleet(start, bundle):
    a, renamed = start(), start(None)
    renamed.reload(bundle(name="other"))
    send(a)
    assert rollout(a)["share"] == 0.2


def test_a_paused_canary_is_still_rolled_back(start, folders):
    (runtime := start(folders[2])).control_rollout("pause")
    send(runtime)
    assert rollout(runtime)["state"] == "rolled back"


def test_nothing_advances_without_redis_and_lost_state_is_restored(start, redis):
    a, b = start(), start()
    send(a)
    sync(b)
    redis.kill()
    for _ in range(3):
        send(a)
    assert (rollout(a)["share"], rollout(a)["waiting_for"]) == (0.2, "Redis")
    with pytest.raises(Unavailable, match="Redis cannot be reached"):
        a.control_rollout("promote")
    sync(b)
    redis.start()  # it is empty
    back(b)
    assert rollout(start())["share"] == 0.2
    back(a)
    assert rollout(a)["share"] == 0.5


def test_after_an_outage_a_step_waits_for_the_others_to_report(start, redis, monkeypatch):
    runtime = start()
    redis.kill()
    send(runtime)
    monkeypatch.setattr(coordinator, "SETTLE_SECONDS", 1e6)
    redis.start()
    back(runtime)
    assert rollout(runtime)["waiting_for"] == "the other replicas to report"


def test_a_canary_that_turns_bad_without_redis_loses_its_traffic(start, redis, bundle):
    picky = bundle(version="v2", features=[AMOUNT | {"max": 500}, feature("user", "id")])
    a, b = start(picky), start(picky)
    send(a)
    redis.kill()
    a.decide_many([{"amount": 900, "user": n} for n in range(64)], "keep")
    a._registry.poll()
    assert not on_candidate(a)
    sync(b)
    redis.start()
    back(a)
    back(b)
    assert rollout(b)["state"] == "rolled back"


def test_an_abandoned_rollout_is_forgotten(start, folders, redis, monkeypatch):
    send(runtime := start())
    runtime.roll_out(folders[2])
    send(runtime)
    for field in redis.client.hkeys(key := "laya:rollout:1:payments"):
        if field.startswith(b"seen"):
            redis.client.hset(key, field, 1)
    monkeypatch.setattr(coordinator, "ABANDONED_SECONDS", -1)
    sync(runtime)
    assert sorted(field.split()[0] for field in redis.client.hkeys(key)) == [
        b"progress",
        b"replica",
        b"seen",
    ]
    runtime.roll_out(folders[1])
    assert rollout(runtime)["share"] == 0


def test_one_process_can_roll_back_a_promotion_with_whole_windows(bundle):
    old = PARTS | {
        "features": [
            *PARTS["features"],
            window("top", "max", "user", id="event", time=None, seconds=999, model=False),
        ]
    }
    with Runtime.load(bundle(**old), candidate=bundle(version="v2", **PARTS)) as runtime:
        runtime.control_rollout("promote")
        assert runtime.decide(login(amount=77)).version == "v2"
        runtime.control_rollout("rollback")
        explanation = runtime.explain(login(amount=1))
    assert (explanation.version, explanation.inputs["top"]) == ("v1", 77)


def test_a_cluster_holds_the_rollout_and_the_lists(bundle, tmp_path):
    rule = "rule r { when: user in @banned then: force review }"
    parts = USERS | {"rules": rule, "live_lists": ["banned"], "files": {"lists/banned.txt": ""}}
    folder, settings = bundle(**parts), CANARY | {"candidate": bundle(version="v2", **parts)}
    with (
        Cluster(tmp_path) as cluster,
        Runtime.load(folder, **settings | cluster.settings) as a,
        Runtime.load(folder, **settings | cluster.settings) as b,
    ):
        send(a)
        a.add_to_list("banned", 0)
        sync(b)
        assert rollout(b)["share"] == 0.2
        until(lambda: b.decide(TRAFFIC[0]).action == "review")


def test_the_acl_in_the_docs_is_enough(start, redis):
    rules = "~laya:* +@scripting +@read +@write +@connection +info"
    assert f"`{rules}`" in (SAMPLES.parents[1] / "docs/redis.md").read_text()
    redis.client.execute_command("ACL", "SETUSER", "laya", "on", ">secret", *rules.split())
    send(runtime := start(redis_url=redis.url.replace("//", "//laya:secret@")))
    assert (rollout(runtime)["share"], runtime._registry._loader.redis.failures) == (0.2, 0)


def test_the_commands_need_redis(folders):
    assert isinstance(error := run("rollout", "pause", folders[0]).exception, BundleError)
    assert "set LAYA_PLUGINS_REDIS_URL" in str(error)


def test_format_1_is_read(start, folders, redis):
    text = (SAMPLES / "redis-rollout-format-1.json").read_text()
    for name, folder in zip(("OLD", "GOOD", "BAD"), folders, strict=True):
        text = text.replace(name, Runtime(folder, Settings()).digest)
    fields = json.loads(text)
    redis.client.hset("laya:rollout:1:payments", mapping=fields)
    assert (rollout(runtime := start())["share"], rollout(runtime)["compared"]) == (0.2, 200)
    assert rollout(start(folders[2]))["state"] == "rolled back"
