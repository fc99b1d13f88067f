"""MiniLM on shuffled sms_spam in batches of 64: the bundle beside padding to the longest text."""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
from sklearn.linear_model import LogisticRegression

from benchmarks.measure import arguments, batches, rate, report, take_turns
from laya_plugins import Runtime, pack
from shared_core.models import tokens

ENCODER = "Xenova/all-MiniLM-L6-v2"


def build(frame: pd.DataFrame, folder: Path) -> None:
    """Only its speed matters, so the head is fitted to noise. The cache is off."""
    noise = np.random.default_rng(0).normal(size=(8, 384))
    head = LogisticRegression().fit(noise, ["ham", "spam"] * 4)
    pack(head, encoder=ENCODER, data=frame[:50], label="label", out=folder, name="text")
    manifest = folder / "laya.toml"
    manifest.write_text(manifest.read_text().replace('mode = "exact"', 'mode = "off"'))


def main(data: Path) -> None:
    frame = pd.read_csv(data / "sms_spam.csv.gz").sample(frac=1, random_state=0)
    with tempfile.TemporaryDirectory() as scratch:
        build(frame, folder := Path(scratch))
        runtime = Runtime.load(folder)
        session = onnxruntime.InferenceSession(folder / "encoder.onnx")
        tokenize = tokens.Tokenizer(folder / "tokenizer.json", 512)

    def padded(records: list[dict]) -> None:
        ids, mask = tokens.pad(tokenize([record["text"] for record in records])[0])
        session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0})

    many = batches(frame[:384].to_dict("records"), 64)
    rounds = {
        "padded, encoder only": rate(padded, many, 64),
        "bundle": rate(runtime.decide_many, many, 64),
    }
    report("Texts", take_turns(rounds, 3))


if __name__ == "__main__":
    main(arguments(__doc__).parse_args().data)
