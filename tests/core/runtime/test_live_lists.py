"""Live lists. The truth is a bundle that has the same entries in its list's file."""

import json
import time

import numpy as np
import pytest

from laya_plugins import BundleError, InvalidInput, Runtime, Unavailable
from shared_core.runtime.lists import changes, live_lists
from tests.bundles import AMOUNT, SAMPLES, essence, feature, rule_only
from tests.commands import report, run
from tests.core.stages.test_windows import PARTS
from tests.waiting import until
from tests.windows import window

CARDS = {
    "features": [AMOUNT, feature("card", "id")],
    "rules": "rule stolen { when: card in @stolen then: force block }",
    "live_lists": ["stolen"],
    "files": {"lists/stolen.txt": "in-file\n"},
}
KEY = "laya:lists:1:payments"


@pytest.fixture(autouse=True)
def by_hand(monkeypatch):
    monkeypatch.setattr(live_lists, "POLL_SECONDS", 1e6)


def blocked(runtime, cards="abcd"):
    decisions = runtime.decide_many([{"amount": 1, "card": card} for card in cards])
    return "".join(card for card, d in zip(cards, decisions, strict=True) if d.action == "block")


def poll(runtime, seconds_ahead=0):
    """Take one background step, with a clock that is some seconds ahead."""
    loader = runtime._registry._loader
    until(lambda: not loader.redis or loader.redis.is_up)
    (lists := loader.live_lists["payments"]).clock = lambda: time.time() + seconds_ahead
    lists.poll()
    return runtime


@pytest.mark.parametrize("if_missing", ["skip", "match"])
@pytest.mark.parametrize("negation", ["", "!"])
@pytest.mark.parametrize(
    ("kind", "test", "in_file", "live", "values"),
    [
        ("id", "x in @l", "7", ["8", "Ab"], [7, 8, 8.0, "8", "Ab", "ab", 9]),
        ("category", "x in @l", "de", ["FR"], ["DE", "fr", "es"]),
        ("number", "x in @l", "1.5", ["2", "1e3"], [1.5, 2, 1000, 3]),
        (
            "ip",
            "x in @l",
            "10.0.0.1",
            ["192.0.2.0/24", "::1"],
            ["10.0.0.1", "192.0.2.9", "::1", "::2"],
        ),
        ("text", "lower(x) in @l", "a", ["Mal@X.org"], ["A", "mal@x.ORG", "b"]),
        ("text", "has_word(x, @l)", "win", ["free gift"], ["WIN!", "a Free  gift", "freegift"]),
        ("text", "contains_any(x, @l)", "abc", ["中奖"], ["xabcx", "你中奖了", "ab"]),
        ("text", "matches(x, @l)", "^a$", [r"\d{3}"], ["a", "x123", "12"]),
    ],
)
def test_a_live_entry_acts_as_one_in_the_file(
    load, kind, test, in_file, live, values, negation, if_missing
):
    when = f"when: {negation}({test}) if_missing: {if_missing}"
    rules = f"rule r {{ {when} then: add flag hit }} gate g {{ {when} then: action review }}"
    parts = {"features": [AMOUNT, rule_only("x", kind, optional=True)], "rules": rules}
    runtime = load(**parts, live_lists=["l"], files={"lists/l.txt": in_file})
    records = [{"amount": 1, "x": value} for value in [*values, None]]
    for entries, change in [(live, runtime.add_to_list), ([], runtime.remove_from_list)]:
        change("l", live)
        truth = load(**parts, files={"lists/l.txt": "\n".join([in_file, *entries])})
        expected = [essence(d) | {"digest": ""} for d in truth.decide_many(records)]
        assert len({decision["action"] for decision in expected}) == 2
        for decisions in (runtime.decide_many(records), map(runtime.decide, records)):
            assert [essence(d) | {"digest": ""} for d in decisions] == expected


