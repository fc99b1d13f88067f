import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from laya_plugins import BundleError, InvalidInput, Runtime, Unavailable
from tests.bundles import AMOUNT, by_amount, feature, rule_only, spy
from tests.commands import run
from tests.core.monitor.test_metrics import values
from tests.core.serving.test_batcher import decide_concurrently
from tests.waiting import until
from tests.windows import window

RECORD_FEATURES = [AMOUNT, feature("event", "id"), feature("user", "id", optional=True)]
RECORD_FEATURES += [rule_only("failed", "bool", default=True)]
LOGINS = {"name": "logins", "type": "count", "by": "user", "id": "event", "when": "failed"}
SPENT = {"name": "spent", "type": "sum", "of": "amount", "by": ["user"], "id": "event"}
RULES = """
rule many { when: logins[60m] > 3  if_missing: match  then: force block }
rule dear { when: spent[1d] - spent[90s] > 500  if_missing: skip  then: add flag dear }
"""
PARTS = {"features": [*RECORD_FEATURES, LOGINS, SPENT], "rules": RULES}
TIMED_PARTS = PARTS | {
    "features": [
        *RECORD_FEATURES,
        rule_only("at", "time"),
        LOGINS | {"time": "at"},
        SPENT | {"time": "at"},
    ]
}

_ids = itertools.count()


def login(user="ann", **overrides):
    return {"amount": 1, "event": f"e{next(_ids)}", "user": user, **overrides}


def login_count(runtime, user="ann", **overrides):
    """Return how many logins have been counted for a user, without counting another."""
    return runtime.explain(login(user, failed=False, **overrides)).inputs["logins[60m]"]


@pytest.fixture(params=["memory", "redis"])
def settings(request):
    return request.getfixturevalue("redis").settings if request.param == "redis" else {}


def test_counts_include_the_record_in_row_order(load, settings):
    with load(settings, **PARTS) as runtime:
        records = [login(), login("bob"), login(failed=False), login(" ann "), login(), login()]
        assert runtime.decide_many(records).actions == ["allow"] * 5 + ["block"]
        assert (login_count(runtime), login_count(runtime, "bob")) == (4, 1)
        assert runtime.decide(login("cy")).action == "allow"
        unknown = runtime.decide(login(None))
    assert (unknown.action, "missing:logins[60m]" in unknown.flags) == ("block", True)


def test_a_retry_counts_once_and_gets_its_first_answer(load, settings):
    with load(settings, **PARTS) as runtime:
        records = [login() for _ in range(5)]
        first = runtime.decide_many([records[0], *records]).actions
        assert runtime.decide_many(records).actions == first[1:] == ["allow"] * 3 + ["block"] * 2
        assert login_count(runtime) == 5


def test_invalid_refused_shadow_and_explain_calls_never_count(load, bundle, settings):
    with load(settings | {"shadow_share": 1, "recheck_share": 1}, **PARTS) as runtime:
        runtime.roll_out(bundle(**PARTS, version="v2"))
        runtime.decide_many([login(amount="x"), login(event=None), login()], "keep")
        decide_concurrently(runtime, [[login(), login(amount="x")]])
        assert runtime.explain(login()).inputs["logins[60m]"] == 2
        until(lambda: runtime.stats()["rollout"]["compared"])
        assert runtime.stats()["rollout"]["disagreement"] == 0
        assert (login_count(runtime), values(runtime, "decision_consistency_ratio").get("", 1)) == (
            1,
            1,
        )


def test_a_window_slides_by_the_server_clock_and_survives_a_reload(load, bundle, settings):
    with load(settings, **PARTS) as runtime:
        now = time.time()
        for elapsed, amount, flags in (
            (0, 600, ()),
            (89, 1, ()),
            (91, 1, ("dear",)),
            (86_401, 1, ()),
        ):
            runtime.reload(bundle(**PARTS, version=str(elapsed)))
            runtime._current().windows.clock = lambda elapsed=elapsed: now + elapsed
            assert runtime.decide(login(amount=amount)).flags == flags


