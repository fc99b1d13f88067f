"""Builds the benchmarks' bundle from a table: 200 XGBoost trees, seeded rules and a gate."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pandas as pd

ACTIONS = ["allow", "block", "review"]


@dataclass
class Workload:
    """The features and rules that both the bundle and its hand-written baseline are built from."""

    numbers: list[str]
    categories: dict[str, list[str]]
    rules: list[tuple[list[tuple[str, str, object]], str]]
    """Each rule's conditions (feature, operator, value), and its effect."""

    @classmethod
    def read(cls, folder: Path) -> "Workload":
        return cls(**json.loads((folder / "workload.json").read_text()))


def bank_marketing(data: Path) -> pd.DataFrame:
    """Read the data set without the column `duration`, which leaks the label."""
    frame = pd.read_csv(data / "bank_marketing.csv.gz").drop(columns="duration")
    return frame.assign(label=frame["label"] == "yes")


def build(frame: pd.DataFrame, folder: Path, rules: int = 50, cache: str = "off") -> list[dict]:
    """Write the bundle, trained on a share of the rows. Returns the other distinct records."""
    from onnxmltools import convert_xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType
    from xgboost import XGBClassifier

    random = np.random.default_rng(0)
    training = random.random(len(frame)) < min(0.3, 12000 / len(frame))
    table = frame.drop(columns="label")
    numbers = list(table.select_dtypes("number"))
    categories = {name: sorted(table[name].unique()) for name in table if name not in numbers}
    features = pd.get_dummies(table[[*numbers, *categories]]).to_numpy(np.float32)
    model = XGBClassifier(n_estimators=200, max_depth=6, learning_rate=0.1)
    model.fit(features[training], frame["label"][training])
    graph = convert_xgboost(
        model, initial_types=[("x", FloatTensorType([None, features.shape[1]]))]
    )

    workload = Workload(numbers, categories, make_rules(table, rules, random))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(graph.SerializeToString())
    (folder / "laya.toml").write_text(_manifest(workload, cache))
    (folder / "rules.laya").write_text(rules_text(workload.rules))
    (folder / "workload.json").write_text(json.dumps(asdict(workload)))
    return table[~training].drop_duplicates().to_dict("records")


def make_rules(table: pd.DataFrame, count: int, random: np.random.Generator) -> list:
    """Rules of three conditions, each of which holds for a minority of the rows."""

    def condition(name: str) -> tuple[str, str, object]:
        column = table[name]
        if not pd.api.types.is_numeric_dtype(column):
            return name, "==", str(random.choice(sorted(column.unique())))
        if column.nunique() <= 2:  # such as a one-hot column
            return name, ">", float(column.mean())
        share = random.uniform(0.05, 0.35)
        op = str(random.choice(["<", ">"]))
        return name, op, float(column.quantile(share if op == "<" else 1 - share))

    effects = ["force block", "forbid allow", "forbid allow"] + ["add flag watch"] * 7
    return [
        (
            [condition(str(name)) for name in random.choice(table.columns, 3, replace=False)],
            effects[index % len(effects)],
        )
        for index in range(count)
    ]


def rules_text(rules: list) -> str:
    return "".join(
        f"rule r{index} {{ when: "
        + " && ".join(f"{name} {op} {json.dumps(value)}" for name, op, value in conditions)
        + f" then: {effect} }}\n"
        for index, (conditions, effect) in enumerate(rules)
    )


def _manifest(workload: Workload, cache: str) -> str:
    features = [f'{{ name = "{name}", type = "number" }}' for name in workload.numbers]
    features += [
        f'{{ name = "{name}", type = "category", values = {json.dumps(values)} }}'
        for name, values in workload.categories.items()
    ]
    return f"""format = 1
name = "table"
version = "v1"
actions = {json.dumps(ACTIONS)}
fallback_actions = ["review"]
features = [{", ".join(features)}]
model = {{ path = "model.onnx", classes = ["allow", "block"] }}
rules = {{ path = "rules.laya" }}
gate = [{{ when = "confidence < 0.6", action = "review" }}]
cache = {{ mode = "{cache}" }}
"""
