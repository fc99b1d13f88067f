"""`train` beside default XGBoost and a plain MLP, on a held-out fifth of each table."""

import itertools
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from xgboost import XGBClassifier

from benchmarks import streams
from benchmarks.measure import batches, rate, run, take_turns
from laya_plugins import Runtime, offline, train
from laya_plugins.analysis import evaluate
from laya_plugins.build.train import optimizer, storage, targets
from laya_plugins.build.train.inputs import NetworkInputs
from laya_plugins.build.train.network import DROPOUT, Pass
from shared_core.pipeline.executor import run_stages

TABLES = ("bank_marketing", "shuttle", "phishing_websites")
COSTS = pd.DataFrame({"no": {"no": 0, "yes": 1}, "yes": {"no": 5, "yes": 0}})
"""By label, and then by action: a missed subscriber costs five wasted calls."""


class Plain(torch.nn.Module):
    """Two hidden layers on the same inputs, with as many parameters, trained in the same way."""

    def __init__(self, routed) -> None:
        super().__init__()
        count, inputs = sum(own.numel() for own in routed.parameters()), routed.ramps.width
        width = round(max(np.roots([1, inputs + 4, -count])))
        layers = [routed.ramps, torch.nn.Linear(inputs, width), torch.nn.ReLU()]
        layers += [torch.nn.Dropout(DROPOUT), torch.nn.Linear(width, width), torch.nn.ReLU()]
        self.layers = torch.nn.Sequential(*layers, torch.nn.Linear(width, routed.design.outputs))
        self.design = routed.design
        self.register_buffer("temperature", torch.ones(()))

    def study(self, inputs, _=None) -> Pass:
        return Pass([self.layers(inputs)], torch.ones(1, 1), torch.zeros(1, 1, dtype=torch.int64))


def halves(data: Path, name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    frame = streams.read(data, name).sample(frac=1, random_state=0, ignore_index=True)
    return frame[: len(frame) * 4 // 5], frame[len(frame) * 4 // 5 :]


def trees(seen: pd.DataFrame, held: pd.DataFrame) -> np.ndarray:
    table = pd.get_dummies(pd.concat([seen, held]).drop(columns="label"))
    model = XGBClassifier().fit(
        table[: len(seen)], np.unique(seen["label"], return_inverse=True)[1]
    )
    return model.predict_proba(table[len(seen) :])


@optimizer.repeatable(0)
def plain(folder: Path, seen: pd.DataFrame, held: pd.DataFrame) -> np.ndarray:
    inputs, network = NetworkInputs(folder), Plain(storage.read(folder)[0])
    labels = torch.tensor(np.unique(seen["label"], return_inverse=True)[1])
    rows = map(torch.tensor, targets.split(inputs.of(seen, "").numpy(), labels.numpy(), 0.15))
    lesson = optimizer.TrainingBatch(
        "", inputs.of(seen, ""), optimizer.of_labels(network, labels, None), *rows
    )
    optimizer.fit(network, lesson, 60)
    optimizer.calibrate(network, lesson, labels)
    return (
        (optimizer.raw_scores(network, inputs.of(held, "")) / network.temperature)
        .softmax(1)
        .numpy()
    )


def routed(folder: Path, seen: pd.DataFrame, held: pd.DataFrame) -> np.ndarray:
    train(seen, label="label", out=folder, review_share=0, overwrite=True)
    return Runtime.load(folder).decide_many(held).probabilities


def quality(scores: np.ndarray, held: pd.DataFrame) -> str:
    truth = np.unique(held["label"], return_inverse=True)[1]
    right = scores.argmax(axis=1) == truth
    error = evaluate.calibration(scores.max(axis=1), right)["calibration_error"]
    area = roc_auc_score(truth, scores[:, 1])
    return f"AUC {area:.4f}  accuracy {right.mean():.4f}  calibration {error:.4f}"


def routing(folder: Path, held: pd.DataFrame) -> None:
    print(f"\n{folder.name}, exported with other top-k and iterations: us for a record, and in 256")
    records, found, rounds = held.to_dict("records"), {}, {}
    for own in itertools.product((1, 2, 4, 8), (1, 2, 3)):
        out = folder.with_name("routed")
        train(
            from_bundle=folder, out=out, router_top_k=own[0], num_iterations=own[1], overwrite=True
        )
        runtime = streams.with_cache(out, {"threads": 1})
        found[own] = quality(runtime.decide_many(held).probabilities, held)
        rounds[own, 1] = rate(runtime.decide, records[:300])
        rounds[own, 256] = rate(runtime.decide_many, batches(records, 256)[:4], 256)
    rates = take_turns(rounds, pause=0)
    for own, text in found.items():
        times = (1e6 / np.median(rates[own, size]) for size in (1, 256))
        print(f"  {own}  {'  '.join(f'{t:6.1f}' for t in times)}  {text}")


def judgements(frame: pd.DataFrame, random: np.random.Generator) -> pd.DataFrame:
    """A record gives a pair with a chance in proportion to what the worse action would cost."""
    costs = COSTS[frame["label"]].T.set_axis(frame.index)
    gaps = costs.max(axis=1) - costs.min(axis=1)
    pairs = frame.drop(columns="label").assign(
        better=costs.idxmin(axis=1), worse=costs.idxmax(axis=1)
    )
    return pairs[random.random(len(frame)) < gaps / gaps.max()]


def cost(folder: Path, held: pd.DataFrame) -> float:
    pipeline = offline.load(folder)
    run_stages(pipeline, batch := pipeline.parser.many(held))
    actions = np.array(pipeline.manifest.model.classes)[batch.scores.argmax(axis=1)]
    return float(
        np.mean([COSTS[label][own] for label, own in zip(held["label"], actions, strict=True)])
    )


def main(data: Path, work: Path) -> None:
    for name in TABLES:
        print(f"\n{name}")
        (seen, held), folder = halves(data, name), work / f"trained-{name}"
        for title, fit in {"XGBoost": trees, "train": routed, "plain MLP": plain}.items():
            start = time.perf_counter()
            scores = fit(seen, held) if fit is trees else fit(folder, seen, held)
            print(
                f"  {title:10} {quality(scores, held)}  {time.perf_counter() - start:5.1f} s",
                flush=True,
            )
    routing(work / "trained-phishing_websites", halves(data, "phishing_websites")[1])
    (seen, held), folder = halves(data, "bank_marketing"), work / "trained-bank_marketing"
    pairs = judgements(seen, np.random.default_rng(0))
    train(preferences=pairs, from_bundle=folder, out=work / "tuned", overwrite=True)
    print(f"\nHeld-out cost, before and after tuning on {len(pairs):,} pairs")
    for own in (folder, work / "tuned"):
        scores = Runtime.load(own).decide_many(held).probabilities
        print(f"  {cost(own, held):.4f}  {quality(scores, held)}")


if __name__ == "__main__":
    run(main)
