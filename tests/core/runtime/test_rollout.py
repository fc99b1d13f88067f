"""Watched folders, shadows and canaries. The tests poll by hand, with the background task off."""

import gc
import itertools
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from laya_plugins import BundleError, InvalidInput, Runtime
from shared_core.runtime import folder_watch, loader, registry
from shared_core.runtime.rollouts import analysis
from tests.bundles import AMOUNT, constant, feature, fragile, linear, rung, write

RULE = "rule r { when: amount > 500 then: force block }"
USERS = {"features": [AMOUNT, feature("user", "id")]}
TRAFFIC = [{"amount": n % 200, "user": n} for n in range(1000)]


@pytest.fixture(autouse=True)
def no_background(monkeypatch):
    monkeypatch.setattr(registry.BundleRegistry, "_poll_if_needed", lambda _: None)


def poll(runtime, times=folder_watch.STABLE_POLLS + 1):
    for _ in range(times):
        runtime._registry.poll()
    return runtime.version


def test_a_folder_is_reloaded_once_it_stops_changing(bundle):
    runtime = Runtime.load(folder := bundle(), watch=True)
    for version in ("v2", "v3.0", "v4.00"):
        write(folder, version=version)
        assert poll(runtime, folder_watch.STABLE_POLLS - 1) == "v1"
    assert poll(runtime) == "v4.00"
    (folder / ".laya.toml.swp").write_text("draft")
    poll(runtime)
    assert runtime.stats()["reloads"] == 1


def test_changing_a_symlinks_target_reloads(bundle, tmp_path):
    (link := tmp_path / "current").symlink_to(bundle())
    runtime = Runtime.load(link, watch=True)
    (tmp_path / "next").symlink_to(bundle(version="v2"))
    (tmp_path / "next").replace(link)
    assert poll(runtime) == "v2"


@pytest.mark.parametrize(
    ("file", "cut"),
    [("model.onnx", 60), ("laya.toml", 50), ("rules.laya", 20), ("rules.laya", 0), ("", 0)],
)
def test_a_half_written_bundle_is_refused(bundle, caplog, file, cut):
    runtime = Runtime.load(folder := bundle(rules=RULE), watch=True)
    write(folder, version="v2", rules=RULE)
    (folder / file).write_bytes((folder / file).read_bytes()[:cut]) if file else shutil.rmtree(
        folder
    )
    assert (poll(runtime, 20), runtime.decide([600]).source) == ("v1", "rule")
    assert caplog.text.count("is refused") == runtime.stats()["refused_reloads"] == 1
    write(folder, version="v3", rules=RULE)
    assert poll(runtime) == "v3"


def test_a_folder_that_changes_while_it_is_read_is_read_again(bundle, monkeypatch):
    runtime, real = Runtime.load(folder := bundle(), watch=True), loader.build_pipeline

    def interrupted(*arguments, **keywords):
        monkeypatch.setattr(loader, "build_pipeline", real)
        return (real(*arguments, **keywords), write(folder, version="v3.0"))[0]

    monkeypatch.setattr(loader, "build_pipeline", interrupted)
    write(folder, version="v2")
    assert [poll(runtime), poll(runtime)] == ["v1", "v3.0"]


def test_reloads_under_load_mix_no_versions_and_leak_no_memory(bundle):
    """Each version has its own model and its own flag, so a batch that mixed two would show."""
    shares = {"a": 0.2, "b": 0.7}
    folders = [
        bundle(
            version=v,
            onnx=constant(p, 1 - p),
            rules=f"rule r {{ when: amount >= 0 then: add flag {v} }}",
        )
        for v, p in shares.items()
    ]
    runtime, memory = Runtime.load(folders[0]), []

    def call():
        seen = set()
        while len(memory) < 50:
            batch = runtime.decide_many(np.arange(8.0)[:, None])
            (signature,) = {
                (d.version, *d.flags, round(d.probabilities["allow"], 3)) for d in batch
            }
            seen.add(signature)
            gc.collect(0)
        return seen

    with ThreadPoolExecutor(1) as pool:
        caller = pool.submit(call)
        try:
            for index in range(50):
                runtime.reload(folders[index % 2])
                memory.append(psutil.Process().memory_info().rss)
        finally:
            memory += memory[-1:] * 50
    assert caller.result() == {(v, v, p) for v, p in shares.items()}
    assert min(memory[30] - memory[10], memory[49] - memory[30]) < 10_000_000