def test_a_window_can_use_the_time_in_the_record(load, settings):
    with load(settings | {"max_skew_seconds": 7200}, **TIMED_PARTS) as runtime:
        now = time.time()
        runtime.decide_many([login(at=now + shift) for shift in (-3700, 0, -100, 50)])
        assert [login_count(runtime, at=now + shift) for shift in (-3800, -101, -100, 60)] == [
            0,
            1,
            1,
            3,
        ]
        for shift, message in ((-7300, "behind"), (7300, "ahead of")):
            with pytest.raises(
                InvalidInput, match=f"field 'at' is .* s {message} .*max_skew_seconds"
            ):
                runtime.decide(login(at=now + shift))


def test_a_known_id_with_other_content_is_counted_and_flagged(load, settings):
    with load(settings, **PARTS) as runtime:
        first, larger = login(event="same", amount=1), login(event="same", amount=900)
        flags = [d.flags for d in runtime.decide_many([first, larger, larger, first])]
        assert flags == [(), ("reused_id",), ("reused_id",), ()]
        assert runtime.explain(login(amount=0)).inputs["spent[1d]"] == 901


def test_a_retry_is_recognised_after_a_reload_adds_a_field(load, bundle, settings):
    with load(settings, **PARTS) as runtime:
        runtime.decide(record := login(note="x"))
        features = [*PARTS["features"], rule_only("note", "text")]
        runtime.reload(bundle(**PARTS | {"features": features}))
        assert (runtime.decide(record).flags, login_count(runtime, note="y")) == ((), 1)


def test_a_key_has_no_limit_on_its_events(load, settings):
    rules = "rule hot { when: logins[60m] > 15000  if_missing: skip  then: force block }"
    with load(settings, **PARTS | {"rules": rules}) as runtime:
        actions = [
            a for _ in range(8) for a in runtime.decide_many([login() for _ in range(2000)]).actions
        ]
    assert (actions.index("block"), actions.count("block")) == (15_000, 1000)


def test_a_full_memory_store_evicts_the_oldest_and_flags_what_reaches_back(load, caplog):
    runtime, now = load({"max_window_events": 100}, **PARTS), time.time()
    runtime._current().windows.clock = lambda: now
    assert runtime.decide_many([login() for _ in range(100)])[-1].flags == ()
    now += 100
    runtime.decide_many([login() for _ in range(30)])
    explained = runtime.explain(login(failed=False))
    assert explained.flags == ("incomplete:logins[60m]", "incomplete:spent[1d]")
    assert (explained.inputs["logins[60m]"], values(runtime, "window_evictions_total")) == (
        100,
        {"": 30},
    )
    assert "max_window_events" in caplog.text


def test_expired_events_leave_memory_before_live_ones_are_evicted(load):
    features = [*RECORD_FEATURES, LOGINS, LOGINS | {"name": "alike", "by": "amount"}]
    rules = (
        "rule r { when: logins[60m] > 99 && alike[60s] > 99 if_missing: skip then: force block }"
    )
    runtime, now = load({"max_window_events": 30}, features=features, rules=rules), time.time()
    runtime._current().windows.clock = lambda: now
    runtime.decide(login())
    for number in range(200):
        now += 5
        runtime.decide(login(None, amount=number))
    assert (login_count(runtime), values(runtime, "window_evictions_total")) == (1, {"": 0})


def test_redis_drops_old_events_and_sets_expiry(load, redis):
    tables = [
        window(name, name, "user", id="event", time=None, of="amount")
        for name in ("max", "distinct")
    ]
    parts = PARTS | {"features": [*PARTS["features"], *tables], "onnx": by_amount(3)}
    with load(redis.settings | {"share_cache": False}, **parts) as runtime:
        for elapsed in (0, 1e5):
            runtime._current().windows.clock = lambda elapsed=elapsed: elapsed + 1
            runtime.decide_many([login(amount=elapsed + n) for n in range(300)])
    members, state = sorted(redis.client.keys("laya:window:*"))
    assert all(86_400 < redis.client.ttl(key) < 100_000 for key in (members, state))
    measures, ranked, log = 3, 1, 1
    assert redis.client.zcard(members) == 300 * (measures + ranked + log)
    assert redis.client.hlen(state) == 300 + 300 + 1, "answers, distinct values and the state"


