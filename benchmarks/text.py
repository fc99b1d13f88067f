"""MiniLM on shuffled sms_spam: the bundle against the bare encoder on pre-tokenized text."""

from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
from sklearn.linear_model import LogisticRegression

from benchmarks.measure import batches, interleave, rate, report, run
from benchmarks.streams import ENCODER
from laya_plugins import Runtime, pack
from shared_core.models import tokens


def build(frame: pd.DataFrame, folder: Path) -> None:
    """Pack a text bundle with the cache off. Only speed matters, so the head is fitted to noise."""
    noise = np.random.default_rng(0).normal(size=(8, 384))
    head = LogisticRegression().fit(noise, ["ham", "spam"] * 4)
    pack(
        head,
        encoder=ENCODER,
        data=frame[:50],
        label="label",
        out=folder,
        name="text",
        overwrite=True,
    )
    manifest = folder / "laya.toml"
    manifest.write_text(manifest.read_text().replace('mode = "exact"', 'mode = "off"'))


def main(data: Path, work: Path) -> None:
    frame = pd.read_csv(data / "sms_spam.csv.gz").sample(frac=1, random_state=0)
    build(frame, folder := work / "text")
    runtime = Runtime.load(folder)
    session = onnxruntime.InferenceSession(folder / "encoder.onnx")
    tokenize = tokens.Tokenizer(folder / "tokenizer.json", 512)

    def encode(ids: list[list[int]]) -> None:
        matrix, mask = tokens.pad(ids)
        inputs = {"input_ids": matrix, "attention_mask": mask, "token_type_ids": matrix * 0}
        session.run(None, inputs)

    def grouped(ids: list[list[int]]) -> None:
        for group in tokens.by_length(ids):
            encode([ids[row] for row in group])

    many = batches(frame[:256].to_dict("records"), 64)
    tokenized = [tokenize([record["text"] for record in batch])[0] for batch in many]
    rounds = {
        "ONNX Runtime, grouped by length": rate(grouped, tokenized, 64),
        "ONNX Runtime, padded to the longest": rate(encode, tokenized, 64),
        "decide_many": rate(runtime.decide_many, many, 64),
    }
    report("MiniLM: batches of 64", interleave(rounds, 5))


if __name__ == "__main__":
    run(main)
