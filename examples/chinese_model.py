"""Serve a model that cannot be converted to ONNX (jieba and TF-IDF) as a Python model.

python chinese_model.py TRAIN.csv    # columns: text, label
laya-plugins pack chinese_model:load --files model.pkl --data TRAIN.csv --out intents
LAYA_PLUGINS_MODEL=chinese_model:load laya-plugins serve intents
"""

import hashlib
import pickle
import sys
from pathlib import Path

import jieba

FILE = "model.pkl"


def words(text: str) -> list[str]:
    return jieba.lcut(text)


def train(texts: list[str], labels: list[str]) -> bytes:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    model = make_pipeline(TfidfVectorizer(analyzer=words), LogisticRegression(C=10, max_iter=300))
    return pickle.dumps(model.fit(texts, labels))


def load(bundle: Path):
    """Load the model from its bundle. The `fingerprint` lets a reload of it keep the cache."""
    saved = (bundle / FILE).read_bytes()
    model = pickle.loads(saved)
    model.fingerprint = hashlib.sha256(saved).hexdigest()
    return model


if __name__ == "__main__":
    import chinese_model  # so the pickle refers to chinese_model.words, not __main__.words
    import pandas as pd

    table = pd.read_csv(sys.argv[1])
    Path(FILE).write_bytes(chinese_model.train(table["text"].tolist(), table["label"].tolist()))
