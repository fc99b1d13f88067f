"""What needs a driver that can be watched and made to fail. `test_back_ends.py` runs these."""

import gc
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import xgboost
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from numba import cuda
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks import gpu as benchmark
from laya_plugins import Runtime, pack
from laya_plugins.analysis.bench import tuner
from shared_core.models.compiled.gpu import kernels, program
from shared_core.system import timeouts
from tests.commands import run
from tests.gpu.emulator import ILLEGAL_ADDRESS, NOT_SUPPORTED, OUT_OF_MEMORY, driver
from tests.gpu.on_device import SETTINGS
from tests.trees import classifier_bundle
from tests.waiting import until

KERNELS = [name for name, value in vars(kernels).items() if isinstance(value, kernels.kernel)]


@pytest.fixture(autouse=True)
def _healthy_driver():
    yield
    driver.faults.clear()


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return classifier_bundle(tmp_path_factory.mktemp("classifier"), trees=9)


@pytest.fixture
def load(classifier):
    return lambda **settings: Runtime.load(
        classifier.folder, **{"cuda_min_rows": 4} | SETTINGS | settings
    )


@pytest.fixture
def rungs_used(classifier):
    """Decides a batch, checks its actions, and returns the rungs that scored it."""
    on_cpu = Runtime.load(classifier.folder, rungs=["cpu"])

    def decide(runtime, count=50):
        decisions = runtime.decide_many(records := classifier.records(count))
        assert decisions.actions == on_cpu.decide_many(records).actions
        return {decision.rung for decision in decisions} - {"rules"}

    return decide


def why_unused(runtime):
    series = runtime.stats()["metrics"]["laya_gpu_unused"]
    return [entry["reason"] for entry in series if entry["value"]]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", KERNELS)
def test_each_kernel_compiles_to_ptx(name, capability):
    kernel = getattr(kernels, name)
    ptx, _ = cuda.compile_ptx(kernel.function, kernel.signature, cc=divmod(capability, 10))
    assert f".target sm_{capability}" in ptx
    assert (name == "walk_in_shared_memory") == ("ld.shared" in ptx)


def test_a_call_is_one_launch_and_allocates_nothing(load, rungs_used):
    runtime = load()
    assert (rungs_used(runtime), why_unused(runtime)) == ({"cuda"}, [])
    driver.calls.clear()
    rungs_used(runtime)
    work = {name: n for name, n in driver.calls.items() if "Ctx" not in name}
    work = {name: count for name, count in work.items() if not re.search("Free|Destroy", name)}
    assert work == {"cuGraphLaunch": 1, "cuStreamSynchronize": 1}


def test_callers_at_the_same_time_have_a_stream_each(load, rungs_used):
    runtime, barrier = load(), threading.Barrier(3)
    driver.launches.clear()
    driver.faults["cuStreamSynchronize"] = lambda: barrier.wait(60) and None
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(rungs_used, [runtime] * 3)) == [{"cuda"}] * 3
    assert len(driver.launches) == 3


def test_the_device_setting_chooses_the_gpu(load, rungs_used):
    load()
    driver.launches.clear()
    assert rungs_used(load(device=1)) == {"cuda"}
    assert {stream % 16 - 1 for stream in driver.launches} == {1}
    assert why_unused(load(device=2)) == ["install"]


def test_a_closed_runtime_frees_its_memory(load, rungs_used):
    def allocations():
        gc.collect()
        with cuda.gpus[0]:
            cuda.current_context().memory_manager.deallocations.clear()  # Numba defers them
        return len(driver.memory) + len(driver.pinned) + len(driver.graphs)

    before = allocations()
    with load() as runtime:
        rungs_used(runtime)
        assert allocations() > before
    del runtime
    until(lambda: allocations() <= before)


def test_wrong_scores_keep_the_rung_from_serving(load, rungs_used, monkeypatch, caplog):
    monkeypatch.setattr(kernels, "shared_offsets", np.zeros_like)
    runtime = load()
    assert (rungs_used(runtime), why_unused(runtime)) == ({"compiled"}, ["check"])
    assert "GPU 0 is unused, as rung cuda is down: it does not give the scores" in caplog.text


