"""Rungs that fail, become slow and recover. The tests use a fake clock, except for hangs."""

import gc
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from shared_core.models import onnx_model, onnx_session, reference
from shared_core.stages.ladder import circuit_breaker
from shared_core.system import timeouts
from tests import bundles
from tests.platforms import faulty
from tests.waiting import until


class Rig:
    """A runtime whose `cuda`, `cpu` and `reference` rungs fail or slow down on demand.

    `faults` maps a rung's name to an exception to raise, a latency in seconds, or NaN for NaN
    scores.
    """

    def __init__(self, runtime):
        self.runtime, self.breaker = runtime, runtime._current().ladder.breaker
        self.now, self.faults, self.calls = 0.0, {}, []
        self.breaker.clock = lambda: self.now
        for rung in self.breaker.rungs:
            rung.score = self._wrap(rung.name, rung.score)

    def _wrap(self, name, score):
        def wrapped(batch, rows):
            self.calls.append(name)
            fault = self.faults.get(name, 0.001)
            if isinstance(fault, Exception):
                raise fault
            self.now += np.nan_to_num(fault)
            return score(batch, rows) * np.float32(np.nan if np.isnan(fault) else 1)

        return wrapped

    def serve(self, seconds):
        """Send 20 requests a second and probe. Return the rungs that answered, in order."""
        rungs, end = [], self.now + seconds
        while self.now < end:
            (rung,) = {decision.rung for decision in self.runtime.decide_many([[1], [200]])}
            rungs += [rung] * (rungs[-1:] != [rung])
            self.now += 0.05
            self.breaker.poll()
        return rungs


@pytest.fixture
def make_rig(load, monkeypatch):
    monkeypatch.setitem(onnx_model.PROVIDERS, "cuda", onnx_session.CPU)
    monkeypatch.setattr(
        circuit_breaker, "PeriodicTask", lambda *_: SimpleNamespace(start=lambda: None)
    )
    monkeypatch.setenv("LAYA_PLUGINS_BUDGET_MS", "32.8")  # the default, measured on the fake clock
    monkeypatch.setattr(reference, "thread_time", lambda: 0.0)
    monkeypatch.setenv("LAYA_PLUGINS_RUNGS", "cuda,cpu,reference,rules")
    parts = {"cache": {"mode": "off"}, "fallback_actions": ["review"]}
    return lambda settings=None, **overrides: Rig(load(settings, **parts | overrides))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(ValueError("x"), "error"), (RuntimeError("CUDA out of memory"), "memory"), (np.nan, "nan")],
)
def test_a_failing_rung_loses_no_batch_and_is_restored_when_it_recovers(
    make_rig, caplog, fault, reason
):
    rig = make_rig()
    rig.faults["cuda"] = fault
    assert rig.serve(10) == ["cpu"]
    assert rig.calls.count("cuda") < 8, "probes back off, and requests skip the rung"
    assert rig.runtime.rungs["cuda"].startswith(f"down: {reason}: ")
    rig.faults.clear()
    assert rig.serve(10) == ["cpu", "cuda"]
    moves = [
        {"rung": "cuda", "reason": move_reason, "count": 1} for move_reason in (reason, "recovered")
    ]
    assert rig.runtime.stats()["ladder"] == {"rung": "cuda", "moves": moves}
    assert f"rung cuda is demoted ({reason})" in caplog.text
    assert "rung cuda is back" in caplog.text


def test_faults_fall_through_to_reference_and_then_to_rules(make_rig):
    rig = make_rig()
    expected = rig.runtime.decide([150]).probabilities
    rig.faults = dict.fromkeys(["cuda", "cpu"], ValueError())
    decision = rig.runtime.decide([150])
    assert (decision.rung, decision.probabilities) == ("reference", pytest.approx(expected))
    rig.faults["reference"] = np.nan
    decision = rig.runtime.decide([150])
    assert (decision.action, decision.source, decision.rung) == ("review", "fallback", "rules")


def test_with_no_fallback_a_demoted_rung_is_still_tried(make_rig):
    rig = make_rig({"rungs": ["cpu", "rules"]}, fallback_actions=[])
    rig.faults["cpu"] = ValueError()
    assert rig.runtime.decide_many([[1]], "keep")[0].error.startswith("[Unavailable]")
    rig.faults.clear()
    assert rig.runtime.decide([1]).rung == "cpu"


def test_a_fault_caused_by_a_record_demotes_no_rung(make_rig):
    rig = make_rig(onnx=bundles.fragile())
    for _ in range(3):
        rungs = [decision.rung for decision in rig.runtime.decide_many([[1], [5000], [-1], [2]])]
        assert rungs == ["cuda", "rules", "rules", "cuda"]
    assert rig.runtime.stats()["ladder"] == {"rung": "cuda", "moves": []}


def test_a_rung_that_keeps_failing_waits_longer_each_time(make_rig):
    rig, waits = make_rig(), []
    for _ in range(6):
        rig.faults["cuda"] = ValueError()
        rig.runtime.decide([1])
        rig.faults.clear()
        start = rig.now
        while rig.runtime.rungs["cuda"] != "up":
            rig.serve(0.01)
        waits.append(rig.now - start)
    assert waits == sorted(waits)
    assert waits[-1] > 8 > 1 > waits[0]


