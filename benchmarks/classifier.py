"""`LayaClassifier` around XGBoost on Banking77's embeddings in 128 dimensions, one row per call."""

import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA

from benchmarks import streams
from benchmarks.measure import run
from laya_plugins import LayaClassifier


def compare(title: str, model, reference: np.ndarray, traffic: np.ndarray) -> None:
    def cached(**options: object) -> LayaClassifier:
        fixed = {"reference": reference, "bypass": "never", "random_state": 0}
        classifier = LayaClassifier(model, model_version="v1", **fixed, **options)
        classifier.predict(reference[:1])  # the first call also scores the reference
        return classifier

    contenders = {"bare model": model}
    for threshold in (0.90, 0.95, 0.98):
        unguarded = cached(max_disagreement=None, reuse_threshold=threshold)
        contenders[f"reuse_threshold {threshold:.2f}"] = unguarded
    for budget in (0.001, 0.005):
        contenders[f"guard {budget:.1%}"] = cached(max_disagreement=budget)
    seconds, answers = np.zeros((2, len(contenders), len(traffic)))
    random = np.random.default_rng(0)
    for row_number, row in enumerate(traffic[:, None]):
        for index in random.permutation(len(contenders)):
            contender, start = list(contenders.values())[index], time.perf_counter()
            answers[index, row_number] = contender.predict(row)[0]
            seconds[index, row_number] = time.perf_counter() - start

    print(f"\n{title}")
    for (name, contender), times, predictions in zip(
        contenders.items(), seconds, answers, strict=True
    ):
        hits = 0 if contender is model else contender.stats()["cache"]["hits"] / len(traffic)
        print(
            f"  {name:22} mean {times.mean() * 1e3:.2f} ms "
            f"({times.mean() / seconds[0].mean():.2f}x)  "
            f"p99 {np.quantile(times, 0.99) * 1e3:.2f} ms  hits {hits:5.1%}  "
            f"agreement {(predictions == answers[0]).mean():.2%}",
            flush=True,
        )


def main(data: Path, work: Path) -> None:
    frame = streams.read(data, "banking77")
    vectors, split = (
        streams.embeddings(frame["text"], work / "banking77.npy"),
        int(0.3 * len(frame)),
    )
    vectors = PCA(128, random_state=0).fit(vectors[:split]).transform(vectors)
    model, file = streams.trees(), work / "banking77.ubj"
    if not file.exists():
        labels = pd.factorize(frame["label"], sort=True)[0]
        model.fit(vectors[:split], labels[:split]).save_model(file)
    model.load_model(file)
    model.set_params(n_jobs=1)
    traffic = vectors[split:]
    weights = 1 / np.arange(1, len(traffic) + 1)
    repeats = np.random.default_rng(0).choice(len(traffic), len(traffic), p=weights / weights.sum())
    compare("The plain stream", model, vectors[:split], traffic)
    compare("Resampled, with Zipf repeats (s = 1)", model, vectors[:split], traffic[repeats])


if __name__ == "__main__":
    run(main)
