"""Each tree kernel on random ensembles, against ONNX Runtime and against the other kernels."""

import math
import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shared_core.models.compiled.program import Program
from shared_core.models.compiled.scorer import run_on_matrix
from shared_core.models.compiled.translation import translate
from shared_core.models.compiled.trees import across_trees, bit_sliced, forest, symmetric, walk
from shared_core.native import host_cpu, vectors
from shared_core.stages.ladder.base import RungDownError
from tests.trees import RandomTrees, open_graph


def compiled_with(kernel, graph, width):
    """Compile a graph as if `kernel` were by far the fastest, wherever the trees fit it."""
    walk_cycles, factor = walk.cycles_per_row, 0 if kernel is walk else 1e9
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(walk, "cycles_per_row", lambda trees: factor * walk_cycles(trees))
        if kernel is bit_sliced:
            patch.setattr(across_trees, "cycles_per_row", lambda *_: math.inf)
        else:
            patch.setattr(vectors, "HAS_SHUFFLE", True)
            for module in (bit_sliced, symmetric):
                patch.setattr(module, "cycles", lambda *_: (math.inf, math.inf))
        return Program(translate(graph, width))


@pytest.mark.parametrize("shape", ["grown", "chain", "symmetric", "with_sets"])
@given(
    seed=st.integers(0, 2**32),
    dtype=st.sampled_from([np.float32, np.float64]),
    sizes=st.sampled_from(
        [(0, 2), (1, 1), (9, 150), (63, 3), (64, 3), (127, 2), (128, 2), (700, 2)]
    ),
    features=st.sampled_from([2, 9, 150]),
    outputs=st.integers(1, 3),
    shares_trees=st.booleans(),
)
def test_every_kernel_gives_the_same_scores_which_are_those_of_onnx_runtime(
    tmp_path_factory, shape, seed, dtype, sizes, features, outputs, shares_trees
):
    (splits, count), random = sizes, np.random.default_rng(seed)
    maker = RandomTrees(random, dtype, features, 2 * splits)
    counts = [splits, *random.integers(splits + 1, size=count - 1).tolist()]
    model = maker.model(list(map(getattr(maker, shape), counts)), outputs, shares_trees)
    graph, run = open_graph(tmp_path_factory.mktemp("trees"), model)
    matrix = maker.rows(random.choice([2, 65, 600]))
    by_walk, *others = (
        run_on_matrix(compiled_with(kernel, graph, features))(matrix)
        for kernel in (walk, across_trees, bit_sliced)
    )
    assert np.allclose(by_walk, run({"x": matrix}), 0, 5e-5 if dtype == np.float32 else 2e-6)
    assert all(np.array_equal(by_walk, scores) for scores in others)


@pytest.mark.parametrize(
    ("kernel", "shape", "used"),
    [
        (walk, "grown", {"walk"}),
        (across_trees, "with_sets", {"across_trees"}),
        (across_trees, "symmetric", {"across_trees"}),
        (bit_sliced, "with_sets", {"walk", "bit_sliced"}),
        (bit_sliced, "symmetric", {"walk", "symmetric"}),
    ],
)
def test_the_comparison_above_reaches_each_kernel(tmp_path, kernel, shape, used):
    maker = RandomTrees(np.random.default_rng(0), np.float64, 9, 99)
    model = maker.model([getattr(maker, shape)(63) for _ in range(3)], 1, False)
    steps = compiled_with(kernel, open_graph(tmp_path, model)[0], 9).steps
    (step,) = (step for step in steps if isinstance(step, forest.Forest))
    bulk = [type(step._for_bulk).__module__.rpartition(".")[2]] if step._for_bulk else []
    assert {"walk" if step._walks else "across_trees", *bulk} == used


def test_groups_make_their_own_bitmaps_when_there_are_many_distinct_tests(tmp_path):
    maker = RandomTrees(np.random.default_rng(0), np.float64, 9, 20_000)
    graph, run = open_graph(tmp_path, maker.model([maker.grown(60) for _ in range(150)], 2, False))
    scores = run_on_matrix(compiled_with(bit_sliced, graph, 9))(matrix := maker.rows(300))
    assert np.allclose(scores, run({"x": matrix}), 0, 2e-6)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_sums_are_as_precise_as_fp32_at_any_scale(tmp_path, scale):
    maker = RandomTrees(random := np.random.default_rng(0), np.float64, 9, 99)
    model = maker.model(
        [maker.grown(9) for _ in range(99)], 1, False, lambda: scale * random.normal()
    )
    graph, run = open_graph(tmp_path, model)
    scores = run_on_matrix(Program(translate(graph, 9)))(matrix := maker.rows(500))
    assert np.allclose(scores, run({"x": matrix}), rtol=1.2e-7, atol=0)


@pytest.mark.parametrize("leaves", [[1e20] + [0.1] * 9, [1e12] * 9 + [1e-3], [1e9] * 9 + [4e-6]])
def test_leaves_that_fixed_point_cannot_hold_together_are_refused(tmp_path, leaves):
    maker = RandomTrees(np.random.default_rng(0), np.float64, 2, 9)
    graph, _ = open_graph(tmp_path, maker.model([maker.grown(9)], 1, False, list(leaves).pop))
    with pytest.raises(RungDownError, match="vastly larger than others"):
        Program(translate(graph, 2))


def test_an_unbalanced_tree_takes_memory_linear_in_its_nodes(tmp_path):
    maker = RandomTrees(np.random.default_rng(0), np.float32, 2, 4000)
    graph, _ = open_graph(tmp_path, maker.model([maker.chain(2000)], 1, True))
    steps = Program(translate(graph, 2)).steps
    (step,) = (step for step in steps if isinstance(step, forest.Forest))
    arrays = [*step._for_few.args, *(step._for_bulk._arrays if step._for_bulk else ())]
    assert sum(np.asarray(array).nbytes for array in arrays) < 30 * 4001


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the instruction sets are those of x86")
@pytest.mark.parametrize("features", ["", "avx2 fma", "avx2 fma avx512f avx512bw avx512vl"])
def test_kernels_for_a_simpler_processor(tmp_path, features):
    """Each set of instructions has its own lookup. The other tests use this machine's best."""
    if not set(features.split()) <= set(host_cpu.features()):
        pytest.skip("this processor cannot run them")
    variables = {
        "NUMBA_CPU_NAME": "x86-64",
        "NUMBA_CPU_FEATURES": ",".join(f"+{feature}" for feature in features.split()),
        "NUMBA_CACHE_DIR": str(tmp_path / "cache"),
        "HYPOTHESIS_EXAMPLES": "20",
    }
    command = [sys.executable, "-m", "pytest", "-q", "-n", "0", "-p", "no:cacheprovider", __file__]
    command += ["--basetemp", tmp_path / "files", "-k", "every_kernel or own_bitmaps"]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