def test_scores_that_are_wrong_only_in_large_batches_are_found_at_load(load, monkeypatch):
    bind = program.Workspace._bind
    monkeypatch.setattr(program.Workspace, "_bind", lambda *a: bind(*a[:2], min(a[2], 512)))
    monkeypatch.setattr("shared_core.stages.ladder.routing.MAX_CALL_SECONDS", np.inf)
    assert "a batch of 1,024 are not the CPU's" in load(cuda_min_rows=None).rungs["cuda"]


def test_a_full_gpu_at_load(load, rungs_used, caplog):
    driver.faults["cuMemAlloc"] = OUT_OF_MEMORY
    assert rungs_used(load()) == {"compiled"}
    assert "CUDA_ERROR_OUT_OF_MEMORY" in caplog.text
    assert "free some of the GPU's memory" in caplog.text


def test_running_out_of_memory_demotes_the_rung_until_there_is_room(load, rungs_used, monkeypatch):
    runtime = load()
    results = iter([OUT_OF_MEMORY] * 2)  # Numba tries twice. A probe of one row would then pass.
    driver.faults["cuMemAlloc"] = lambda: next(results, 0)
    with monkeypatch.context() as patch:
        patch.setattr("shared_core.stages.ladder.circuit_breaker.FIRST_PROBE_DELAY", 1e6)
        assert (rungs_used(runtime, 2000), why_unused(runtime)) == ({"compiled"}, ["fault"])
    assert runtime.rungs["cuda"].startswith("down: memory: ")
    runtime._current().ladder.gpu.next_probe_at = 0
    until(lambda: rungs_used(runtime, 2000) == {"cuda"})


def test_a_call_that_fails_halfway_leaves_nothing_for_the_next(load, rungs_used):
    def fail_after_the_walk():
        del driver.faults["cuStreamSynchronize"]
        for queue in driver.queues.values():
            del queue[-3:]
        return NOT_SUPPORTED

    rungs_used(runtime := load())
    driver.faults["cuStreamSynchronize"] = fail_after_the_walk
    assert [rungs_used(runtime), rungs_used(runtime)] == [{"cuda"}] * 2
    assert not driver.faults


def test_a_hang_is_abandoned(load, rungs_used, monkeypatch):
    runtime, is_released = load(), threading.Event()
    driver.faults["cuStreamSynchronize"] = lambda: is_released.wait() and None
    with monkeypatch.context() as patch:
        patch.setattr("shared_core.models.compiled.gpu.scorer.AdaptiveTimeout.seconds", no_patience)
        assert "cuda" not in rungs_used(runtime)
    assert runtime.rungs["cuda"].startswith("down: hang: ")
    is_released.set()
    until(lambda: rungs_used(runtime) == {"cuda"})


def test_no_call_passes_while_another_hangs(load, classifier, monkeypatch):
    pipeline, is_released = load()._current(), threading.Event()
    scorer, batch = pipeline.ladder.gpu.score, pipeline.parser.many(classifier.records(9))
    healthy = scorer._idle.pop()
    driver.faults["cuStreamSynchronize"] = lambda: is_released.wait() and None
    with monkeypatch.context() as patch:
        patch.setattr(timeouts.AdaptiveTimeout, "seconds", no_patience)
        with pytest.raises(timeouts.HangError):
            scorer(batch, np.arange(9))
    driver.faults.clear()
    scorer._idle.append(healthy)
    with pytest.raises(timeouts.HangError, match="still not returned"):
        scorer(batch, np.arange(9))
    is_released.set()


def no_patience(timeout, size, seconds=timeouts.AdaptiveTimeout.seconds):
    """The GPU's calls have sizes below 1, and ONNX Runtime's do not."""
    return 0.01 if size < 1 else seconds(timeout, size)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # freeing fails too
def test_after_a_fatal_error_the_cpu_serves(classifier, load, rungs_used, caplog):
    runtime = load()
    driver.faults["*"] = ILLEGAL_ADDRESS
    assert (rungs_used(runtime), why_unused(runtime)) == ({"compiled"}, ["fatal"])
    assert "so restart this replica, or set restart_on_gpu_error" in caplog.text
    assert runtime._current().ladder.breaker.poll() is None
    runtime.reload(classifier.folder)
    assert rungs_used(runtime) == {"compiled"}
    assert (why_unused(runtime), runtime._current().ladder.needs_restart) == (["fatal"], True)


