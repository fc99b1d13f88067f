"""On a machine with a GPU: runs the `cuda` rung's tests and benchmark, and writes one JSON file.

It needs no data. Its model is generated, and written both as a bundle and in XGBoost's format.
Every contender takes an array in host memory and returns one, so transfers are included.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

from benchmarks.measure import interleave, rate, report
from laya_plugins import Runtime
from shared_core.system import cpus, gpus
from tests import bundles

ROOT = Path(__file__).parents[1]
FEATURES, DEPTH, THRESHOLDS = 28, 6, 255
SPLITS, NODES = 2**DEPTH - 1, 2 ** (DEPTH + 1) - 1
CPU, GPU = "compiled rung, all cores", "cuda rung"
SETTINGS = {"recheck_share": 0, "budget_ms": 1e6, "hang_ms": 1e6}


class Ensemble:
    """Complete trees, as `[trees, nodes]`. Node `n` has the children `2n + 1` and `2n + 2`."""

    def __init__(self, trees: int) -> None:
        random, shape = np.random.default_rng(0), (trees, NODES)
        thresholds = random.normal(size=(FEATURES, THRESHOLDS))
        self.is_split = np.broadcast_to(np.arange(NODES) < SPLITS, shape)
        self.left = (2 * np.arange(NODES) + 1) * self.is_split
        self.feature = random.integers(FEATURES, size=shape) * self.is_split
        self.missing_goes_left = random.integers(2, size=shape) * self.is_split
        threshold = thresholds[self.feature, random.integers(THRESHOLDS, size=shape)]
        self.value = np.where(self.is_split, threshold, random.normal(0, 0.05, shape))
        self.value = self.value.astype(np.float32)

    def write_bundle(self, folder: Path) -> Path:
        tree, node = np.indices(self.value.shape)
        is_leaf = ~self.is_split
        columns = {
            "nodes_treeids": tree,
            "nodes_nodeids": node,
            "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LT"),
            "nodes_featureids": self.feature,
            "nodes_values": self.value,
            "nodes_truenodeids": self.left,
            "nodes_falsenodeids": self.left + self.is_split,
            "nodes_missing_value_tracks_true": self.missing_goes_left,
            "target_treeids": tree[is_leaf],
            "target_nodeids": node[is_leaf],
            "target_ids": 0 * node[is_leaf],
            "target_weights": self.value[is_leaf],
        }
        attributes = {name: column.ravel().tolist() for name, column in columns.items()}
        trees = helper.make_node(
            "TreeEnsembleRegressor", ["x"], ["z"], domain="ai.onnx.ml", n_targets=1, **attributes
        )
        graph = helper.make_graph(
            [trees, helper.make_node("Sigmoid", ["z"], ["p"])],
            "trees",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, [None, FEATURES])],
            [helper.make_tensor_value_info("p", TensorProto.FLOAT, [None, 1])],
        )
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
        features = [bundles.feature(f"x{n}", optional=True) for n in range(FEATURES)]
        return bundles.write(
            folder, onnx=model.SerializeToString(), features=features, cache={"mode": "off"}
        )

    def write_xgboost(self, path: Path) -> Path:
        count, sizes = len(self.value), {"num_feature": str(FEATURES)}
        trees = [
            {
                "id": n,
                "tree_param": sizes | {"num_nodes": str(NODES), "size_leaf_vector": "1"},
                "left_children": np.where(self.is_split[n], self.left[n], -1).tolist(),
                "right_children": np.where(self.is_split[n], self.left[n] + 1, -1).tolist(),
                "parents": [2**31 - 1, *((node - 1) // 2 for node in range(1, NODES))],
                "split_indices": self.feature[n].tolist(),
                "default_left": self.missing_goes_left[n].tolist(),
                "split_type": [0] * NODES,
                **dict.fromkeys(["split_conditions", "base_weights"], self.value[n].tolist()),
                **{name: [1.0] * NODES for name in ("loss_changes", "sum_hessian")},
                **{f"categories{end}": [] for end in ("", "_nodes", "_segments", "_sizes")},
            }
            for n in range(count)
        ]
        model = {
            "gbtree_model_param": {"num_trees": str(count), "num_parallel_tree": "1"},
            "iteration_indptr": list(range(count + 1)),
            "tree_info": [0] * count,
            "trees": trees,
        }
        learner = {
            "attributes": {},
            "gradient_booster": {"name": "gbtree", "model": model},
            "learner_model_param": sizes
            | {"base_score": "0.5", "num_class": "0", "num_target": "1"},
            "objective": {"name": "binary:logistic", "reg_loss_param": {"scale_pos_weight": "1"}},
        }
        path.write_text(json.dumps({"learner": learner, "version": [2, 1, 0]}))
        return path


def made_up_rows(count: int) -> np.ndarray:
    random = np.random.default_rng(1)
    rows = random.normal(size=(count, FEATURES)).astype(np.float32)
    rows[random.random(rows.shape) < 0.05] = np.nan
    return rows


def xgboost_on_gpu(path: Path, _: int) -> Callable:
    import cupy  # given a NumPy array, XGBoost would take a slower path
    import xgboost

    if not xgboost.build_info()["USE_CUDA"]:
        raise ImportError("this XGBoost has no CUDA")
    booster = xgboost.Booster({"device": "cuda"}, model_file=path)
    return lambda rows: booster.inplace_predict(cupy.asarray(rows)).get()


def nvforest_on_gpu(path: Path, size: int) -> Callable:
    import nvforest

    model = nvforest.load_model(path, model_type="xgboost_json", device="gpu")
    model = model.optimize(batch_size=size)
    return lambda rows: model.predict_proba(rows).get()[:, -1]


def rung_alone(runtime: Runtime, rows: np.ndarray) -> Callable:
    """Score rows that are already parsed, on the runtime's top rung."""
    pipeline = runtime._current()
    batch, numbers = pipeline.parser.many(rows), np.arange(len(rows))
    return lambda _: pipeline.ladder.breaker.rungs[0].score(batch, numbers)[:, 1]