def test_arrays_are_matched_too(load):
    rules = "rule r { when: amount in @l then: force review }"
    runtime = load(rules=rules, live_lists=["l"], files={"lists/l.txt": ""})
    runtime.add_to_list("l", 2)
    for dtype in (np.float32, np.float64):
        assert runtime.decide_many(np.array([[1], [2]], dtype)).actions == ["allow", "review"]
    assert runtime.decide(np.array([2.0])).action == "review"


def test_entries_expire_and_outlive_a_reload(bundle):
    runtime = Runtime.load(bundle(**CARDS))
    runtime.add_to_list("stolen", ["a", "b"], expires_in=1000, reason="reported")
    runtime.add_to_list("@stolen", ["b", "c"])
    runtime.reload(bundle(version="v2", **CARDS))
    assert blocked(poll(runtime, 500)) == "abc"
    assert [
        (e["entry"], e["reason"], bool(e["expires"])) for e in runtime.list_entries("stolen")
    ] == [
        ("a", "reported", True),
        ("b", "", False),
        ("c", "", False),
    ]
    assert blocked(poll(runtime, 1001)) == "bc"
    assert runtime.stats()["metrics"]["laya_live_list_entries"] == [{"list": "stolen", "value": 2}]


def test_a_reload_cannot_drop_live_entries_unnoticed(bundle):
    runtime, unmarked = Runtime.load(bundle(**CARDS)), bundle(**CARDS | {"live_lists": []})
    runtime.add_to_list("stolen", "a")
    with pytest.raises(BundleError, match="has live entries, which this bundle would ignore"):
        runtime.reload(unmarked)
    assert blocked(runtime) == "a"
    runtime.remove_from_list("stolen", "a")
    runtime.reload(unmarked)


def test_a_change_that_is_interrupted_is_applied_by_the_next_step(bundle, redis, monkeypatch):
    """A fork in the middle of a change leaves its child in the same state."""
    with Runtime.load(bundle(**CARDS), **redis.settings) as runtime:
        with monkeypatch.context() as patch:
            patch.setattr(runtime._current().live, "use", lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                runtime.add_to_list("stolen", "a")
        assert blocked(poll(runtime)) == "a"


def test_entries_bind_the_candidate_too(bundle):
    runtime = Runtime.load(bundle(**CARDS), candidate=bundle(version="v2", **CARDS))
    runtime._registry._poll_task.stop()
    runtime._registry.rollout.share = 0.5
    runtime.add_to_list("stolen", range(40))
    decisions = runtime.decide_many([{"amount": 1, "card": card} for card in range(40)])
    assert {(d.version, d.action) for d in decisions} == {("v1", "block"), ("v2", "block")}
    with pytest.raises(BundleError, match="add it to the candidate's live_lists"):
        runtime.roll_out(bundle(version="v3", **CARDS | {"live_lists": []}))


def test_the_operator_is_told_of_entries_that_a_candidate_lacks(bundle, caplog):
    runtime = Runtime.load(bundle(**CARDS), candidate=bundle(version="v2", **CARDS))
    assert runtime.stats()["rollout"]["warning"] is None
    runtime.reload(bundle(**CARDS | {"files": {"lists/stolen.txt": "in-file\nnew"}}))
    warning = "it lacks 1 of the entries in the file of @stolen"
    assert (runtime.stats()["rollout"]["warning"], warning in caplog.text) == (warning, True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: r.add_to_list("stolem", "a"), "did you mean 'stolen'"),
        (lambda r: r.add_to_list("stolen", ["a", "b\u200b"]), "no line break or invisible"),
        (lambda r: r.add_to_list("stolen", ["a", " "]), "1 to 1,000 characters"),
        (lambda r: r.add_to_list("stolen", ["a", None]), "neither text nor a number"),
        (lambda r: r.add_to_list("stolen", "a  # fraud"), "give that as the reason"),
        (lambda r: r.add_to_list("stolen", "a", expires_in=0), "more than 0"),
        (
            lambda r: r.add_to_list("nets", ["10.0.0.1", "10.0.0.300"]),
            "'10.0.0.300' in @nets: expected an address",
        ),
        (lambda r: r.remove_from_list("stolen", "in-file"), "so change the bundle"),
        (lambda r: r.remove_from_list("stolen", "a"), "not a live entry"),
    ],
)
def test_a_mistake_changes_nothing(load, call, message):
    runtime = load(
        features=[*CARDS["features"], rule_only("source", "ip", optional=True)],
        rules=CARDS["rules"]
        + " rule n { when: source in @nets if_missing: skip then: force block }",
        live_lists=["stolen", "nets"],
        files=CARDS["files"] | {"lists/nets.txt": ""},
    )
    with pytest.raises(InvalidInput, match=message):
        call(runtime)
    assert runtime.list_entries("stolen") == runtime.list_entries("nets") == []


