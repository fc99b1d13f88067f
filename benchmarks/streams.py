"""Trains a bundle on part of each public data set, and uses the rest as traffic."""

from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
from huggingface_hub import hf_hub_download
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from xgboost import XGBClassifier

from laya_plugins import Runtime, pack
from shared_core.bundle.manifest import CacheSection
from shared_core.models import tokens

TABLES = ("bank_marketing", "shuttle", "phishing_websites")
TEXTS = ("banking77", "sms_spam", "crosswoz_zh")
ENCODER = "Xenova/all-MiniLM-L6-v2"


def read(data: Path, name: str) -> pd.DataFrame:
    """Read a data set, without the column `duration`, which leaks bank_marketing's label.

    Banking77 is stored grouped by label, so it is shuffled.
    """
    if name == "banking77":
        parts = [pd.read_csv(data / f"{name}_{part}.csv.gz") for part in ("train", "test")]
        return pd.concat(parts).sample(frac=1, random_state=0, ignore_index=True)
    return pd.read_csv(data / f"{name}.csv.gz").drop(columns="duration", errors="ignore")


def with_cache(folder: Path, settings: dict | None = None, **cache_options: object) -> Runtime:
    """Load a bundle with its `[cache]` section replaced. The mode defaults to "off"."""
    runtime = Runtime.load(folder, **settings or {})
    runtime._registry.current = runtime._current().with_cache(
        CacheSection(**{"mode": "off"} | cache_options)
    )
    return runtime


def trees() -> XGBClassifier:
    return XGBClassifier(n_estimators=200, max_depth=6, learning_rate=0.1)


def embeddings(texts: pd.Series, file: Path) -> np.ndarray:
    """Embed texts with all-MiniLM-L6-v2, mean-pooled and normalised, and cache them in `file`."""
    if not file.exists():
        session = onnxruntime.InferenceSession(hf_hub_download(ENCODER, "onnx/model.onnx"))
        ids, *_ = tokens.Tokenizer(Path(hf_hub_download(ENCODER, "tokenizer.json")), 512)(
            list(texts)
        )
        sums = np.zeros((len(ids), 384), np.float32)
        for group in tokens.by_length(ids):
            padded, mask = tokens.pad([ids[row] for row in group])
            inputs = {"input_ids": padded, "attention_mask": mask, "token_type_ids": padded * 0}
            sums[group] = (session.run(None, inputs)[0] * mask[..., None]).sum(axis=1)
        np.save(file, sums / np.linalg.norm(sums, axis=1, keepdims=True))
    return np.load(file)


def stream(data: Path, work: Path, name: str) -> tuple[Path, pd.DataFrame, np.ndarray]:
    """Return a bundle's folder, its traffic, and the model's scores for that traffic."""
    folder, frame, scores, training = scored(data, work, name)
    return folder, frame[~training][:30_000], scores[~training][:30_000]


def scored(data: Path, work: Path, name: str) -> tuple[Path, pd.DataFrame, np.ndarray, np.ndarray]:
    """Return a bundle's folder, all rows, the model's scores for them, and which trained it."""
    frame, folder = read(data, name), work / name
    labels = pd.factorize(frame.pop("label"), sort=True)[0]
    if name in TEXTS:
        inputs = embeddings(frame["text"], work / f"{name}.npy")
        training = np.arange(len(frame)) < int(0.3 * len(frame))
        model, options = LogisticRegression(C=100, max_iter=1000), {"encoder": ENCODER}
        sample = frame[:50]
    else:
        inputs = frame
        training = np.random.default_rng(0).random(len(frame)) < min(0.3, 12000 / len(frame))
        categories = list(frame.select_dtypes(exclude="number"))
        one_hot = OneHotEncoder(sparse_output=False, handle_unknown="ignore")
        columns = make_column_transformer((one_hot, categories), remainder="passthrough")
        model, options, sample = make_pipeline(columns, trees()), {}, frame[training]
    model.fit(inputs[training], labels[training])
    if not folder.exists():
        pack(model, data=sample, out=folder, **options)
    return folder, frame, model.predict_proba(inputs).astype(np.float32), training
