"""The baseline that a team would write by hand: dict, array, `session.run`, then plain `if`s.

It is written for speed, and it validates nothing.
"""

from operator import itemgetter
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.workload import Workload

_EFFECTS = {"force block": "forced = True", "forbid allow": "forbidden = True"}


def rules_function(rules: list):
    """Generate the rules as one Python function, as someone would have written it by hand."""
    lines = ["def check(r):", "    forced = forbidden = False", "    matched = []"]
    for index, (conditions, effect) in enumerate(rules):
        test = " and ".join(f"r[{name!r}] {op} {value!r}" for name, op, value in conditions)
        lines.append(f"    if {test}: matched.append('r{index}'); {_EFFECTS.get(effect, 'pass')}")
    scope = {}
    exec("\n".join([*lines, "    return forced, forbidden, matched"]), scope)
    return scope["check"]


class Glue:
    def __init__(self, folder: Path, threads: int = 0) -> None:
        workload = Workload.read(folder)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        self.session = onnxruntime.InferenceSession(folder / "model.onnx", options)
        self.check = rules_function(workload.rules)
        self.numbers = itemgetter(*workload.numbers)
        self.count = self.width = len(workload.numbers)
        self.columns = []
        for name, values in workload.categories.items():
            self.columns.append((name, {v: self.width + i for i, v in enumerate(values)}))
            self.width += len(values)

    def decide(self, record: dict) -> str:
        forced, forbidden, _ = self.check(record)
        if forced:
            return "block"
        x = np.zeros((1, self.width), np.float32)
        row = x[0]
        row[: self.count] = self.numbers(record)
        for name, columns in self.columns:
            row[columns[record[name]]] = 1
        allow, block = self.session.run(["probabilities"], {"x": x})[0][0].tolist()
        return _choose(allow, block, forbidden)

    def decide_many(self, records: list[dict]) -> list[str]:
        x = np.zeros((len(records), self.width), np.float32)
        x[:, : self.count] = list(map(self.numbers, records))
        rows = np.arange(len(records))
        for name, columns in self.columns:
            x[rows, [columns[record[name]] for record in records]] = 1
        scores = self.session.run(["probabilities"], {"x": x})[0].tolist()
        return [
            "block" if forced else _choose(allow, block, forbidden)
            for (forced, forbidden, _), (allow, block) in zip(
                map(self.check, records), scores, strict=True
            )
        ]


def _choose(allow: float, block: float, forbidden: bool) -> str:
    action, confidence = ("block", block) if forbidden or block > allow else ("allow", allow)
    return "review" if confidence < 0.6 else action
