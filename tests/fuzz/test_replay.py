"""Replays the fuzzer's seeds, and inputs that once failed, through its targets."""

import functools
import json

import pytest

from laya_plugins import BundleError, LayaError
from shared_core.serving import dispatch
from shared_core.stages.cache import exact
from tests.bundles import AMOUNT, rule_only
from tests.fuzz import seeds
from tests.fuzz.targets import TARGETS

MILLION = 1_000_000
HEADER = b"-amount,at,id,other\n1,2026-01-31,t1,"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    open_target = functools.cache(lambda name: TARGETS[name].open(tmp_path_factory.mktemp(name)))
    return lambda name, data: open_target(name)(data)


@pytest.mark.parametrize("name", TARGETS)
def test_every_seed_gives_a_result(run, name):
    for seed in TARGETS[name].seeds:
        assert run(name, seed)


def test_an_error_that_a_server_would_hide_is_raised(run, monkeypatch):
    monkeypatch.setattr(dispatch, "execute", lambda requests: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run("tensors", seeds.REQUESTS[0])


REFUSED = {
    "surrogate in a flag": (
        "rules",
        rb'rule r { when: new then: add flag "\ud800" }',
        r"rules.laya:1: rule r: '\ud800' has half of a surrogate pair",
    ),
    "surrogate in a rule's name": (
        "rules",
        rb'rule "\udc80" { when: new then: add flag f }',
        r"rules.laya:1: '\udc80' has half of a surrogate pair",
    ),
    "empty window": (
        "rules",
        b"rule r { when: `uses[0s]` > 1 if_missing: skip then: force block }",
        "rule r: unknown name 'uses[0s]'",
    ),
    "endless window": (
        "rules",
        b"rule r { when: `uses[%sd]` > 1 if_missing: skip then: force block }" % (b"9" * 400),
        "rule r: unknown name 'uses[999",
    ),
    "deep feature": (
        "manifest",
        seeds.manifest(seeds.MODEL, b'name = "a%s"; type = "number"' % (b".a" * 1500)),
        "features[1].name has over 200 dots",
    ),
    "deep key": ("manifest", b"\na" + b".a" * 300 + b" = 1", "laya.toml:2: the key has over 200"),
    "deep table": ("manifest", b"[a" + b' . "a"' * 300 + b"]", "laya.toml:1: the key has over 200"),
    "huge number as a name": (
        "manifest",
        seeds.manifest(seeds.MODEL, b"name = 0x" + b"f" * 4000),
        "features[1]: add the key `type`",
    ),
    "huge seed": (
        "manifest",
        seeds.manifest(seeds.MODEL + b"[cache]; seed = 0x" + b"f" * 4000),
        "cache.seed: the number is too large",
    ),
    "huge number in JSON": (
        "files",
        b'-[{"amount": %s}]' % (b"9" * 5000),
        "line 1: not valid JSON (a number has too many digits)",
    ),
}


@pytest.mark.parametrize(("name", "data", "message"), REFUSED.values(), ids=REFUSED)
def test_a_finding_is_refused_with_its_place(run, name, data, message):
    with pytest.raises(LayaError) as raised:
        run(name, data)
    assert message in str(raised.value)


def test_a_cache_that_does_not_fit_in_memory_is_refused(run, monkeypatch):
    def allocate(*arguments):
        raise MemoryError

    monkeypatch.setattr(exact, "ExactCache", allocate)
    with pytest.raises(BundleError, match="cache: it does not fit in memory; lower size"):
        run("manifest", seeds.manifest(seeds.MODEL + b"[cache]; size = 1073741824"))


@pytest.mark.parametrize("value", [2**63, -(2**63) - 1, 2**64])
def test_a_category_may_list_integers_past_64_bits(load, value):
    runtime = load(
        features=[AMOUNT, rule_only("code", "category", values=[0, value])],
        rules=f"rule r {{ when: code == {value} then: force review }}",
    )
    records = [{"amount": 1, "code": code} for code in (value, str(value), 0, value + 1)]
    for form in (records, [json.dumps(record).encode() for record in records]):
        batch = runtime._current().parser.records(form)
        assert batch.values[:, 1].tolist() == [1, 1, 0, -1]
    assert runtime.decide_many(records).actions == ["review", "review", "allow", "allow"]


# A regular expression once took time in the square of each run's length: here, minutes or hours.
LONG_RUNS = {
    "letters before a byte that is not UTF-8": (
        "files",
        HEADER + b"x" * 250_000 + " Müller Straße café".encode("cp1252"),
    ),
    "spaces after a quote": ("files", HEADER + b'"\n""' + b" " * MILLION + b'x"'),
    "spaces in a list's entry": ("rules", seeds.RULES[0] + b"a" + b" " * MILLION + b"b#"),
}


@pytest.mark.parametrize(("name", "data"), LONG_RUNS.values(), ids=LONG_RUNS)
def test_a_long_run_of_one_character_is_read(run, name, data):
    expected = ["block"] if name == "files" else run(name, seeds.RULES[0])
    assert run(name, data) == expected