def test_doctor(classifier, monkeypatch):
    monkeypatch.setenv("LAYA_PLUGINS_CUDA_MIN_ROWS", "300")
    report = run("doctor", classifier.folder, "--json").stdout
    assert '"gpu": "2 found; device 0 is used, for batches of 300 or more"' in report
    assert '"cuda": "up' in run("doctor", "--json").stdout
    driver.faults["cuMemAlloc"] = OUT_OF_MEMORY
    assert "WARNING: 2 found and unused" in run("doctor", "--json").stdout


def test_tune_finds_the_gpu_and_its_profile_keeps_it(tmp_path, monkeypatch):
    monkeypatch.setattr(tuner, "GPU_BATCH_ROWS", (1, 64))
    folder = classifier_bundle(tmp_path, trees=3).folder
    report = json.loads(run("tune", folder, "--seconds", 0.01, "--p99-ms", 1e6, "--json").stdout)
    tried = {(trial["rung"], trial["batch_rows"]) for trial in report["trials"]}
    assert tried == {(rung, rows) for rung in ("cuda", "compiled", "cpu") for rows in (1, 64)}
    assert Runtime.load(folder, cuda_min_rows=2).rungs["cuda"] == "up"


def test_the_command_for_a_gpu_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p tests.gpu.emulator -k dense")
    arguments = f"--out {tmp_path}/out.json --trees 5 --rows 200 --rounds 1".split()
    assert benchmark.main(arguments) == 0
    results = json.loads((tmp_path / "out.json").read_text())
    assert "2 passed" in results["tests"]["output"]
    assert results["200 rows"][benchmark.GPU]["largest_difference_from_onnx_runtime"] < 1e-5


def test_the_benchmarks_peers_get_the_same_model(tmp_path):
    ensemble, rows = benchmark.Ensemble(20), benchmark.made_up_rows(500)
    booster = xgboost.Booster(model_file=ensemble.write_xgboost(tmp_path / "model.json"))
    decisions = Runtime.load(ensemble.write_bundle(tmp_path), rungs=["cuda"]).decide_many(rows)
    assert np.allclose(decisions.probabilities[:, 1], booster.inplace_predict(rows), 0, 1e-5)


@pytest.mark.parametrize("library", ["catboost", "lightgbm", "xgboost", "pca"])
def test_a_packed_model_answers_as_the_original(tmp_path, library):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(600, 3)), columns=["a", "b", "c"])
    frame["shop"] = random.choice([f"shop {n}" for n in range(30)], len(frame))
    labels = (frame.a > 0) + (frame.b + (frame.shop < "shop 2") > 0.5).astype(int)
    frame.loc[::7, "a"] = np.nan
    if library == "catboost":
        options = {"cat_features": ["shop"], "verbose": 0, "allow_writing_files": False}
        model = CatBoostClassifier(iterations=20, **options)
    elif library == "pca":
        numbers = make_pipeline(SimpleImputer(), StandardScaler(), PCA(2))
        columns = make_column_transformer((numbers, ["a", "b", "c"]), (OneHotEncoder(), ["shop"]))
        model = make_pipeline(columns, RandomForestClassifier(9, random_state=0))
    else:
        frame["shop"] = frame["shop"].astype("category")
        model = LGBMClassifier(n_estimators=9, verbose=-1)
        if library == "xgboost":
            model = xgboost.XGBClassifier(n_estimators=9, enable_categorical=True)
    driver.calls.clear()
    folder = pack(model.fit(frame, labels), data=frame, out=tmp_path / "packed")
    assert not driver.calls["cuGraphLaunch"], "a bundle must not depend on the packer's GPU"
    decisions = Runtime.load(folder, rungs=["cuda"]).decide_many(frame)
    assert np.allclose(decisions.probabilities, model.predict_proba(frame), 0, 1e-5)
