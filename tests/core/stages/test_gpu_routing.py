"""Which batches go to the GPU, and what is said when none does. Its back end is not used here."""

import json
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from msgspec.structs import replace

from laya_plugins import Runtime
from shared_core.api.settings import Settings
from shared_core.models import gpu_libraries, onnx_model, onnx_session
from shared_core.pipeline.profiles import Machine, with_profile
from shared_core.serving.service import Service
from shared_core.stages.ladder import routing
from shared_core.stages.ladder.rung import Fault
from shared_core.system import gpus
from tests import bundles, texts
from tests.trees import RandomTrees
from tests.waiting import until

NO_CACHE = {"cache": {"mode": "off"}}


@pytest.fixture(autouse=True)
def _one_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")


@pytest.fixture
def cpu_as_gpu(monkeypatch):
    monkeypatch.setitem(onnx_model.PROVIDERS, "cuda", onnx_session.CPU)


@pytest.fixture
def timed(load, cpu_as_gpu, monkeypatch):
    """Loads a bundle whose rungs take these seconds for some rows, on a fake clock."""
    monkeypatch.delenv("LAYA_PLUGINS_CUDA_MIN_ROWS")
    measure, now = routing.measure_min_rows, [0.0]

    def taking(rung, seconds):
        def score(batch, rows):
            now[0] += seconds(len(rows))
            return rung.score(batch, rows)

        return SimpleNamespace(score=score, max_rows=rung.max_rows, check_sample=rung.check_sample)

    def load_timed(gpu_seconds, cpu_seconds, **settings):
        def measure_on_fake_clock(gpu, cpu, examples):
            rungs = taking(gpu, gpu_seconds), taking(cpu, cpu_seconds)
            return measure(*rungs, examples, lambda: now[0])

        monkeypatch.setattr(routing, "measure_min_rows", measure_on_fake_clock)
        return load(settings, **NO_CACHE)

    return load_timed


def rung_for(runtime, rows):
    (rung,) = {decision.rung for decision in runtime.decide_many(np.ones((rows, 1)))}
    return rung


def gauges(runtime, name):
    return runtime.stats()["metrics"].get(name, [])


def why_unused(runtime):
    return [entry["reason"] for entry in gauges(runtime, "laya_gpu_unused") if entry["value"]]


def test_the_size_from_which_the_gpu_wins_is_found_at_load(timed, logged):
    runtime = timed(lambda rows: 300e-6 + 0.02e-6 * rows, lambda rows: 10e-6 + 1e-6 * rows)
    rungs = [rung_for(runtime, rows) for rows in (1, 511, 512, 9000)]
    assert rungs == ["compiled", "compiled", "cuda", "cuda"]
    assert gauges(runtime, "laya_cuda_min_rows") == [{"value": 512}]
    assert (runtime.stats()["ladder"]["moves"], why_unused(runtime), logged()) == ([], [], [])
    assert [runtime._current().may_hang(rows) for rows in (511, 512)] == [False, True]


def test_one_lucky_timing_does_not_lower_the_size(timed):
    runtime = timed(lambda rows: 1e-6 if rows == 2 else 300e-6, lambda rows: 1e-6 * rows + 9e-6)
    assert gauges(runtime, "laya_cuda_min_rows") == [{"value": 512}]


def test_a_slow_model_is_not_timed_on_large_batches(timed):
    sizes = set()
    runtime = timed(lambda rows: 0.001, lambda rows: sizes.add(rows) or 0.03 * rows)
    assert (sizes, rung_for(runtime, 1)) == ({1, 2, 4}, "cuda")


def test_a_gpu_that_never_wins_is_not_used_unless_asked_for(timed, logged):
    runtime = timed(lambda rows: 1e-3, lambda rows: 1e-6, batch_rows=100)
    assert (rung_for(runtime, 5000), why_unused(runtime)) == ("compiled", ["slower"])
    (warning,) = logged()
    assert "GPU 0 is unused" in warning
    assert "that was tried; serve this model without a GPU, or set cuda_min_rows" in warning
    assert rung_for(timed(lambda rows: 1e-3, lambda rows: 1e-6, cuda_min_rows=9), 9) == "cuda"


def test_only_rows_that_need_the_model_count(load, cpu_as_gpu):
    runtime = load({"cuda_min_rows": 8}, rules="rule r { when: amount < 0 then: force block }")
    first = runtime.decide_many(np.arange(-20.0, 7)[:, None])
    assert [decision.rung for decision in first[-7:]] == ["compiled"] * 7
    assert runtime.decide_many(np.arange(14.0)[:, None])[-1].rung == "compiled", "7 were cached"
    assert runtime.decide_many(np.arange(22.0)[:, None])[-1].rung == "cuda"