def test_a_busy_key_on_redis_reads_only_what_enters_and_leaves(load, redis):
    tables = [
        window(name, name, "user", 500, id="event", of="amount")
        for name in ("sum", "min", "distinct")
    ]
    parts = {"features": [*TIMED_PARTS["features"], *tables], "onnx": by_amount(4)}
    with load(
        redis.settings | {"max_skew_seconds": 1e10, "share_cache": False}, **parts
    ) as runtime:
        runtime.decide_many([login(at=n, amount=n) for n in range(2000)])
        redis.client.config_set("slowlog-log-slower-than", 0), redis.client.slowlog_reset()
        runtime.decide(login(at=2000))
    assert 5 < redis.client.slowlog_len() < 40


@pytest.mark.parametrize("lost", [0, 1])
def test_half_of_a_key_that_redis_evicted_does_not_leave_stale_sums(load, redis, lost):
    with load(redis.settings, **PARTS) as runtime:
        runtime.decide(login(amount=70))
        redis.client.delete(sorted(redis.client.keys("laya:window:*"))[lost])
        runtime.decide(login())
        assert runtime.explain(login()).inputs["spent[1d]"] == 2


@pytest.mark.parametrize("is_closed", [True, False])
def test_a_restart_keeps_the_memory_store_and_a_crash_is_flagged(bundle, tmp_path, is_closed):
    folder, first = bundle(**PARTS), login()
    runtime = Runtime.load(folder, snapshot_dir=tmp_path / "saved")
    runtime.decide_many([first, login(), *(login(f"u{n}") for n in range(999))])
    if is_closed:
        runtime.close()
    else:
        runtime._registry._loader._window_snapshots.save(is_last=False)
        runtime.decide(login())
    with Runtime.load(folder, snapshot_dir=tmp_path / "saved") as restarted:
        flags = restarted.decide_many([first, login()])[1].flags
        assert (login_count(restarted), "incomplete:logins[60m]" in flags) == (3, not is_closed)


def test_a_damaged_snapshot_is_set_aside_and_flagged(load, tmp_path):
    (tmp_path / "payments.windows.npz").write_bytes(b"PK")
    with load({"snapshot_dir": tmp_path}, **PARTS) as runtime:
        assert "incomplete:logins[60m]" in runtime.decide(login()).flags
    assert (tmp_path / "payments.windows.npz.set-aside").read_bytes() == b"PK"


DECLINES = LOGINS | {
    "name": "declines",
    "when": "action == 'block'",
    "window": "1h",
    "model": False,
}
DECLINE_PARTS = {
    "features": [*RECORD_FEATURES, DECLINES],
    "rules": "rule locked { when: declines >= 2  if_missing: skip  then: force review }",
}


@pytest.mark.parametrize("batch_rows", [1, 3, 99])
def test_a_window_counts_final_actions_in_any_batch(load, settings, tmp_path, batch_rows):
    amounts = {"ann": [500, 1, 500, 1, 500], "bob": [1, 500, "x", 1, 1], None: [500] * 5}
    records = [login(user, amount=amounts[user][n]) for n in range(5) for user in amounts]
    records.insert(6, records[0])
    with load(settings | {"trace_dir": tmp_path / "trace"}, **DECLINE_PARTS) as runtime:
        parts = [records[n : n + batch_rows] for n in range(0, len(records), batch_rows)]
        actions = [a for part in parts for a in runtime.decide_many(part, "keep").actions]
        assert runtime.explain(login("ann")).inputs["declines"] == 2
    assert actions.pop(6) == "block", "the retry"
    assert actions[0::3] == ["block", "allow", "block", "review", "review"]
    assert actions[1::3] == ["allow", "block", None, "allow", "allow"]
    assert json.loads(run("audit", "verify", tmp_path / "trace", "--json").stdout)["passed"]


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_candidates_new_windows_count_all_the_traffic(load, bundle, settings, share):
    with load(settings | {"rollout": "canary", "canary_hold_seconds": 1e6}, **PARTS) as runtime:
        added = [
            DECLINES,
            window("top", "max", "user", id="event", time=None, seconds=999, model=False),
        ]
        runtime.roll_out(
            candidate := bundle(**PARTS | {"features": [*PARTS["features"], *added]}, version="v2")
        )
        runtime._registry._poll_task.stop()
        runtime._registry._sync_task.stop()
        runtime._registry.rollout.share = share
        decisions = runtime.decide_many([login(amount=amount) for amount in range(40, 0, -1)])
        assert {d.version for d in decisions} == ({"v1", "v2"} if share else {"v1"})
        assert decisions.actions == ["allow"] * 3 + ["block"] * 37
        runtime.roll_out(None)
        runtime.reload(candidate)
        inputs = runtime.explain(login(amount=0)).inputs
    assert (inputs["top"], inputs["declines"], inputs["logins[60m]"]) == (40, 37, 41)


