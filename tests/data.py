"""Real data: the public sets in the folder that DATA_SETS names, or else what river ships."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

FOLDER = os.environ.get("DATA_SETS")
DOMAINS = {
    "restaurant": "餐馆",
    "attraction": "景点",
    "hotel": "酒店",
    "metro": "地铁",
    "taxi": "出租",
}


def public(name):
    if not FOLDER:
        pytest.skip("needs the data sets: see docs/performance.md")
    return pd.read_csv(Path(FOLDER, f"{name}.csv.gz")).sample(
        frac=1, random_state=0, ignore_index=True
    )


def chinese():
    frame = public("crosswoz_zh")
    return frame.assign(label=frame["label"].map(DOMAINS).fillna("其他"))


def mixed(rows=4000):
    """Numbers and categories, a tenth of some of them blanked, and a `label` of two classes."""
    if FOLDER:
        frame = public("bank_marketing").drop(columns="duration")[:rows]
    else:
        from river.datasets import Phishing

        frame = pd.DataFrame(
            [record | {"label": ["no", "yes"][label]} for record, label in Phishing()]
        )
        for name in frame.columns[:3]:
            frame[name] = frame[name].map({0: "low", 0.5: "mid", 1: "high"})
    random = np.random.default_rng(0)
    for name in frame.columns[:5]:
        frame[name] = frame[name].mask(random.random(len(frame)) < 0.1)
    return frame