def test_a_faster_rung_takes_over_after_three_slow_windows(make_rig):
    rig = make_rig()
    rig.faults["cuda"] = 0.026
    assert rig.serve(2.9) == ["cuda"]
    assert rig.serve(20) == ["cuda", "cpu"]
    assert "slow: its p95 is over 24.9 ms, and cpu takes 1 ms" in rig.runtime.rungs["cuda"]
    rig.faults["cpu"] = ValueError()
    assert rig.runtime.decide([1]).rung == "cuda", "slow is better than `reference`"
    rig.faults.clear()
    assert rig.serve(40)[-1] == "cuda"


@pytest.mark.parametrize(
    ("faults", "settings", "rungs"),
    [
        ({"cuda": 0.024}, {}, ["cuda"]),
        ({"cuda": 0.03, "cpu": 0.03}, {}, ["cuda"]),
        ({"cuda": 0.03}, {"budget_ms": 50}, ["cuda"]),
        ({"cuda": 0.5, "cpu": 0.1}, {}, ["cuda", "cpu"]),
        ({"cuda": 0.5, "cpu": 0.1}, {"slow_to_rules": True}, ["cuda", "cpu", "rules"]),
    ],
)
def test_which_rungs_answer_when_some_are_slow(make_rig, faults, settings, rungs):
    rig = make_rig(settings)
    rig.faults = faults
    assert rig.serve(30) == rungs


def test_only_consecutive_slow_windows_demote_a_rung(make_rig):
    rig = make_rig()
    for _ in range(5):
        rig.faults = {"cuda": 0.03}
        assert rig.serve(0.9) == ["cuda"]
        rig.faults = {}
        assert rig.serve(2.2) == ["cuda"]


# This model loops `amount` times.
LOOP = bundles.graph("""
    g (float[N, 1] x) => (float[N, 1] p) <bool yes = {1}> {
        most = ReduceMax<keepdims = 0>(x)  turns = Cast<to = 7>(most)
        y = Loop(turns, yes, x) <body = turn (int64 i, bool go, float[N, 1] a) => (bool on, float[N, 1] b) {
            on = Identity(go)  b = Identity(a) }>
        p = Sigmoid(y) }""")  # noqa: E501


def test_a_record_that_hangs_onnx_runtime_is_stopped_and_isolated(load):
    runtime = load({"hang_ms": 300}, onnx=LOOP, fallback_actions=["review"])
    assert [d.rung for d in runtime.decide_many([[1], [1e15]])] == ["cpu", "rules"]
    assert runtime.decide([2]).rung == "cpu"
    assert "has a loop" in runtime.rungs["reference"]


def test_a_python_model_that_hangs_is_abandoned_and_probed_in_the_background(load, tmp_path):
    control = tmp_path / "fault"
    settings = {"model": f"{faulty.__name__}:load", "hang_ms": 500}
    runtime = load(settings, fallback_actions=["review"], **faulty.parts(control))
    control.write_text("hang")
    assert runtime.decide([1]).rung != "cuda"
    assert runtime.rungs["cuda"].startswith("down: hang: ")
    until(lambda: runtime.decide([1]).rung == "cpu")  # on a busy machine it may time out too
    control.unlink()
    until(lambda: runtime.decide([1]).rung == "cuda")

    control.write_text("raise")
    runtime.decide([1])
    breaker, threads = weakref.ref(runtime._current().ladder.breaker), set(threading.enumerate())
    runtime.close()
    until(lambda: gc.collect() >= 0 and breaker() is None)
    until(lambda: {"laya-model", "laya-probes"} <= {t.name for t in threads if not t.is_alive()})


def test_a_model_is_freed_by_its_owner_and_not_by_its_thread():
    def model():
        return 1

    freed_in = []
    weakref.finalize(model, lambda: freed_in.append(threading.current_thread()))
    worker = timeouts.TimeoutWorker(model, lambda: 1, timeout=60)
    assert worker() == 1
    del model, worker
    assert freed_in == [threading.current_thread()]


def test_the_timeout_grows_with_batch_size_and_model_latency():
    timeout = timeouts.AdaptiveTimeout(min_seconds=1)
    for _ in range(timeouts.WARM_UP_CALLS_TIMED):
        timeout.record(0.001, 1)
    assert (timeout.seconds(1), timeout.seconds(500)) == (1, pytest.approx(5))
    for _ in range(50):
        timeout.record(0.2, 4)
    assert timeout.seconds(500) > 200


def test_the_bound_session_of_a_device_takes_any_batch(bundle):
    from shared_core.bundle.folder import Folder
    from shared_core.models.onnx_graph import OnnxGraph

    graph = OnnxGraph(Folder(bundle()), "model.onnx", None)
    run = onnx_session._run_with_io_binding(
        onnx_session.open_session(graph.serialized, onnx_session.CPU, 1, 0), graph
    )
    run_unbound = onnx_session.open_run(graph, onnx_session.CPU, 1, 0)
    for rows in (3, 1, 50):
        inputs = {"x": np.arange(rows, dtype=np.float32)[:, None] * 9}
        assert np.array_equal(run(inputs), run_unbound(inputs))


def test_a_reference_that_is_too_slow_is_not_used(load):
    assert "over budget_ms" in load({"budget_ms": 1e-6}).rungs["reference"]


def test_one_stall_at_load_does_not_disable_the_reference_rung(load, monkeypatch):
    monkeypatch.setattr(reference, "thread_time", iter([0, 1, 1, 1.001]).__next__)
    assert load({"budget_ms": 10}).rungs["reference"] == "up"