def model_parts(**keys):
    """A model that blocks if the user's mean amount before this record is above 100."""
    mean = window("usual", "mean", "user", 3600, id="event", time=None, current=False, **keys)
    return {
        "features": [mean, *RECORD_FEATURES],
        "onnx": by_amount(2),
        "fallback_actions": ["review"],
    }


def test_the_model_reads_a_window_which_is_in_the_cache_key_and_the_trace(load, settings, tmp_path):
    parts = model_parts(default=0) | {"cache": {"bypass": "never"}}
    with load(settings | {"trace_dir": tmp_path / "trace"}, **parts) as runtime:
        decisions = [runtime.decide(login(user, amount=500)) for user in ("ann", "ann", "bob")]
        explained = runtime.explain(login())
    assert [(d.action, d.source, d.flags) for d in decisions] == [
        ("allow", "model", ()),
        ("block", "model", ()),
        ("allow", "exact", ()),
    ]
    assert (explained.action, explained.inputs["usual"]) == ("block", 500)
    report = json.loads(run("audit", "verify", tmp_path / "trace", "--json").stdout)
    assert report["decided_again"]["same"] == 3


def test_a_model_that_takes_no_gap_is_not_given_one(load):
    runtime = load(**model_parts(optional=False))
    calls = spy(runtime)
    decisions = runtime.decide_many([login(), login(), login(None)])
    assert [(d.source, d.flags) for d in decisions] == [
        ("fallback", ("missing:usual",)),
        ("model", ()),
        ("fallback", ("missing:usual",)),
    ]
    assert calls == [1]
    with pytest.raises(Unavailable, match="the model needs the window usual"):
        load(**model_parts(optional=False) | {"fallback_actions": []}).decide(login())


def test_a_counterfactual_replaces_a_record_that_was_already_counted(load, settings):
    rules = "rule limit { when: spent[1d] > 50  if_missing: skip  then: force review }"
    with load(settings, **PARTS | {"rules": rules}) as runtime:
        runtime.decide_many([login(amount=30), record := login(amount=25)])
        (change,) = runtime.explain(record).counterfactuals
    assert (change.feature, change.value, change.action) == ("amount", 20, "allow")


def test_a_sensitive_amount_is_not_revealed_by_its_windows(load, tmp_path):
    parts = model_parts(default=0)
    parts["features"][1] = AMOUNT | {"sensitive": True}
    with load({"trace_dir": tmp_path / "trace"}, **parts) as runtime:
        runtime.decide_many([login(amount=1234.5678), login()])
    text = "".join(path.read_text() for path in (tmp_path / "trace").glob("*.jsonl"))
    assert '"decision"' in text
    assert "1234.5678" not in text


def test_listing_a_value_keeps_its_totals(load, bundle):
    def parts(*values):
        country = rule_only("country", "category", values=list(values))
        return PARTS | {"features": [*RECORD_FEATURES, country, LOGINS | {"by": "country"}, SPENT]}

    with load(**parts("US")) as runtime:
        runtime.decide(login(country="de"))
        runtime.reload(bundle(**parts("US", "DE")))
        assert login_count(runtime, country="DE") == 1


