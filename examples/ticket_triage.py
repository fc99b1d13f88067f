"""Ticket triage: MiniLM embeds each ticket, and a logistic regression picks its queue.

Run: python ticket_triage.py TRAIN.csv TEST.csv OUT    (columns: text, label)
Banking77 (Casanueva, Temcinas, Gerz, Henderson and Vulic, 2020) is a public set of this kind.
"""

import functools
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from huggingface_hub import hf_hub_download
from sklearn.linear_model import LogisticRegression
from tokenizers import Tokenizer

from laya_plugins import Runtime, pack

ENCODER = "Xenova/all-MiniLM-L6-v2"


@functools.cache
def encoder():
    import onnxruntime

    tokenizer = Tokenizer.from_file(hf_hub_download(ENCODER, "tokenizer.json"))
    session = onnxruntime.InferenceSession(hf_hub_download(ENCODER, "onnx/model.onnx"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer, session


def embed(text: str) -> np.ndarray:
    """Embed a text with mean pooling and normalisation, as sentence-transformers does."""
    tokenizer, session = encoder()
    tokens = tokenizer.encode(text)
    ids = np.array([tokens.ids[: sum(tokens.attention_mask)]])
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    mean = session.run(None, inputs)[0][0].mean(axis=0)
    return mean / np.linalg.norm(mean)


def build(train: pd.DataFrame, out: Path) -> LogisticRegression:
    head = LogisticRegression(C=100, max_iter=300).fit(
        list(map(embed, train["text"])), train["label"]
    )
    pack(head, encoder=ENCODER, data=train, label="label", out=out)
    return head


if __name__ == "__main__":
    train, test = pd.read_csv(sys.argv[1]), pd.read_csv(sys.argv[2])
    head = build(train, Path(sys.argv[3]))
    outside = head.predict(list(map(embed, test["text"])))
    with Runtime.load(sys.argv[3]) as runtime:
        inside = runtime.decide_many(test).actions
    print(f"accuracy outside the bundle {np.mean(outside == test['label']):.2%}")
    print(f"accuracy of the bundle      {np.mean(inside == test['label']):.2%}")