def canary(bundle, parts, **settings):
    """Return a runtime with a canary on a fake clock, and a function that sends it traffic."""
    candidate = bundle(version="v2", **USERS | parts)
    all_settings = {
        "candidate": candidate,
        "rollout": "canary",
        "canary_hold_seconds": 10,
    } | settings
    runtime, now = Runtime.load(bundle(**USERS), **all_settings), [0.0]
    runtime._registry._coordinator.fleet.shared.clock = lambda: now[0]

    def serve(seconds=0):
        """Send traffic, advance the clock and poll. Return the users that the canary answered."""
        batches = [TRAFFIC[start : start + 50] for start in range(0, len(TRAFFIC), 50)]
        decisions = [decision for batch in batches * 2 for decision in runtime.decide_many(batch)]
        now[0] += seconds
        poll(runtime, 1)
        return {n % 1000 for n, decision in enumerate(decisions) if decision.version == "v2"}

    return runtime, serve


def test_a_good_canary_ramps_up_on_stable_keys_and_is_promoted(bundle):
    runtime, serve = canary(bundle, {}, canary_steps="0.1,0.5")
    assert serve() == set()
    first = serve(9)
    assert serve(1) == first
    second = serve(10)
    assert first < second
    assert (len(first), len(second)) == (pytest.approx(100, abs=35), pytest.approx(500, abs=60))
    assert (len(serve()), runtime.version) == (1000, "v2")
    assert runtime.stats()["rollout"]["state"] == "promoted"


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"onnx": linear([[0, 0.05]], [0, -4])}, "disagreement"),
        ({"features": [AMOUNT | {"max": 180}, feature("user", "id")]}, "errors"),
        (
            {"onnx": fragile(), "features": [AMOUNT | {"mean": 1}], "fallback_actions": ["allow"]},
            "errors",
        ),
    ],
)
def test_a_bad_canary_is_rolled_back_before_it_answers_anyone(bundle, caplog, parts, reason):
    runtime, serve = canary(bundle, parts)
    assert serve(99) == serve(99) == set()
    assert runtime.stats()["rollout"]["state"] == "rolled back"
    assert f"candidate v2 is rolled back: {reason}" in caplog.text
    readings = runtime._registry.readings()
    assert (
        readings["laya_rollout_state", "rolled back"],
        readings["laya_rollout_state", "canary"],
    ) == (1, 0)


def test_a_canary_that_turns_slow_is_rolled_back(bundle):
    runtime, serve = canary(bundle, {}, canary_steps=[0.5], shadow_share=1)
    serve()
    rollout, now = runtime._registry.rollout, [0.0]
    top_rung = rollout.candidate.ladder.breaker.rungs[0]
    rollout.analysis._clock, score = lambda: now[0], top_rung.score
    top_rung.score = lambda *arguments: (now.append(now.pop() + 0.01), score(*arguments))[1]
    assert serve()
    serve()
    assert (serve(), runtime.version) == (set(), "v1")
    assert runtime.stats()["rollout"]["reason"].startswith("slowdown")


def test_a_canary_is_not_blamed_for_a_busy_machine(bundle, monkeypatch):
    """The fake clock makes every second call slow, whichever bundle makes it."""
    monkeypatch.setattr(analysis, "random", random.Random(0))
    runtime, serve = canary(bundle, {}, canary_steps=[0.5], shadow_share=1)
    readings = itertools.accumulate(itertools.cycle([0, 0.001, 0, 0.02]))
    runtime._registry.rollout.analysis._clock = readings.__next__
    for _ in range(20):
        if runtime.stats()["rollout"]["state"] == "canary":
            serve(99)
    assert runtime.stats()["rollout"]["state"] == "promoted"


