"""A router from `train` on Banking77: its accuracy, and how many unknown requests it sets aside."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measure import run
from benchmarks.streams import ENCODER

HELD_OUT_INTENTS = 10
DRAWS = range(5)


def command(*arguments: object) -> dict:
    words = [Path(sys.executable).with_name("laya-plugins"), *map(str, arguments), "--json"]
    return json.loads(subprocess.run(words, check=True, capture_output=True).stdout)


def measure(work: Path, train: pd.DataFrame, test: pd.DataFrame, *unknown: pd.DataFrame) -> list:
    """Train on one table, and return what `evaluate` reports with each table of unknown texts."""
    files = [work / f"router-{number}.csv" for number in range(2 + len(unknown))]
    for frame, file in zip((train, test, *unknown), files, strict=True):
        frame.to_csv(file, index=False)
    bundle, label = work / "router", ("--label", "label")
    command("train", files[0], *label, "--encoder", ENCODER, "--out", bundle, "--overwrite")
    return [command("evaluate", bundle, files[1], *label, "--out-of-scope", f) for f in files[2:]]


def main(data: Path, work: Path) -> None:
    train, test = (pd.read_csv(data / f"banking77_{part}.csv.gz") for part in ("train", "test"))
    messages, start = pd.read_csv(data / "sms_spam.csv.gz")[:1000], time.perf_counter()
    [result] = measure(work, train, test, messages)
    print(
        f"accuracy {result['model_accuracy']:.2%}, calibration error "
        f"{result['calibration_error']:.3f}, in {time.perf_counter() - start:.0f} s; its gate sets "
        f"aside {result['set_aside']:.1%} of the test file and "
        f"{result['out_of_scope']['set_aside']:.1%} of text messages",
        flush=True,
    )
    for draw in DRAWS:
        intents = np.random.default_rng(draw).permutation(train["label"].unique())
        is_known = [~frame["label"].isin(intents[:HELD_OUT_INTENTS]) for frame in (train, test)]
        [result] = measure(work, train[is_known[0]], test[is_known[1]], test[~is_known[1]])
        print(
            f"draw {draw}: at {result['suggested_gate']['review_share']:.1%} of known intents, "
            f"{result['out_of_scope']['set_aside_by_suggested_gate']:.1%} of unknown ones",
            flush=True,
        )


if __name__ == "__main__":
    run(main)