def test_small_batches_go_to_the_gpu_when_the_cpu_fails(load, cpu_as_gpu):
    runtime = load({"cuda_min_rows": 8, "rungs": ["cuda", "cpu", "reference"]}, **NO_CACHE)
    assert rung_for(runtime, 1) == "cpu"
    bundles.rung(runtime, 1).score = lambda *_: 1 / 0
    assert rung_for(runtime, 1) in ("cuda", "reference")
    assert rung_for(runtime, 1) == "cuda"


@pytest.mark.parametrize("rows", [9, 5000])
def test_an_array_for_the_gpu_is_checked_and_decided_as_on_the_cpu(bundle, cpu_as_gpu, rows):
    folder = bundle(
        features=[bundles.feature("amount", min=0)],
        rules="rule r { when: amount > 190 then: force review }",
        gate=[{"when": "confidence < 0.6", "action": "review"}],
        **NO_CACHE,
    )
    on_gpu, on_cpu = Runtime.load(folder, threads=3), Runtime.load(folder, rungs=["cpu"])
    amounts = np.random.default_rng(0).uniform(0, 200, (rows, 1))
    for last in (1, -1):
        amounts[-1] = last
        decisions, expected = (r.decide_many(amounts, "keep") for r in (on_gpu, on_cpu))
        assert (decisions.actions, decisions.sources) == (expected.actions, expected.sources)
        assert (decisions[0].rung, decisions[-1].action is None) == ("cuda", last < 0)


def test_a_server_warns_if_its_batches_never_reach_the_gpu(bundle, cpu_as_gpu, logged):
    Service.load([bundle()], Settings(cuda_min_rows=8192)).close()
    assert ["above max_records" in warning for warning in logged()] == [True]


@pytest.mark.parametrize(
    ("gpu_ms", "expected"), [((1, 1, 1), 32), ((0.01,) * 3, 1), ((9, 9, 9), routing.NEVER)]
)
def test_a_profile_gives_the_size(tmp_path, gpu_ms, expected):
    profile = json.loads((bundles.SAMPLES / "profile-format-1.json").read_text())
    times = {"compiled": (0.1, 0.8, 3.2), "cpu": (5, 5, 5), "cuda": gpu_ms}
    profile["trials"] = [
        profile["choice"] | {"rung": rung, "batch_rows": rows, "p50_ms": time}
        for rung in times
        for rows, time in zip((1, 8, 32), times[rung], strict=True)
    ]
    (tmp_path / Machine.here(Settings()).file).write_text(json.dumps(profile))
    settings = Settings(profiles=str(tmp_path))
    tuned = with_profile(settings, tmp_path, profile["model"])
    assert (tuned.rungs[:2], tuned.cuda_min_rows) == (("cuda", "compiled"), expected)
    without_gpu = with_profile(replace(settings, device=-1), tmp_path, profile["model"])
    assert without_gpu.rungs[0] == "compiled"


def tree_model(features):
    maker = RandomTrees(np.random.default_rng(0), np.float32, features, 20)
    model = maker.model([maker.grown(9) for _ in range(4)], 2, False)
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("post_transform", "SOFTMAX"))
    return model.SerializeToString()


@pytest.mark.skipif(onnx_session.CUDA in onnx_session.providers(), reason="it is installed")
@pytest.mark.parametrize(
    ("trees", "installed", "remedy"),
    [
        (True, [], "trees need numba-cuda; install the `gpu` extra: in the checkout of"),
        (False, [], 'run pip install ".[gpu]" && pip install --force-reinstall'),
        (False, ["onnxruntime-gpu"], "the CPU wheel has overwritten onnxruntime-gpu"),
    ],
)
def test_a_missing_library_is_a_warning_with_its_remedy(
    load, monkeypatch, logged, trees, installed, remedy
):
    monkeypatch.setattr(gpu_libraries, "_is_installed", installed.__contains__)
    runtime = load(onnx=tree_model(1) if trees else None)
    assert [remedy in warning for warning in logged()] == [True]
    assert (why_unused(runtime), rung_for(runtime, 9)) == (["install"], "compiled")


@pytest.mark.parametrize(
    ("visible", "settings"), [("", {}), ("0", {"device": -1}), ("0", {"rungs": ["cpu"]})]
)
def test_no_warning_without_a_gpu_to_use(load, monkeypatch, logged, visible, settings):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert (gauges(load(settings), "laya_gpu_unused"), logged()) == ([], [])


@pytest.mark.parametrize(
    ("installed", "visible", "count"),
    [
        (0, None, 0),
        (4, None, 4),
        (4, "", 0),
        (4, "-1", 0),
        (4, "2, 3,-1,0", 2),
        (2, "0,1,2,3", 2),
        (1, "MIG-a,MIG-b", 2),
        (0, "GPU-8932f937", 1),
    ],
)
def test_counting_gpus(monkeypatch, installed, visible, count):
    monkeypatch.setattr(gpus, "_installed", lambda: installed)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpus.count() == count