def test_a_canary_step_is_not_judged_on_earlier_traffic(bundle):
    runtime, serve = canary(bundle, {}, canary_steps=[0.5], shadow_share=1, canary_hold_seconds=0)
    canary_analysis = runtime._registry.rollout.analysis
    compare = canary_analysis.compare
    canary_analysis.compare = lambda *sample: (compare(*sample), runtime.decide_many(TRAFFIC[:50]))
    serve()
    poll(runtime)
    assert runtime.stats()["rollout"]["share"] == 0.5


def test_a_shadow_answers_nobody_and_leaves_the_cache_alone(bundle):
    runtime, serve = canary(bundle, {"onnx": linear([[0, 0.05]], [0, -4])}, rollout="shadow")
    assert serve(99) == set()
    stats = runtime.stats()
    assert stats["rollout"]["disagreement"] == pytest.approx(0.1, abs=0.011)
    assert stats["cache"]["hits"] + stats["cache"]["misses"] == 2000
    assert rung(runtime).name == runtime.decide(TRAFFIC[0]).rung
    with pytest.raises(InvalidInput, match="row 1"):
        runtime.decide_many([TRAFFIC[0], {}])
    runtime.roll_out(None)
    assert runtime.stats()["rollout"] is None


def test_a_canary_key_routes_alike_in_arrays_and_mappings(bundle):
    parts = {"features": [AMOUNT, feature("k", model=False, optional=True)]}
    candidate = bundle(version="v2", **parts)
    runtime = Runtime.load(bundle(**parts), candidate=candidate, canary_key="k")
    runtime._registry.rollout.share, keys = 0.5, [*range(40), np.nan]
    forms = [[1, k] for k in keys], [{"amount": 2, "k": k} for k in keys]
    arrays, records = ([d.version for d in runtime.decide_many(form)] for form in forms)
    assert arrays == records
    assert (set(arrays), arrays[-1]) == ({"v1", "v2"}, "v1")


def test_a_refused_request_is_not_sampled_and_scores_are_compared(bundle):
    parts = {"model": {"kind": "scores"}}
    candidate = bundle(version="v2", onnx=constant(0.5, 0.5), **parts)
    runtime = Runtime.load(bundle(**parts), candidate=candidate)
    with pytest.raises(InvalidInput):
        runtime.decide_many([{"amount": 1}, {}])
    runtime.decide_many([{"amount": 1}, {"amount": 100}, np.ones(2)], "keep")
    poll(runtime, 1)
    assert [runtime.stats()["rollout"][key] for key in ("compared", "disagreement")] == [2, 0.5]


def test_a_broken_watched_candidate_allows_a_start_and_an_unused_file_keeps_a_promotion(bundle):
    folder, candidate = bundle(), bundle(version="v2", onnx=b"half")
    runtime = Runtime.load(folder, watch=True, candidate=candidate)
    assert runtime.stats()["refused_reloads"] == 1
    write(candidate, version="v2")
    poll(runtime)
    runtime.control_rollout("promote")
    (folder / "notes.txt").touch()
    assert poll(runtime, 10) == "v2"
    with pytest.raises(BundleError, match=r"the candidate, .*: model.onnx"):
        Runtime.load(folder, candidate=bundle(onnx=b"half"))


def test_invalid_candidates_and_canary_settings_are_refused(bundle):
    with pytest.raises(BundleError, match="the name and the classes"):
        Runtime.load(bundle()).roll_out(bundle(name="other"))
    with pytest.raises(BundleError, match="canary_key: no feature 'amont'; did you mean"):
        Runtime.load(bundle(), candidate=bundle(version="v2"), canary_key="amont")
    with pytest.raises(BundleError, match="must rise"):
        Runtime.load(bundle(), canary_steps=[0.5, 0.1])
