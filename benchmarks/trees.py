"""Tree models from an array, on one thread, against the fastest peer at each batch size."""

import pickle
import shutil
import statistics
import time
import tomllib
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from xgboost import XGBClassifier

from benchmarks import chart, streams, tree_peers, wide, workload
from benchmarks.measure import batches, interleave, rate, report, run
from laya_plugins import Runtime, pack
from shared_core.native import host_cpu, vectors

TABLES = (*streams.TABLES, "synthetic")
TREES = 500
MODELS = {  # each takes its number of boosting rounds
    "XGBoost": lambda rounds: XGBClassifier(n_estimators=rounds, max_depth=6, learning_rate=0.1),
    "LightGBM": lambda rounds: LGBMClassifier(n_estimators=rounds, verbose=-1),
    "CatBoost": lambda rounds: CatBoostClassifier(rounds, verbose=False, allow_writing_files=False),
    "forest": lambda _: RandomForestClassifier(100, random_state=0),
}
TRAFFIC_ROWS = 4096
SIZES = (1, 4, 16, 64, 256, 1024)
ROUND_SECONDS = 0.02


def table(data: Path, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the training rows, their labels, and other rows as traffic. Categories are one-hot."""
    if name == "synthetic":
        x, y = make_classification(20_000, 128, n_informative=40, n_classes=5, random_state=0)
    else:
        frame = streams.read(data, name)
        y, x = pd.factorize(frame.pop("label"), sort=True)[0], pd.get_dummies(frame)
    x, random = np.asarray(x, np.float32), np.random.default_rng(0)
    is_training = random.random(len(x)) < min(0.3, 12000 / len(x))
    return x[is_training], y[is_training], random.permutation(x[~is_training])[:TRAFFIC_ROWS]


def trained(data: Path, work: Path, table_name: str, model_name: str):
    """Return a model, its traffic, and a folder that holds its bundle as `bundle`."""
    folder = work / f"{table_name}-{model_name}"
    if not (file := folder / "model.pickle").exists():
        x, y, traffic = table(data, table_name)
        classes = len(set(y))
        model = MODELS[model_name](TREES if classes == 2 else TREES // classes).fit(x, y)
        pack(model, data=x, out=folder / "bundle", overwrite=True)
        file.write_bytes(pickle.dumps((model, traffic)))
    return *pickle.loads(file.read_bytes()), folder


def load(folder: Path, traffic: np.ndarray, rules: int = 0, threads: int = 1) -> Runtime:
    """Load the bundle with its cache off and, if there are `rules`, with those and a gate.

    No rule forces an action, so every record reaches the model.
    """
    variant = shutil.copytree(folder / "bundle", folder / "variant", dirs_exist_ok=True)
    manifest = tomllib.loads((variant / "laya.toml").read_text())
    classes = manifest["model"]["classes"] = wide.CLASSES[: len(manifest["model"]["classes"])]
    manifest |= {"actions": [*classes, "review"], "cache": {"mode": "off"}}
    if manifest["features"][0]["type"] == "vector":  # as for a wide array, but rules need names
        manifest["features"] = [
            {"name": f"x{n}", "type": "number"} for n in range(traffic.shape[1])
        ]
        (variant / "self_test.json").unlink()
    if rules:
        manifest["gate"] = [{"when": "confidence < 0.6", "action": "review"}]
        frame = pd.DataFrame(traffic).add_prefix("x")
        text = workload.rules_text(workload.make_rules(frame, rules, np.random.default_rng(0)))
        (variant / "rules.laya").write_text(text.replace("force block", "forbid allow"))
    (variant / "laya.toml").write_text(tomli_w.dumps(manifest))
    return Runtime.load(variant, threads=threads)


def short_round(function, rows: np.ndarray, size: int):
    """Return a round of about `ROUND_SECONDS`, so that all contenders see the same machine."""
    inputs = batches(rows, size)
    function(inputs[0])
    start = time.perf_counter()
    function(inputs[0])
    calls = max(2, int(ROUND_SECONDS / (time.perf_counter() - start)))
    return rate(function, [inputs[n % len(inputs)] for n in range(calls)], size)


def actions_of(runtime: Runtime):
    return lambda rows: runtime.decide_many(rows).actions


def assert_agrees(probabilities: np.ndarray, expected: np.ndarray, name: str) -> None:
    """Check that a peer runs the same model. One that misplaces some thresholds still counts."""
    last_class = np.reshape(probabilities, (len(expected), -1))[:, -1]
    if share := np.mean(np.abs(last_class - expected[:, -1]) > 1e-4):
        print(f"\n{name} differs from the next model on {share:.1%} of the records")
    assert share < 0.5, name


def compare(title: str, model, traffic: np.ndarray, folder: Path) -> list[float]:
    """Report every contender at each size. Returns our speedups over the fastest peer."""
    peers, expected = (
        tree_peers.in_process(model, traffic.shape[1], folder),
        model.predict_proba(traffic),
    )
    bare, with_rules = load(folder, traffic), load(folder, traffic, rules=50)
    assert np.allclose(bare.decide_many(traffic).probabilities, expected, 0, 1e-5)
    for name, (predict, dtype) in peers.items():
        assert_agrees(predict(traffic.astype(dtype)), expected, name)
    with ExitStack() as stack:
        lleaves = None
        if tree_peers.library_of(model) == "lightgbm":
            lleaves, probabilities = stack.enter_context(tree_peers.lleaves(model, traffic, folder))
            assert_agrees(probabilities, expected, "lleaves")
        speedups = []
        for size in SIZES:
            rounds = {
                n: short_round(f, traffic.astype(kind), size) for n, (f, kind) in peers.items()
            }
            if lleaves:
                rounds["lleaves"] = partial(lleaves, size, min(len(traffic) // size, 2000))
            peer_names = list(rounds)
            rounds["laya-plugins"] = short_round(actions_of(bare), traffic, size)
            rounds["with 50 rules and a gate"] = short_round(actions_of(with_rules), traffic, size)
            if size == 1:
                rounds["decide"] = rate(bare.decide, list(traffic))
            rates = interleave(rounds, 15, pause=0)
            fastest = max(peer_names, key=lambda name: statistics.median(rates[name]))
            ratios = report(f"{title}: {size} a call", {fastest: rates[fastest]} | rates)
            speedups.append(ratios["laya-plugins"])
    return speedups


def compare_threads(title: str, traffic: np.ndarray, folder: Path) -> None:
    one, two = (actions_of(load(folder, traffic, threads=threads)) for threads in (1, 2))
    for size in (16, 512, 1024, 4096):
        rounds = {"1 thread": short_round(one, traffic, size), "2": short_round(two, traffic, size)}
        report(f"{title}: threads, {size} a call", interleave(rounds, 31, pause=0))


def main(data: Path, work: Path) -> None:
    print(f"{host_cpu.name()}, with vectors of {8 * vectors.REGISTER_BYTES} bits")
    speedups: dict[str, dict[str, list[float]]] = {name: {} for name in MODELS}
    for table_name in TABLES:
        for model_name in MODELS:
            model, traffic, folder = trained(data, work, table_name, model_name)
            title = f"{model_name} on {table_name}"
            speedups[model_name][table_name] = compare(title, model, traffic, folder)
            if model_name == "XGBoost":
                compare_threads(title, traffic, folder)
    chart.draw(SIZES, speedups)


if __name__ == "__main__":
    run(main)
