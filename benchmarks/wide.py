"""Small networks on 128 numbers and five classes, against ONNX Runtime alone."""

from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import tomli_w
from onnxmltools import convert_xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier

from benchmarks import workload
from benchmarks.measure import batches, interleave, rate, report, run
from laya_plugins import Runtime

WIDTH = 128
TRAINING = 6000
CLASSES = ["allow", "block", "hold", "refer", "retry"]
MODELS = {
    "An MLP of 256 and 128 units": lambda: MLPClassifier((256, 128), tol=0.01, random_state=0),
    "Logistic regression": LogisticRegression,
}


def table() -> tuple[np.ndarray, np.ndarray]:
    x, y = make_classification(16_240, WIDTH, n_informative=40, n_classes=5, random_state=0)
    return x.astype(np.float32), y


def export(model) -> bytes:
    """Convert to ONNX with each library's usual converter, with plain tensors as outputs."""
    if type(model).__module__.startswith("xgboost"):
        graph = convert_xgboost(model, initial_types=[("X", FloatTensorType([None, WIDTH]))])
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


def compare(name: str, graph: bytes, rows: np.ndarray, work: Path, threads: int) -> None:
    runtimes = {
        label: Runtime.load(write(work / "wide", graph, rows, rules), threads=threads)
        for label, rules in {"laya-plugins": 0, "with 50 rules": 50}.items()
    }
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(graph, options)

    def bare(matrix: np.ndarray) -> np.ndarray:
        return session.run(["probabilities"], {"X": matrix})[0]

    for runtime in runtimes.values():
        assert np.allclose(runtime.decide_many(rows).probabilities, bare(rows), 0, 1e-5)
    pause = 0.2 * (threads > 1)
    rounds = {"ONNX Runtime": rate(bare, rows[:1500, None])}
    rounds |= {label: rate(runtime.decide, rows[:1500]) for label, runtime in runtimes.items()}
    report(f"{name}: one record, {threads} thread(s)", interleave(rounds, 15, pause))
    many = batches(rows, 256)
    rounds = {"ONNX Runtime": rate(bare, many, 256)}
    for label, runtime in runtimes.items():
        rounds[label] = rate(lambda batch, r=runtime: r.decide_many(batch).actions, many, 256)
    report(f"{name}: batches of 256, {threads} thread(s)", interleave(rounds, 15, pause))


def main(data: Path, work: Path) -> None:
    x, y = table()
    for name, model in MODELS.items():
        graph = export(model().fit(x[:TRAINING], y[:TRAINING]))
        for threads in (1, 2):
            compare(name, graph, x[TRAINING:], work, threads)


if __name__ == "__main__":
    run(main)
