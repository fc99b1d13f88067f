"""Bundles of 128 numbers and five classes, with 50 rules and a gate, against their bare models."""

import pickle
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import tomli_w
from lightgbm import LGBMClassifier
from onnxmltools import convert_lightgbm, convert_xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.neural_network import MLPClassifier

from benchmarks import streams, workload
from benchmarks.measure import batches, interleave, rate, report, run
from laya_plugins import Runtime

WIDTH = 128
TRAINING = 6000
CLASSES = ["allow", "block", "hold", "refer", "retry"]
MODELS = {
    "XGBoost, 1,000 trees": streams.trees,
    "LightGBM, 1,000 trees": lambda: LGBMClassifier(n_estimators=200, verbose=-1),
    "A forest of 100 full trees": lambda: RandomForestClassifier(100, random_state=0),
    "An MLP of 256 and 128 units": lambda: MLPClassifier((256, 128), tol=0.01, random_state=0),
}


def table() -> tuple[np.ndarray, np.ndarray]:
    x, y = make_classification(16_240, WIDTH, n_informative=40, n_classes=5, random_state=0)
    return x.astype(np.float32), y


def export(model) -> bytes:
    """Convert to ONNX with each library's usual converter, with plain tensors as outputs."""
    types, library = [("X", FloatTensorType([None, WIDTH]))], type(model).__module__.split(".")[0]
    if library == "xgboost":
        graph = convert_xgboost(model, initial_types=types)
    elif library == "lightgbm":
        graph = convert_lightgbm(model, initial_types=types, zipmap=False)
    else:
        graph = to_onnx(model, np.zeros((1, WIDTH), np.float32), options={"zipmap": False})
    return graph.SerializeToString()


def write(folder: Path, graph: bytes, rows: np.ndarray, rules: int = 50) -> Path:
    """Write a bundle in which no rule forces an action, so that every record reaches the model."""
    frame = pd.DataFrame(rows).add_prefix("x")
    generated_rules = workload.make_rules(frame, rules, np.random.default_rng(0))
    manifest = {
        "format": 1,
        "name": "wide",
        "version": "v1",
        "actions": [*CLASSES, "review"],
        "model": {"path": "model.onnx", "classes": CLASSES},
        "features": [{"name": name, "type": "number"} for name in frame],
        "rules": {"path": "rules.laya"},
        "gate": [{"when": "confidence < 0.6", "action": "review"}],
        "cache": {"mode": "off"},
    }
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(graph)
    (folder / "laya.toml").write_text(tomli_w.dumps(manifest))
    (folder / "rules.laya").write_text(
        workload.rules_text(generated_rules).replace("force", "forbid")
    )
    return folder


def trained(name: str, work: Path):
    (x, y), file = table(), work / f"{name}.pickle"
    if not file.exists():
        model = MODELS[name]().fit(x[:TRAINING], y[:TRAINING])
        file.write_bytes(pickle.dumps((model, export(model))))
    return pickle.loads(file.read_bytes())


def native(model, threads: int):
    """Return the library's own fastest predict function, or None for the MLP."""
    if hasattr(model, "get_booster"):
        model.get_booster().set_param("nthread", threads)
        return model.get_booster().inplace_predict
    if hasattr(model, "booster_"):
        return lambda rows: model.booster_.predict(rows, num_threads=threads)
    return model.set_params(n_jobs=threads).predict_proba if hasattr(model, "n_jobs") else None


def compare(name: str, work: Path, threads: int) -> None:
    (model, graph), rows = trained(name, work), table()[0][TRAINING:]
    runtime = Runtime.load(write(work / "wide", graph, rows), threads=threads)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(graph, options)

    def bare(matrix: np.ndarray) -> np.ndarray:
        return session.run(["probabilities"], {"X": matrix})[0]

    assert np.allclose(runtime.decide_many(rows[:256]).probabilities, bare(rows[:256]), 0, 1e-5)
    rounds = {
        "ONNX Runtime": rate(bare, rows[:1500, None]),
        "decide": rate(runtime.decide, rows[:1500]),
    }
    report(f"{name}: one record, {threads} thread(s)", interleave(rounds))
    many = batches(rows[: 4096 if native(model, threads) else None], 256)
    rounds = {
        "ONNX Runtime": rate(bare, many, 256),
        **(
            {"its own library": rate(predict, many, 256)}
            if (predict := native(model, threads))
            else {}
        ),
        "decide_many": rate(lambda batch: runtime.decide_many(batch).actions, many, 256),
    }
    if not predict:  # the MLP is fast enough for the cost of the rules to show
        without_rules = Runtime.load(write(work / "wide", graph, rows, rules=0), threads=threads)
        rounds["decide_many, no rules"] = rate(
            lambda batch: without_rules.decide_many(batch).actions, many, 256
        )
    report(f"{name}: batches of 256, {threads} thread(s)", interleave(rounds))


def main(data: Path, work: Path) -> None:
    for name in MODELS:
        for threads in (1, 2):
            compare(name, work, threads)


if __name__ == "__main__":
    run(main)
