import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from laya_plugins import BundleError, InvalidInput, Runtime
from shared_core.api.settings import Settings
from shared_core.stages.windows import redis_writer, store
from shared_core.stages.windows.redis_store import RedisStore
from shared_core.stages.windows.store import Event, MemoryStore
from shared_core.system.redis_connection import RedisConnection
from tests.bundles import AMOUNT, feature, rule_only
from tests.core.monitor.test_metrics import values
from tests.core.serving.test_batcher import decide_concurrently
from tests.waiting import until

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


def reference_totals(history, event, add_events):
    series_events = [e for e in history if e.series == event.series]
    original = next((e for e in series_events if e.id == event.id), None)
    if not original and event.has_server_time:
        event = event._replace(time=max([event.time, *(e.time for e in series_events)]))
    end_time = (original or event).time
    ordered = sorted(
        [*series_events, *[event] * (not original and bool(event.value))], key=lambda e: e.time
    )
    before = ordered[: ordered.index(original) + 1] if original else ordered
    history += [event] * (add_events and not original and bool(event.value))
    return [
        sum(e.value for e in before if end_time - span < e.time <= end_time) for span in event.spans
    ]


@contextlib.contextmanager
def store_on(redis):
    settings = Settings(**redis.settings)
    with (
        contextlib.closing(RedisConnection(settings)) as connection,
        contextlib.closing(RedisStore(connection, settings)) as redis_store,
    ):
        yield redis_store


def test_both_stores_agree_with_a_plain_reference(redis):
    step = st.tuples(
        *map(st.sampled_from, ("ab", "123456", range(12), [None, 1.0, -2.5], [True] * 3 + [False]))
    )

    @given(st.lists(step, max_size=25), st.booleans(), st.booleans())
    def check(steps, has_server_time, is_summed):
        redis.client.flushall()
        with store_on(redis) as redis_store:
            compare((MemoryStore(1000), redis_store), steps, has_server_time, is_summed)

    def compare(stores, steps, has_server_time, is_summed):
        history = []
        for series, id_, tick, value, add_events in steps:
            value = value if is_summed else value and 1.0
            event = Event(
                series, id_, 1.7e9 + tick / 10, has_server_time, value, is_summed, [0.25, 1], 99
            )
            expected = [reference_totals(history, event, add_events)]
            assert [backend.count([event], add_events) for backend in stores] == [expected] * 2

    check()


def test_memory_is_bounded(load, caplog, monkeypatch):
    monkeypatch.setattr(store, "MAX_EVENTS_PER_SERIES", 10)
    runtime = load({"max_window_events": 100}, **PARTS)
    runtime.decide_many([login(f"u{n}") for n in range(500)])
    runtime.decide_many([login() for _ in range(30)])
    assert (runtime._registry._loader._memory_store.events, login_count(runtime)) == (100, 10)
    assert values(runtime, "window_evictions_total") == {"": 920}
    assert "max_window_events" in caplog.text
    idle_store = MemoryStore(100, itertools.count(0, 60).__next__)
    for series in "abc":
        idle_store.count([Event(series, "1", 0, True, 1.0, False, [90], 90)], True)
    assert (idle_store.events, idle_store.evictions) == (1, 0)


def test_redis_drops_old_events_and_sets_expiry(load, redis):
    with load(redis.settings | {"share_cache": False}, **PARTS) as runtime:
        for elapsed in (0, 1e5):
            runtime._current().windows.clock = lambda elapsed=elapsed: elapsed + 1
            runtime.decide_many([login() for _ in range(300)])
    keys = redis.client.keys("laya:window:*")
    assert sorted(redis.client.ttl(key) > 3600 for key in keys) == [False, False, True, True]
    for key in keys:
        is_index = key.endswith(b"ids")
        members = redis.client.hkeys(key) if is_index else redis.client.zrange(key, 0, -1)
        assert len({*members} - {b"sequence", b"keep", b"slides"}) == 300


def test_a_long_sum_on_redis_slides_and_stays_exact(redis, monkeypatch):
    """Covers late records, retries, a full series, and huge values that swamp the small ones."""
    for module in (store, redis_writer):
        monkeypatch.setattr(module, "MAX_EVENTS_PER_SERIES", 700)
    random, events = Random(0), []
    redis_store = redis.enter_context(store_on(redis))
    for n in range(4000):
        value = random.choice([1e300, 1e18]) if n % 1500 == 9 else random.choice([0.1, 7, -2, None])
        event_time = n / (1 + n // 2000) + 1000 * (n // 2000) - random.choice([0, 0, 0, 5])
        events += [Event("a", str(n), event_time, False, value, True, [60, 900], 910)]
        events += [random.choice(events[-20:])] * (n % 50 == 0)
    expected = MemoryStore(10_000).count(events, True)
    np.testing.assert_allclose(redis_store.count(events, True), expected, 1e-12, 1e-12)
    redis.client.slowlog_reset(), redis.client.config_set("slowlog-log-slower-than", 0)
    redis_store.count([events[-1]._replace(id="next", time=events[-1].time + 1)], True)
    calls = [entry["command"].split() for entry in redis.client.slowlog_get(128)]
    ranks_read = [int(call[3]) - int(call[2]) + 1 for call in calls if call[0] == b"ZRANGE"]
    assert 0 < sum(ranks_read) < 20


def test_expired_series_are_dropped_before_live_ones_are_evicted():
    memory_store = MemoryStore(100, itertools.count(0, 5).__next__)
    card = Event("card", "1", 0, True, 1.0, False, [1e6], 1e6)
    memory_store.count([card], True)
    for n in range(200):
        memory_store.count([Event(f"ip{n}", "1", n, True, 1.0, False, [60], 60)], True)
    assert (memory_store.count([card._replace(id="2")], True), memory_store.evictions) == ([[2]], 0)


def test_a_canary_must_share_the_windows(load, bundle):
    with load({"rollout": "canary"}, **PARTS) as runtime:
        runtime.roll_out(bundle(**PARTS, version="v2"))
        changed = PARTS | {"features": [*RECORD_FEATURES, LOGINS | {"when": "!failed"}, SPENT]}
        with pytest.raises(BundleError, match="the window logins differs"):
            runtime.roll_out(bundle(**changed, version="v3"))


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
        ({"optional": True}, "", "unknown key 'optional'"),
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