def test_what_cannot_be_live_is_refused(load):
    files = {"lists/l.txt": "", "lists/l.csv": "key,value\n1,2"}
    live = {"live_lists": ["l"], "files": files}
    with pytest.raises(BundleError, match="a table cannot be live"):
        load(
            rules="rule r { when: lookup(@l, amount) > 1 if_missing: skip then: force block }",
            **live,
        )
    rules = 'rule s { when: amount > 1 then: set tier = "a" }'
    rules += " rule r { when: tier in @l then: force block }"
    with pytest.raises(BundleError, match="test a live list against a feature"):
        load(rules=rules, **live)
    counted = window(
        "listed",
        "count",
        "user",
        id="event",
        time=None,
        when="user in @l",
        if_missing="skip",
        model=False,
    )
    with pytest.raises(BundleError, match="`backfill` could not repeat"):
        load(**PARTS | live | {"features": [*PARTS["features"], counted]})


def test_the_rule_tools_know_that_an_empty_live_list_can_match(bundle, tmp_path):
    folder = bundle(**CARDS | {"files": {"lists/stolen.txt": ""}})
    assert report("check", folder)["passed"]
    assert "live entry: card in @stolen" in run("rules", "graph", folder).stdout
    (sentences := tmp_path / "policy.txt").write_text("If card is in stolen, review.")
    assert "card in @stolen" in run("rules", "from-text", folder, sentences).stdout


def test_commands_change_every_replica(bundle, redis, monkeypatch):
    monkeypatch.setenv("LAYA_PLUGINS_REDIS_URL", redis.url)
    folder = bundle(**CARDS)
    assert "no replica of payments" in run("lists", "add", folder, "stolen", "a").stderr
    with Runtime.load(folder, **redis.settings) as runtime:
        assert blocked(runtime) == "a"
        added = report(
            "lists", "add", folder, "stolen", "b", "c", "--expires-in", "1h", "--reason", "x"
        )
        report("lists", "remove", folder, "stolen", "a")
        assert (added, blocked(poll(runtime))) == ({"live_entries": 3, "replicas": 1}, "bc")
        shown = report("lists", "show", folder, "stolen")["entries"]
        assert [(entry["entry"], entry["reason"]) for entry in shown] == [("b", "x"), ("c", "x")]
        assert blocked(poll(runtime, 3601)) == ""
        redis.client.config_resetstat()
        runtime.decide({"amount": 1, "card": "in-file"})
        assert "cmdstat_xrange" not in redis.client.info("commandstats")