def test_the_shared_cache_leaves_room_for_windows(load, redis, monkeypatch):
    monkeypatch.setattr("shared_core.system.redis_connection.PROBE_SECONDS", 0)
    load(redis.settings).close()  # Redis takes some memory for each command that it first sees
    redis.client.config_set("maxmemory", 2 * redis.client.info("memory")["used_memory"] + 500_000)
    with load(redis.settings, cache={"bypass": "never"}) as caching_runtime:
        for part in np.split(np.arange(40_000.0)[:, None], 200):
            caching_runtime.decide_many(part)
    with load(redis.settings, **PARTS) as runtime:
        assert (runtime.decide(login()).flags, login_count(runtime)) == ((), 1)
    assert 100 < len(redis.client.keys("laya:scores:*")) < 10_000


def test_threads_count_exactly(load, settings):
    with load(settings, **PARTS) as runtime, ThreadPoolExecutor(8) as pool:
        records = [login(f"u{n % 20}") for n in range(400)]
        actions = [decision.action for decision in pool.map(runtime.decide, records)]
    assert actions.count("allow") == 20 * 3


def test_while_redis_is_slow_or_down_if_missing_decides(load, redis, caplog):
    def is_counted():
        return not runtime.decide(login(f"u{next(_ids)}")).unknown_rules

    with load(redis.settings | {"redis_timeout_ms": 200, "share_cache": False}, **PARTS) as runtime:
        until(is_counted)
        with redis.paused():
            assert runtime.decide(login()).rules == ("many",)
            assert values(runtime, "redis_up") == {"": 0}
            failures = values(runtime, "redis_failures_total")
            assert not is_counted()
            assert values(runtime, "redis_failures_total") == failures, "Redis is not called again"
        until(is_counted)
        redis.kill()
        assert runtime.decide(login()).flags[0] == "missing:logins[60m]"
        redis.start()
        until(is_counted)
        assert values(runtime, "redis_up") == {"": 1}
    assert caplog.text.count("Redis is back") >= 2


def test_several_replicas_need_redis(bundle, redis):
    with pytest.raises(BundleError, match="set redis_url, or serve one replica"):
        Runtime.load(bundle(**PARTS), replicas=2)
    with pytest.raises(BundleError, match="set redis_url"):
        Runtime.load(bundle(), replicas=2).reload(bundle(**PARTS))
    Runtime.load(bundle(**PARTS), replicas=2, **redis.settings).close()
    with pytest.raises(BundleError, match="redis://HOST") as refusal:
        Runtime.load(bundle(), redis_url="http://:secret@127.0.0.1")
    with pytest.raises(BundleError, match="redis://HOST"):
        Runtime.load(bundle(), redis_url=f"{redis.url}?foo=1")
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("windowed", "rule", "message"),
    [
        ({"by": "usr"}, "", "`by` must name a feature .* did you mean 'user'"),
        ({"by": "event", "id": "user"}, "", "every record needs user"),
        ({"by": "event"}, "", "it cannot be in `by`"),
        ({"time": "amount"}, "", "`time` must name a feature of type time"),
        ({"when": "user == 'x'"}, "", "feature logins: its result is unknown"),
        (
            {"when": "logins[1s] > 1"},
            "logins[1s] > 1 if_missing: skip",
            "feature logins: unknown name",
        ),
        ({"type": "sum"}, "", "add the key `of`"),
        ({"of": "amount"}, "", "unknown key 'of'"),
        ({"window": "1 hour"}, "", "write a whole number of s, m, h or d"),
        ({"default": 0}, "", "a count of no records is 0"),
        ({"type": "mean", "of": "user"}, "", "`of` must name a feature of type number"),
        ({"when": "action == 'deny'"}, "", "names 'deny', which is not an action"),
        ({}, "logins > 3", r"read it as in logins\[60m\]"),
        ({}, "logins[60] > 3", "write a window as in"),
        ({}, "logins[60m] > 3", r"unknown when logins\[60m\] is missing"),
        ({}, "amount[60m] > 3", "unknown name"),
    ],
)
def test_an_invalid_window_fails_to_load_with_a_helpful_message(load, windowed, rule, message):
    rules = rule and f"rule r {{ when: {rule}  then: force block }}"
    with pytest.raises(BundleError, match=message):
        load(features=[*RECORD_FEATURES, LOGINS | windowed], rules=rules)
