"""Building the demo's bundle.

The data is the Website Phishing table (Abdelhamid, Ayesh and Thabtah, 2014; UCI), as `river`
ships it.
"""

from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from shared_core.api.extras import require

TRAINING_ROWS = 750


def build(folder: Path) -> list[tuple[dict[str, Any], str]]:
    """Write the bundle to `folder`, and return the held-out records, each with its label."""
    require("demo", "river", "sklearn", "skl2onnx")
    from river.datasets import Phishing
    from skl2onnx import to_onnx
    from sklearn.ensemble import GradientBoostingClassifier

    rows = [(record, "block" if is_phishing else "allow") for record, is_phishing in Phishing()]
    features = np.array([list(record.values()) for record, _ in rows[:TRAINING_ROWS]], np.float32)
    labels = [label for _, label in rows[:TRAINING_ROWS]]
    model = GradientBoostingClassifier(random_state=0).fit(features, labels)

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(to_onnx(model, features[:1]).SerializeToString())
    for name in ("laya.toml", "rules.laya"):
        (folder / name).write_bytes(resources.files(__package__).joinpath(name).read_bytes())
    return rows[TRAINING_ROWS:]