@pytest.mark.parametrize("head", [tree_model(3), bundles.linear([[0, 1], [0, 0], [0, 1]], [0, 0])])
def test_an_encoder_runs_on_the_gpu_and_its_head_on_the_cpu(bundle, monkeypatch, head):
    open_run, calls = onnx_session.open_run, []

    def open_on_cpu(graph, provider, *arguments):
        run = open_run(graph, onnx_session.CPU, *arguments)
        return lambda inputs: calls.append((graph.file, provider)) or run(inputs)

    monkeypatch.setattr(onnx_session, "open_run", open_on_cpu)
    monkeypatch.delenv("LAYA_PLUGINS_CUDA_MIN_ROWS")
    text = bundles.feature("text", "text", tokenizer="t.json", encoder="e.onnx")
    files = {"t.json": texts.TOKENIZER, "e.onnx": texts.ENCODER}
    folder = bundle(features=[bundles.AMOUNT, text], onnx=head, files=files)
    record = {"amount": 1, "text": "thanks refund refund"}
    expected, runtime = Runtime.load(folder, rungs=["cpu"]).decide(record), Runtime.load(folder)
    calls.clear()
    decision = runtime.decide(record)
    assert (decision.rung, decision.confidence) == ("cuda", pytest.approx(expected.confidence))
    assert set(calls) - {("model.onnx", onnx_session.CPU)} == {("e.onnx", onnx_session.CUDA)}


@pytest.mark.parametrize(
    ("on_gpu", "on_cpu", "left"),
    [
        (["MatMul", "Relu"], ["TreeEnsembleClassifier"], None),
        (["Gemm"], ["Shape"], None),
        (["Mul"], ["TreeEnsembleClassifier"], "TreeEnsembleClassifier"),
        (["MatMul"], ["MatMulInteger", "LinearClassifier"], "MatMulInteger"),
    ],
)
def test_one_graph_may_have_layers_on_the_gpu_and_trees_on_the_cpu(on_gpu, on_cpu, left):
    def part(provider, operators):
        nodes = [SimpleNamespace(op_type=name) for name in operators]
        return SimpleNamespace(ep_name=provider, get_nodes=lambda: nodes)

    parts = [part(onnx_session.CUDA, on_gpu), part(onnx_session.CPU, on_cpu)]
    session = SimpleNamespace(
        get_providers=lambda: [onnx_session.CUDA], get_provider_graph_assignment_info=lambda: parts
    )
    try:
        reason = onnx_session._check_placement(session, onnx_session.CUDA)
    except onnx_session.RungDownError as error:
        reason = str(error).split("would leave ")[1].split(" on the CPU")[0]
    assert reason == left


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("[719] Call to cuStreamSynchronize results in CUDA_ERROR_LAUNCH_FAILED", "fatal"),
        ("CUDA failure 700: an illegal memory access was encountered ; GPU=0", "fatal"),
        ("CUDA error: device-side assert triggered", "fatal"),
        ("CUDA error: uncorrectable ECC error encountered", "fatal"),
        ("CUDA_ERROR_ILLEGAL_STATE", "error"),
        ("Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY", "memory"),
    ],
)
def test_which_errors_are_fatal(text, kind):
    assert Fault.of(RuntimeError(text)).kind == kind


def failing(*messages):
    """Return a scorer that raises each of the messages in turn, and then the last for ever."""
    remaining = list(messages)

    def score(batch, rows):
        raise RuntimeError(remaining.pop(0) if len(remaining) > 1 else remaining[0])

    return score


@pytest.mark.parametrize("harmless_errors", [0, 1, 2])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_fatal_error_asks_for_a_restart_only_if_set_to(
    bundle, cpu_as_gpu, restarts, harmless_errors
):
    settings = Settings.resolve(restart_on_gpu_error=restarts)
    service, requests = Service.load([bundle(**NO_CACHE)], settings), []
    service.call_when_gpu_is_lost(lambda: requests.append(1))
    runtime = service.runtime(None)
    errors = ["CUBLAS_STATUS_EXECUTION_FAILED"] * harmless_errors + ["CUDA_ERROR_ILLEGAL_ADDRESS"]
    bundles.rung(runtime).score = failing(*errors)
    assert rung_for(runtime, 9) == "compiled"
    until(lambda: why_unused(runtime) == ["fatal"] and len(requests) == restarts)
    assert (service.needs_restart, rung_for(runtime, 9)) == (restarts, "compiled")
    service.close()


def test_an_error_that_only_quotes_a_fatal_one_is_not_fatal(load, cpu_as_gpu):
    runtime = load(**NO_CACHE)
    bundles.rung(runtime).score = failing("cannot read 'CUDA_ERROR_ILLEGAL_ADDRESS'", "broken")
    assert (rung_for(runtime, 9), why_unused(runtime)) == ("compiled", ["fault"])
