"""Rungs that fail, turn slow and heal. Except for hangs, the clock is one that the tests move."""

import gc
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from shared_core.models import onnx_model, onnx_session, reference
from shared_core.stages.ladder import circuit_breaker as module
from shared_core.system import timeouts
from tests import bundles
from tests.platforms import faulty
from tests.waiting import until


class Rig:
    """A runtime with `cuda`, `cpu` and `reference`, each of which does as it is told."""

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
        """Twenty requests a second, and the probes. Returns the rungs that answered, in order."""
        rungs, end = [], self.now + seconds
        while self.now < end:
            (rung,) = {decision.rung for decision in self.runtime.decide_many([[1], [200]])}
            rungs += [rung] * (rungs[-1:] != [rung])
            self.now += 0.05
            self.breaker.poll()
        return rungs


@pytest.fixture
def rig(load, monkeypatch):
    monkeypatch.setitem(onnx_model.PROVIDERS, "cuda", onnx_session.CPU)
    monkeypatch.setattr(module, "PeriodicTask", lambda *_: SimpleNamespace(start=lambda: None))
    monkeypatch.setenv("LAYA_PLUGINS_BUDGET_MS", "32.8")  # the default, on the rig's own clock
    monkeypatch.setattr(reference, "thread_time", lambda: 0.0)
    parts = {"cache": {"mode": "off"}, "fallback_actions": ["review"]}
    return lambda settings=None, **more: Rig(load(settings, **parts | more))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(ValueError("x"), "error"), (RuntimeError("CUDA out of memory"), "memory"), (np.nan, "nan")],
)
def test_a_fault_is_absorbed_in_its_batch_and_the_rung_returns(rig, caplog, fault, reason):
    own = rig()
    own.faults["cuda"] = fault
    assert own.serve(10) == ["cpu"]
    assert own.calls.count("cuda") < 8, "probes back off, and requests leave it alone"
    assert own.runtime.rungs["cuda"].startswith(f"down: {reason}: ")
    own.faults.clear()
    assert own.serve(10) == ["cpu", "cuda"]
    moves = [{"rung": "cuda", "reason": why, "count": 1} for why in (reason, "recovered")]
    assert own.runtime.stats()["ladder"] == {"rung": "cuda", "moves": moves}
    assert f"rung cuda is demoted ({reason})" in caplog.text
    assert "rung cuda is back" in caplog.text


def test_down_to_the_last_rung(rig):
    own = rig()
    expected = own.runtime.decide([150]).probabilities
    own.faults = dict.fromkeys(["cuda", "cpu"], ValueError())
    decision = own.runtime.decide([150])
    assert (decision.rung, decision.probabilities) == ("reference", pytest.approx(expected))
    own.faults["reference"] = np.nan
    decision = own.runtime.decide([150])
    assert (decision.action, decision.source, decision.rung) == ("review", "fallback", "rules")


def test_with_no_fallback_a_demoted_rung_is_still_tried(rig):
    own = rig({"rungs": ["cpu", "rules"]}, fallback_actions=[])
    own.faults["cpu"] = ValueError()
    assert own.runtime.decide_many([[1]], "keep")[0].error.startswith("[Unavailable]")
    own.faults.clear()
    assert own.runtime.decide([1]).rung == "cpu"


def test_a_records_own_fault_demotes_nothing(rig):
    own = rig(onnx=bundles.fragile())
    for _ in range(3):
        rungs = [decision.rung for decision in own.runtime.decide_many([[1], [5000], [-1], [2]])]
        assert rungs == ["cuda", "rules", "rules", "cuda"]
    assert own.runtime.stats()["ladder"] == {"rung": "cuda", "moves": []}


def test_a_rung_that_keeps_failing_waits_longer_each_time(rig):
    own, waits = rig(), []
    for _ in range(6):
        own.faults["cuda"] = ValueError()
        own.runtime.decide([1])
        own.faults.clear()
        start = own.now
        while own.runtime.rungs["cuda"] != "up":
            own.serve(0.01)
        waits.append(own.now - start)
    assert waits == sorted(waits)
    assert waits[-1] > 8 > 1 > waits[0]


def test_a_slow_rung_is_left_after_three_windows_for_a_faster_one(rig):
    own = rig()
    own.faults["cuda"] = 0.026
    assert own.serve(2.9) == ["cuda"]
    assert own.serve(20) == ["cuda", "cpu"]
    assert "slow: its p95 is over 24.9 ms, and cpu takes 1 ms" in own.runtime.rungs["cuda"]
    own.faults["cpu"] = ValueError()
    assert own.runtime.decide([1]).rung == "cuda", "slow is better than `reference`"
    own.faults.clear()
    assert own.serve(40)[-1] == "cuda"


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
def test_where_slowness_leads(rig, faults, settings, rungs):
    own = rig(settings)
    own.faults = faults
    assert own.serve(30) == rungs


def test_slow_seconds_must_come_in_a_row(rig):
    own = rig()
    for _ in range(5):
        own.faults = {"cuda": 0.03}
        assert own.serve(0.9) == ["cuda"]
        own.faults = {}
        assert own.serve(2.2) == ["cuda"]


# It goes round `amount` times.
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
    health, own = weakref.ref(runtime._current().ladder.breaker), set(threading.enumerate())
    runtime.close()
    until(lambda: gc.collect() >= 0 and health() is None)
    until(lambda: {"laya-model", "laya-probes"} <= {t.name for t in own if not t.is_alive()})


def test_a_model_is_freed_by_its_owner_and_not_by_its_thread():
    def model():
        return 1

    freed_in = []
    weakref.finalize(model, lambda: freed_in.append(threading.current_thread()))
    guarded = timeouts.TimeoutWorker(model, lambda: 1, least=60)
    assert guarded() == 1
    del model, guarded
    assert freed_in == [threading.current_thread()]


def test_patience_grows_with_a_calls_size_and_with_a_model_that_slows():
    patience = timeouts.AdaptiveTimeout(least=1)
    for _ in range(timeouts.CALLS_TIMED):
        patience.note(0.001, 1)
    assert (patience.seconds(1), patience.seconds(500)) == (1, pytest.approx(5))
    for _ in range(50):
        patience.note(0.2, 4)
    assert patience.seconds(500) > 200


def test_the_bound_session_of_a_device_takes_any_batch(bundle):
    from shared_core.bundle.folder import Folder
    from shared_core.models.onnx_graph import OnnxGraph

    graph = OnnxGraph(Folder(bundle()), "model.onnx", None)
    run = onnx_session._bound(
        onnx_session.open_session(graph.serialized, onnx_session.CPU, 1, 0), graph
    )
    plain = onnx_session.open_run(graph, onnx_session.CPU, 1, 0)
    for rows in (3, 1, 50):
        given = {"x": np.arange(rows, dtype=np.float32)[:, None] * 9}
        assert np.array_equal(run(given), plain(given))


def test_a_reference_that_is_too_slow_is_not_used(load):
    assert "over budget_ms" in load({"budget_ms": 1e-6}).rungs["reference"]


def test_a_stall_at_load_does_not_cost_the_reference(load, monkeypatch):
    monkeypatch.setattr(reference, "thread_time", iter([0, 1, 1, 1.001]).__next__)
    assert load({"budget_ms": 10}).rungs["reference"] == "up"
