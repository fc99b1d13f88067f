"""Building the demo's bundle.

The data is the Website Phishing table (Abdelhamid, Ayesh and Thabtah, 2014; UCI), as `river`
ships it.
"""

from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from laya_plugins.build.pack.pack import pack
from shared_core.api.extras import require

TRAINING_ROWS = 750


class Trained(NamedTuple):
    model: Any
    features: Any
    held_out: list[tuple[dict[str, Any], str]]
    """Records, each with its label."""


def train_model() -> Trained:
    require("demo", "river", "sklearn", "pandas")
    import pandas as pd
    from river.datasets import Phishing
    from sklearn.ensemble import GradientBoostingClassifier

    rows = [(record, "block" if is_phishing else "allow") for record, is_phishing in Phishing()]
    features = pd.DataFrame([record for record, _ in rows[:TRAINING_ROWS]], dtype=float)
    labels = [label for _, label in rows[:TRAINING_ROWS]]
    model = GradientBoostingClassifier(random_state=0).fit(features.to_numpy(), labels)
    return Trained(model, features, rows[TRAINING_ROWS:])


def write_bundle(trained: Trained, folder: Path) -> None:
    """Pack the model, and then edit the manifest and add rules, as a user would."""
    pack(trained.model, data=trained.features, out=folder)
    for name in ("laya.toml", "rules.laya"):
        (folder / name).write_bytes(resources.files(__package__).joinpath(name).read_bytes())