def test_entries_hold_without_redis_and_are_written_again_if_it_loses_them(bundle, redis):
    folder = bundle(**CARDS)
    with Runtime.load(folder, **redis.settings) as a, Runtime.load(folder, **redis.settings) as b:
        a.add_to_list("stolen", ["a", "b"])
        poll(b)
        a.remove_from_list("stolen", "b")
        redis.kill()
        with pytest.raises(Unavailable, match="may be unchanged"):
            a.add_to_list("stolen", "c")
        assert (blocked(a), a.decide({"amount": 1, "card": "d"}).flags) == ("a", ())
        with Runtime.load(folder, **redis.settings) as new:
            assert new.decide({"amount": 1, "card": "a"}).flags == ("incomplete:@stolen",)
            redis.start()  # it is empty
            poll(new).add_to_list("stolen", "d")
            for runtime in (b, a, b, new):  # `b` never saw the removal, and writes first
                poll(runtime)
            assert [blocked(runtime) for runtime in (a, b, new)] == ["ad"] * 3
            assert new.decide({"amount": 1, "card": "a"}).flags == ()


def test_old_changes_are_deleted_and_do_not_come_back(bundle, redis, monkeypatch):
    monkeypatch.setattr(changes, "PAGE_ITEMS", 2)
    folder, days = bundle(**CARDS), 2 * 86_400
    with (
        Runtime.load(folder, **redis.settings) as a,
        Runtime.load(folder, **redis.settings) as away,
    ):
        a.add_to_list("stolen", ["a", "b"])
        poll(away)
        a.remove_from_list("stolen", "b")
        a.add_to_list("stolen", "c", expires_in=60)
        a.add_to_list("stolen", ["a", "d"])
        poll(a, days)
        assert redis.client.xlen(KEY) == 2
        assert [blocked(poll(runtime, days)) for runtime in (away, a)] == ["ad"] * 2


def test_an_entry_that_a_version_cannot_read_is_skipped(bundle, redis, caplog):
    as_number = CARDS | {"features": [AMOUNT, rule_only("card")], "files": {"lists/stolen.txt": ""}}
    with Runtime.load(bundle(**CARDS), **redis.settings) as runtime:
        runtime.add_to_list("stolen", ["1", "a", "2"])
        runtime.reload(bundle(**as_number))
        assert blocked(runtime, "123") == "12"
    assert "has 'a', which is skipped" in caplog.text


def test_an_audit_repeats_decisions_across_changes(bundle, tmp_path):
    with Runtime.load(bundle(**CARDS), trace_dir=(trace := tmp_path / "trace")) as runtime:
        seen = [blocked(runtime)]
        runtime.add_to_list("stolen", ["a", "b"], expires_in=1000, reason="reported")
        seen.append(blocked(runtime))
        runtime.remove_from_list("stolen", "a", reason="found")
        seen += [blocked(runtime), blocked(poll(runtime, 1001))]
    assert seen == ["", "ab", "b", ""]
    verified = report("audit", "verify", trace, "--sealed")
    assert (verified["decided_again"]["same"], verified["list_changes"]) == (16, 4)
    lines = [json.loads(line) for line in run("audit", "find", trace, "a").stdout.splitlines()]
    assert [line.get("live") for line in lines[:4]] == [None, ["card in @stolen"], None, None]
    assert [(line["change"], line["reason"]) for line in lines[4:]] == [
        ("added", "reported"),
        ("removed", "found"),
    ]


def test_a_sensitive_features_entries_are_not_traced_in_clear(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("LAYA_PLUGINS_TRACE_KEY", "k" * 16)
    parts = CARDS | {"features": [AMOUNT, feature("card", "id", sensitive=True)]}
    with Runtime.load(bundle(**parts), trace_dir=(trace := tmp_path / "trace")) as runtime:
        runtime.add_to_list("stolen", "4111-secret")
    assert "4111-secret" not in next(trace.glob("trace-*")).read_text()
    assert json.loads(run("audit", "find", trace, "4111-secret").stdout)["change"] == "added"


def test_format_1_is_read(bundle, redis):
    for item_id, change in json.loads((SAMPLES / "redis-lists-format-1.json").read_text()).items():
        redis.client.xadd(KEY, {"change": change}, item_id)
    with Runtime.load(bundle(**CARDS), **redis.settings) as runtime:
        assert (blocked(runtime), runtime.list_entries("stolen")[0]["reason"]) == ("a", "reported")