def measure(bundle: Path, xgboost_file: Path, size: int, rounds: int) -> dict:
    rows, results = made_up_rows(size), {}
    cpu, gpu = (Runtime.load(bundle, rungs=[name], **SETTINGS) for name in ("compiled", "cuda"))
    routed = Runtime.load(bundle, cuda_min_rows=1, **SETTINGS)
    contenders = {
        CPU: rung_alone(cpu, rows),
        GPU: rung_alone(gpu, rows),
        "decide_many on the CPU": lambda rows: cpu.decide_many(rows).probabilities[:, 1],
        "decide_many on the GPU": lambda rows: routed.decide_many(rows).probabilities[:, 1],
    }
    for name, load in {"XGBoost": xgboost_on_gpu, "nvForest": nvforest_on_gpu}.items():
        try:
            (predict := load(xgboost_file, size))(rows)
            contenders[name] = predict
        except Exception as error:
            results[name] = f"not measured: {error!r}"
    expected = Runtime.load(bundle, rungs=["cpu"], **SETTINGS).decide_many(rows).probabilities[:, 1]
    calls = [rows] * (3 * rounds)
    rates = interleave({name: rate(run, calls, size) for name, run in contenders.items()}, rounds)
    for name, ratio in report(f"{size:,} rows", rates).items():
        results[name] = {
            "records_a_second": statistics.median(rates[name]),
            "ratio_to_compiled": ratio,
            "largest_difference_from_onnx_runtime": float(
                abs(contenders[name](rows) - expected).max()
            ),
        }
    assert routed.decide_many(rows)[0].rung == "cuda", routed.rungs
    return results


def run_tests() -> dict:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-o", "addopts="]
    command += ["--confcutdir=tests/gpu", "tests/gpu/on_device.py", "tests/gpu/on_hardware.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    print(output := done.stdout + done.stderr[:2000])
    return {"passed": done.returncode == 0, "output": output[-20_000:]}


def describe_machine() -> dict:
    from numba import cuda

    device = cuda.get_current_device()
    return {
        "gpu": device.name,
        "compute_capability": list(device.compute_capability),
        "cpus": cpus.usable_cpus(),
        **{name: metadata.version(name) for name in ("numba", "numba-cuda", "numpy")},
    }


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-results.json"))
    parser.add_argument("--trees", type=int, default=1000)
    parser.add_argument("--rows", type=int, nargs="+", default=[1024, 65_536])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args(arguments)
    if not gpus.count():
        parser.error("there is no NVIDIA GPU here")
    results = {"tests": run_tests(), "trees": options.trees}
    try:
        results["machine"] = describe_machine()
        with tempfile.TemporaryDirectory() as work:
            ensemble = Ensemble(options.trees)
            bundle = ensemble.write_bundle(Path(work, "bundle"))
            xgboost_file = ensemble.write_xgboost(Path(work, "model.json"))
            with Runtime.load(bundle) as by_default:
                results["cuda_rung"] = by_default.rungs["cuda"]
                gauge = by_default.stats()["metrics"].get("laya_cuda_min_rows")
                results["gpu_wins_from_rows"] = gauge and gauge[0]["value"]
            for size in options.rows:
                results[f"{size} rows"] = measure(bundle, xgboost_file, size, options.rounds)
    finally:
        options.out.write_text(json.dumps(results, indent=2))
        print(f"wrote {options.out}")
    return int(not results["tests"]["passed"])


if __name__ == "__main__":
    sys.exit(main())
