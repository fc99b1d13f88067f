"""Bundles trained on a share of each public data set, and the rest of it as traffic."""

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
    """Banking77 is grouped by label, so it is shuffled. `duration` leaks its table's label."""
    if name == "banking77":
        parts = [pd.read_csv(data / f"{name}_{part}.csv.gz") for part in ("train", "test")]
        return pd.concat(parts).sample(frac=1, random_state=0, ignore_index=True)
    return pd.read_csv(data / f"{name}.csv.gz").drop(columns="duration", errors="ignore")


def with_cache(folder: Path, settings: dict | None = None, **keys: object) -> Runtime:
    """The bundle with other keys in its `[cache]`, which is off unless they give a mode."""
    runtime = Runtime.load(folder, **settings or {})
    runtime._registry.current = runtime._current().with_cache(
        CacheSection(**{"mode": "off"} | keys)
    )
    return runtime


def trees() -> XGBClassifier:
    return XGBClassifier(n_estimators=200, max_depth=6, learning_rate=0.1)


def embeddings(texts: pd.Series, file: Path) -> np.ndarray:
    """By all-MiniLM-L6-v2, mean-pooled and normalised."""
    if not file.exists():
        session = onnxruntime.InferenceSession(hf_hub_download(ENCODER, "onnx/model.onnx"))
        ids, _ = tokens.Tokenizer(Path(hf_hub_download(ENCODER, "tokenizer.json")), 512)(
            list(texts)
        )
        sums = np.zeros((len(ids), 384), np.float32)
        for group in tokens.by_length(ids):
            own, mask = tokens.pad([ids[at] for at in group])
            given = {"input_ids": own, "attention_mask": mask, "token_type_ids": own * 0}
            sums[group] = (session.run(None, given)[0] * mask[..., None]).sum(axis=1)
        np.save(file, sums / np.linalg.norm(sums, axis=1, keepdims=True))
    return np.load(file)


def stream(data: Path, work: Path, name: str) -> tuple[Path, pd.DataFrame, np.ndarray]:
    """A bundle, its traffic, and the model's scores for that traffic."""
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
    scores = model.predict_proba(inputs[~training][:30_000])
    return folder, frame[~training][:30_000], scores.astype(np.float32)
