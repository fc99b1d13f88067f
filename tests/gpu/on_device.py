"""Tests of the `cuda` rung, for a GPU, Numba's simulator or `emulator`. They need only pytest.

`test_back_ends.py` and `benchmarks.gpu` run them, each time in a new process.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from laya_plugins import Runtime
from shared_core.models import onnx_session
from shared_core.models.compiled import arithmetic_kernels as ops
from shared_core.models.compiled.gpu import kernels, program
from shared_core.models.compiled.layers import Layer
from shared_core.models.compiled.listing import ListingBuilder
from shared_core.models.compiled.program import Program
from shared_core.models.compiled.scorer import run_on_matrix
from shared_core.models.compiled.translation import translate
from tests import bundles
from tests.trees import RandomTrees, classifier_bundle, open_graph

IS_SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"  # it starts a thread for each row
ROWS = 30 if IS_SIMULATED else 700
SETTINGS = {"hang_ms": 1e6, "budget_ms": 1e6, "recheck_share": 0}
SPECIAL = [0, -0.0, 1, -1, 0.5, -2.5, 3, 710, -750, 1e300, 2.0**63, np.inf, -np.inf, np.nan]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the simulator


def on_gpu(listing, matrix):
    workspace = program.Workspace(program.GpuProgram(listing, 0))
    workspace.reserve(len(matrix))
    workspace.input[: len(matrix)] = matrix
    return workspace.run(len(matrix))


def on_cpu(listing, matrix):
    return run_on_matrix(Program(listing))(matrix)


@pytest.mark.parametrize("shape", ["grown", "chain", "symmetric", "with_sets"])
@pytest.mark.parametrize("seed", range(6 if IS_SIMULATED else 24))
def test_generated_ensembles_get_the_scores_of_the_cpu_and_of_onnx_runtime(tmp_path, shape, seed):
    random, dtype = np.random.default_rng(seed), [np.float32, np.float64][seed // 3 % 2]
    splits, count = [(9, 20), (63, 3), (0, 2), (1, 1), (300, 2), (30, 9)][seed % 6]
    features, outputs = int(random.choice([2, 9, 150])), seed % 3 + 1
    maker = RandomTrees(random, dtype, features, 2 * splits)
    counts = [splits, *random.integers(splits + 1, size=count - 1).tolist()]
    model = maker.model(list(map(getattr(maker, shape), counts)), outputs, random.random() < 0.5)
    graph, run = open_graph(tmp_path, model)
    listing, matrix = translate(graph, features), maker.rows(ROWS)
    scores = on_gpu(listing, matrix)
    assert np.allclose(scores, run({"x": matrix}), 0, 5e-5 if dtype == np.float32 else 2e-6)
    assert np.array_equal(scores, on_cpu(listing, matrix))


@pytest.mark.parametrize(
    ("features", "kernel"), [(330, kernels.walk_in_shared_memory), (700, kernels.walk)]
)
def test_bins_that_fill_shared_memory_or_do_not_fit(tmp_path, features, kernel):
    maker = RandomTrees(np.random.default_rng(0), np.float64, features, 50)
    graph, run = open_graph(tmp_path, maker.model([maker.grown(60) for _ in range(12)], 2, False))
    listing, matrix = translate(graph, features), maker.rows(2 if IS_SIMULATED else ROWS)
    assert kernel in [call.kernel for call in program.GpuProgram(listing, 0).calls]
    assert np.allclose(on_gpu(listing, matrix), run({"x": matrix}), 0, 2e-6)


def test_every_instruction_gives_what_it_does_on_the_cpu():
    builder, half = ListingBuilder(2), int(np.float64(0.5).view(np.int64))
    first, second = (builder.apply(ops.TO_WORD, register) for register in (0, 1))
    words = [builder.apply(op, first, second) for op in (ops.ADD_WORDS, ops.MULTIPLY_WORDS)]
    keys = np.arange(-800, 800, 3)
    outputs = [
        *(builder.apply(op, 0) for op in range(ops.ROUND_TO_FP32, ops.ADD)),
        *(builder.apply(op, 0, 1) for op in range(ops.ADD, ops.WHERE)),
        builder.apply(ops.WHERE, 0, 1, builder.constant(half)),
        *builder.look_up([0], np.array([7.0, 8.0, 9.0])),
        *builder.find([first, *words], keys, keys / 2),
    ]
    listing = builder.finish(False, np.array(outputs))
    every_op = {value for name, value in vars(ops).items() if name.isupper() and type(value) is int}
    assert set(listing.steps[0].code["op"]) == every_op
    matrix = np.array([(x, y) for x in SPECIAL for y in SPECIAL])
    np.testing.assert_allclose(on_gpu(listing, matrix), on_cpu(listing, matrix), rtol=2e-7)


@pytest.mark.parametrize("inputs", [[0, 1, 2], [2, 0]])
def test_dense_layers(inputs):
    random, builder = np.random.default_rng(0), ListingBuilder(3)
    hidden = Layer(random.normal(size=(len(inputs), 5)), random.normal(size=5), rectifies=True)
    last = Layer(random.normal(size=(5, 2)))
    listing = builder.finish(False, builder.network([hidden, last], np.array(inputs)))
    matrix = random.normal(size=(ROWS, 3))
    expected = np.maximum(matrix[:, inputs] @ hidden.weights + hidden.bias, 0) @ last.weights
    assert np.allclose(on_gpu(listing, matrix), expected, 1e-6, 1e-6)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return classifier_bundle(tmp_path_factory.mktemp("classifier"), trees=6 if IS_SIMULATED else 90)


@pytest.fixture(scope="module")
def runtime(classifier):
    return Runtime.load(classifier.folder, cuda_min_rows=4, threads=3, **SETTINGS)


def test_a_bundle_decides_as_on_the_cpu_and_names_its_rung(classifier, runtime):
    assert runtime.rungs["cuda"] == "up"
    records, on_cpu_only = classifier.records(3 * ROWS), Runtime.load(classifier.folder, device=-1)
    decisions, expected = runtime.decide_many(records), on_cpu_only.decide_many(records)
    assert {(d.source, d.rung) for d in decisions} == {("model", "cuda"), ("rule", "rules")}
    assert decisions.actions == expected.actions
    assert [d.rules for d in decisions] == [d.rules for d in expected]
    onnx_runtime = Runtime.load(classifier.folder, rungs=["cpu"]).decide_many(records)
    assert np.allclose(decisions.probabilities, onnx_runtime.probabilities, 0, 1e-5, True)
    assert {d.rung for d in runtime.decide_many(records[:3])} == {"compiled", "rules"}
    assert runtime.stats()["ladder"]["moves"] == []


@pytest.mark.skipif(IS_SIMULATED, reason="too slow")
def test_any_batch_size_gives_the_same_scores(classifier, runtime):
    records = classifier.records(70_000)
    expected = Runtime.load(classifier.folder, device=-1).decide_many(records).probabilities
    for size in (129, 70_000, 20, 1000, 65_536, 4097, 129):
        decisions = runtime.decide_many(records[-size:])
        assert np.allclose(decisions.probabilities, expected[-size:], 0, 1e-7, True)
    assert runtime.stats()["ladder"] == {"rung": "cuda", "moves": []}


@pytest.mark.skipif(IS_SIMULATED, reason="the simulator runs one kernel at a time")
def test_concurrent_callers_get_their_own_scores(classifier, runtime):
    batches = [classifier.records(size) for size in range(100, 3300, 100)]
    expected = list(map(Runtime.load(classifier.folder, device=-1).decide_many, batches))
    with ThreadPoolExecutor(8) as pool:
        for decisions, alone in zip(pool.map(runtime.decide_many, batches), expected, strict=True):
            assert "cuda" in {decision.rung for decision in decisions}
            assert np.allclose(decisions.probabilities, alone.probabilities, 0, 1e-7, True)


@pytest.mark.skipif(onnx_session.CUDA not in onnx_session.providers(), reason="no onnxruntime-gpu")
def test_a_network_on_onnx_runtime_agrees_with_the_cpu(tmp_path):
    folder, rows = bundles.write(tmp_path), np.random.default_rng(0).uniform(0, 200, (500, 1))
    cuda, cpu = (Runtime.load(folder, rungs=[name]).decide_many(rows) for name in ("cuda", "cpu"))
    assert cuda[0].rung == "cuda"
    assert np.allclose(cuda.probabilities, cpu.probabilities, atol=1e-5)
